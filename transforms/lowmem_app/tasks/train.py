"""Train."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from monailabel.datastore.dicom import DICOMWebDatastore
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.train import TrainTask
from monailabel.utils.async_tasks.utils import processes, tasks

from lowmem import LowmemError, train
from lowmem.data.cases import Case, paired
from lowmem.data.submissions import submitted_names
from lowmem.models.model import Model
from lowmem.reporting.stats import Stats, read_stats
from lowmem.training.lock import in_training, is_in_training
from lowmem.training.precheck import check_training, sample_of
from lowmem_app.datastore.dicomweb import archive_cases
from lowmem_app.datastore.edits import FINAL, Studies
from lowmem_app.tasks.options import option_table, requested_settings

_KILLED = "The trainer ended without a word. The system may have killed it for lack of memory; see the server's log."
_OPTIONS = (
    "multi_gpu",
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
    "augment",
    "seed",
    "workers",
    "roi_size",
    "spacing",
)


class Train(TrainTask):
    def __init__(self, model: Model, trainer_names: Collection[str]) -> None:
        super().__init__(f"Train {model.name} on the submitted labels")
        self._model = model
        self._trainer_names = trainer_names  # OHIF's request holds each trainer's options under its name

    def config(self) -> dict[str, Any]:
        automatic = self._model.automatic
        names = [*_OPTIONS, *["intensity"] * ("intensity" in automatic)]
        return option_table(self._model.training_settings(), names, automatic)

    def stats(self) -> dict[str, Any]:
        stats, task = read_stats(self._model), latest_task(self._model.name)
        if stats.get("stage") in ("starting", "interrupted"):  # the trainer could not say how it ended
            if task.get("status") == "STOPPED":
                return stats | {"stage": "stopped"}
            if task.get("status") == "ERROR":
                return stats | {"stage": "failed", "error": last_words(task)}
        return stats

    def is_running(self) -> bool:
        """In any process, whoever has started it."""
        return is_in_training(self._model)

    def check(self, request: dict[str, Any], datastore: Datastore) -> None:
        """Refuse what is sure to fail."""
        model, starts_now = self.requested(request), not processes("train")
        if not isinstance(datastore, Studies | DICOMWebDatastore):
            raise LowmemError("Train needs --studies to be a folder or a DICOMweb archive.")
        if starts_now and self.is_running():
            raise in_training(model)
        try:
            _check_cases(model, datastore, starts_now)
        except LowmemError:
            if not isinstance(datastore, Studies):
                raise
            datastore.catalog.relist()  # labels may have been copied in a moment ago
            _check_cases(model, datastore, starts_now)
        if starts_now:
            # The trainer takes seconds to start. Clients must not read the last run's progress meanwhile.
            Stats(self._model, model.training_settings().max_epochs)

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        train(self.requested(request), _cases(datastore))
        return self.stats()

    def requested(self, request: dict[str, Any]) -> Model:
        return self._model.with_request(requested_settings(request, ignored=self._trainer_names))


def latest_task(model: str) -> dict[str, Any]:
    return next((task for task in reversed(tasks("train")) if task["request"].get("model") == model), {})


def last_words(task: dict[str, Any]) -> str:
    """The exception with which a task's output ends."""
    errors = [match[1] for line in list(task.get("details", ())) if (match := re.match(r"[\w.]*Error: (.*)", line))]
    return errors[-1] if errors else _KILLED


def _check_cases(model: Model, datastore: Datastore, starts_now: bool) -> None:
    if not (labelled := datastore.get_labeled_images()):
        raise LowmemError("There is no labelled scan yet. Submit a label, then Train.")
    if isinstance(datastore, Studies):  # an archive's scans would have to be downloaded first
        sample = [_recorded_case(datastore, name) for name in sample_of(labelled)]
        check_training(model, sample, starts_now, are_all=len(sample) == len(labelled))


class _RecordedCase(Case):
    """As the server's own records have it. Reading them from their file would cost as much as the folder is large."""

    def as_submitted_now(self) -> Case:
        return self


def _recorded_case(studies: Studies, name: str) -> Case:
    scan, label = Path(studies.get_image_uri(name)), Path(studies.get_label_uri(name, FINAL))
    info = studies.get_label_info(name, FINAL)
    return _RecordedCase(name, scan, label, submitted_names(info), studies=studies.folder, record={"info": info})


def _cases(datastore: Datastore) -> list[Case]:
    if isinstance(datastore, Studies):
        scans = {name: [path] for name, path in datastore.scans().items()}
        return paired(scans, datastore.label_folder(FINAL), datastore.folder)
    return archive_cases(datastore)
