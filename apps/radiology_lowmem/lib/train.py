"""Train."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.train import TrainTask
from monailabel.utils.async_tasks.utils import processes

from lib.options import option_table, requested_settings
from lowmem import LowmemError, train
from lowmem.memory.budget import find_budget
from lowmem.memory.card import find_card
from lowmem.models.model import Model
from lowmem.training.cases import Case, readable_scans, submitted_names
from lowmem.training.planning import TrainPlanner
from lowmem.training.stats import Stats, read_stats

_OPTIONS = (
    "all_in_gpu",
    "gpu_budget",
    "precision",
    "checkpointing",
    "pretrained",
    "max_epochs",
    "steps_per_epoch",
    "max_minutes",
    "batch_size",
    "learning_rate",
    "val_split",
    "early_stop_patience",
    "workers",
    "roi_size",
    "spacing",
)
_FINAL = "final"


class Train(TrainTask):
    def __init__(self, model: Model, trainer_names: Collection[str]) -> None:
        super().__init__(f"Train {model.name} on the submitted labels")
        self._model = model
        self._trainer_names = trainer_names  # OHIF's request holds each trainer's options under its name

    def config(self) -> dict[str, Any]:
        return option_table(self._model.training_settings(), _OPTIONS)

    def stats(self) -> dict[str, Any]:
        return read_stats(self._model)

    def check(self, request: dict[str, Any], datastore: Datastore) -> None:
        """Refuse what is sure to fail."""
        settings = self._requested(request).training_settings()
        card = find_card(settings.device)
        if not datastore.get_labeled_images():
            raise LowmemError("There is no labelled scan yet. Submit a label, then Train.")
        if not processes("train"):  # else this one waits in a queue, for memory that is not free yet
            budget = find_budget(settings, card, card.free_for_a_new_process() if card else 0)
            TrainPlanner(settings, readable_scans(_cases(datastore)), budget).choose()
            # The trainer takes seconds to start. Clients must not read the last run's progress meanwhile.
            Stats(self._model, settings.max_epochs)

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        train(self._requested(request), _cases(datastore))
        return self.stats()

    def _requested(self, request: dict[str, Any]) -> Model:
        return self._model.with_request(requested_settings(request, ignored=self._trainer_names))


def _cases(datastore: Datastore) -> list[Case]:
    return [
        Case(
            name,
            Path(datastore.get_image_uri(name)),
            Path(datastore.get_label_uri(label, _FINAL)),
            submitted_names(datastore.get_label_info(label, _FINAL)),
        )
        for name in sorted(datastore.get_labeled_images())
        for label in [datastore.get_label_by_image_id(name, _FINAL)]
    ]
