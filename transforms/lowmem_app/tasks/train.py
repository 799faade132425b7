"""Train a model on the submitted labels, check beforehand that this can work, and report how it went."""

import re
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.train import TrainTask
from monailabel.utils.async_tasks.utils import tasks

from lowmem import LowmemError, train
from lowmem.data.cases import Case, pair_with_labels
from lowmem.data.submissions import submitted_names
from lowmem.models.model import Model
from lowmem.reporting.curves import Curves, read_curves
from lowmem.reporting.stats import current_report, read_stats, record_killed_run, run_folder, start_record
from lowmem.training.lock import already_training_error, is_in_training
from lowmem.training.precheck import check_training, sample_cases
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.tasks.options import HARDWARE_OPTIONS, known_options, option_table, requested_settings

TASK_TIME = "%Y-%m-%d %H:%M:%S"  # the form of a task's `end_ts`
NEVER_STARTED = "Stopped before it had started."
_KILLED = "The trainer gave no reason. The system may have killed it for lack of memory; see the server's log."
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception): (.*)")
_HARDWARE = ("multi_gpu", *HARDWARE_OPTIONS, "checkpointing")
_DURATION = ("max_epochs", "steps_per_epoch", "max_minutes")
_LEARNING = ("batch_size", "learning_rate", "val_split", "early_stop_patience", "augment", "seed")
_OPTIONS = (*_HARDWARE, "pretrained", *_DURATION, *_LEARNING, "workers", "roi_size", "spacing")


class LowmemTrainTask(TrainTask):
    """This task trains one model. The server calls `check` and `stats`, and a subprocess calls the task itself."""

    def __init__(self, model: Model, trainer_names: Collection[str]) -> None:
        super().__init__(f"Train {model.name} on the submitted labels")
        self._model = model
        self._trainer_names = trainer_names  # OHIF's request holds each trainer's options under its name

    def config(self) -> dict[str, Any]:
        names = (*_OPTIONS, "intensity") if "intensity" in self._model.automatic else _OPTIONS
        return option_table(self._model.training_settings(), known_options(self._model, names), self._model.automatic)

    def stats(self) -> dict[str, Any]:
        """Return the stats of the latest run, which say how it has ended even before `end_run` has stored that."""
        stats = read_stats(self._model)
        return stats | self._unstated_ending(stats)

    def begin_run(self) -> None:
        """Reset the stats as a queued run starts. The trainer takes seconds to do so, and may fail before."""
        if read_stats(self._model).get("stage") != "starting" and not self.is_running():
            start_record(self._model, self._model.training_settings().max_epochs)

    def end_run(self) -> None:
        """Store in the stats and the report that the trainer was stopped or has died, which it could not say."""
        if ending := self._unstated_ending(read_stats(self._model)):
            record_killed_run(self._model, ending)

    def _unstated_ending(self, stats: dict[str, Any]) -> dict[str, str]:
        task = latest_train_task(self._model.name)
        if stats.get("stage") not in ("starting", "interrupted") or task.get("status") not in ("STOPPED", "ERROR"):
            return {}
        if stats.get("start_ts", 0) >= datetime.strptime(task["end_ts"], TASK_TIME).timestamp() + 1:
            return {}  # this is a later run, which was started by hand
        return {"stage": "stopped"} if task["status"] == "STOPPED" else {"stage": "failed", "error": last_error(task)}

    def curves(self) -> Curves:
        """Return the epochs of the latest run so far."""
        return read_curves(run_folder(self._model, self.stats()))

    def report(self) -> str | None:
        """Return the HTML of the latest run's report, if it has one yet."""
        return current_report(self._model, self.stats())

    def is_running(self) -> bool:
        """Tell whether any process is training the model, whoever has started it."""
        return is_in_training(self._model)

    def check(self, request: dict[str, Any], datastore: Datastore) -> None:
        """Refuse a request that is sure to fail. If training starts at once, reset the stats."""
        model = self.requested_model(request)
        starts_now = not any(task["status"] in ("SUBMITTED", "RUNNING") for task in tasks("train"))
        if not isinstance(datastore, Studies | ArchiveStudies):
            raise LowmemError("Train needs --studies to be a folder or a DICOMweb archive.")
        if starts_now and self.is_running():
            raise already_training_error(model)
        try:
            _check_cases(model, datastore, starts_now)
        except LowmemError:
            if not isinstance(datastore, Studies):
                raise
            datastore.catalog.sync_all_entries()  # labels may have been copied in a moment ago
            _check_cases(model, datastore, starts_now)
        if starts_now:
            # The trainer takes seconds to start. Clients must not read the last run's progress meanwhile.
            start_record(self._model, model.training_settings().max_epochs)

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        train(self.requested_model(request), _cases(datastore))
        return self.stats()

    def requested_model(self, request: dict[str, Any]) -> Model:
        return self._model.with_request(requested_settings(request, ignored=self._trainer_names))


def latest_train_task(model: str) -> dict[str, Any]:
    """Return the model's latest task, other than one that was stopped in the queue and so has left no stats."""
    own = (task for task in reversed(tasks("train")) if task["request"].get("model") == model)
    return next((task for task in own if task.get("details") != [NEVER_STARTED]), {})


def last_error(task: dict[str, Any], is_training: bool = True) -> str:
    """Return the message of the last exception in a task's output."""
    errors = [match[1] for line in list(task.get("details", ())) if (match := _EXCEPTION.match(line))]
    return errors[-1] if errors else _KILLED if is_training else "The task gave no reason. See the server's log."


def _check_cases(model: Model, datastore: Datastore, starts_now: bool) -> None:
    if not (labelled := datastore.get_labeled_images()):
        raise LowmemError("There is no labelled scan yet. Submit a label, then Train.")
    if isinstance(datastore, Studies):  # an archive's scans would have to be downloaded first
        sample = [_recorded_case(datastore, name) for name in sample_cases(labelled)]
        check_training(model, sample, starts_now, are_all=len(sample) == len(labelled))


class _RecordedCase(Case):
    """This case takes its names from the server's records, since rereading their file is slow for a large folder."""

    def as_submitted_now(self) -> Case:
        return self


def _recorded_case(studies: Studies, name: str) -> Case:
    scan, label = Path(studies.get_image_uri(name)), Path(studies.get_label_uri(name, FINAL))
    info = studies.get_label_info(name, FINAL)
    return _RecordedCase(name, scan, label, submitted_names(info), studies=studies.folder, record={"info": info})


def _cases(datastore: Datastore) -> list[Case]:
    if isinstance(datastore, Studies):
        scans = {name: [path] for name, path in datastore.scans().items()}
        return pair_with_labels(scans, datastore.label_folder(FINAL), datastore.folder)
    return datastore.cases()
