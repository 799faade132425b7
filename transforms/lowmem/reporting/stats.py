"""Keep the one record of a training run, and write it to `train_stats.json` for a server in another process to poll."""

import json
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from lowmem.errors import DiskError
from lowmem.models.model import Model
from lowmem.reporting.doubtful_labels import DoubtfulLabel
from lowmem.reporting.endings import report_with_ending, write_ending
from lowmem.reporting.history import History
from lowmem.utils.atomic import write_json
from lowmem.utils.process_ids import is_abandoned, this_process

logger = logging.getLogger(__name__)

FORMAT = 1
REPORT = "report.html"
ENDED = ("done", "failed", "stopped", "interrupted")  # the stages of a run that is over


@dataclass
class TrainingRecord:
    """The stats, the report and the result of `train` are all made from this record.

    Its `history` is the part that is saved for resuming. The fields after that are keys of the stats.
    """

    path: Path | None  # the stats file, which only the leader writes
    history: History
    total_epochs: int
    stage: str = "starting"  # then "caching N of M", "training", and "done", "failed" or "stopped"
    start_ts: float = field(default_factory=time.time)
    report: str | None = None
    train_cases: int | None = None
    val_cases: int | None = None
    ranks: int | None = None
    skipped: dict[str, str] | None = None
    warnings: list[str] | None = None
    memory: dict[str, Any] | None = None
    settings: dict[str, str] | None = None
    automatic: tuple[str, ...] | None = None
    resumed_at: int | None = None  # a step
    served_dice: float | None = None  # the held-out Dice of the weights that were served at the start
    best_metric: float | None = None  # the held-out Dice of the weights that are served now
    doubtful_labels: list[DoubtfulLabel] | None = None  # the worst first
    label_check: str | None = None  # which labels were compared with the model, and which were not
    seconds_left: int | None = None
    ended_by: str | None = None  # the setting that has ended a run that is done
    total_time: str | None = None
    error: str | None = None

    def as_stats(self) -> dict[str, Any]:
        """Return the stats file's content. Slicer needs `epoch` and a non-zero `total_epochs`, and takes no null."""
        stats = {"format": FORMAT, "process": this_process(), "epoch": 0, **vars(self)}
        history = stats.pop("history")
        stats["doubtful_labels"] = self.doubtful_labels and list(map(asdict, self.doubtful_labels))
        if self.train_cases and history.epochs:  # a resumed run shows its progress once it trains again
            stats.update(epoch=len(history.epochs), loss=history.epochs[-1].loss)
            stats.update(data_wait_share=history.data_wait_share)
            if history.validated:
                stats.update(dice=history.epochs[history.validated - 1].by_label, published=history.published)
        return {name: value for name, value in stats.items() if value is not None and name != "path"}

    def write(self, stage: str = "") -> None:
        """Write the stats file, after moving on to `stage` if one is given."""
        self.stage = stage or self.stage
        try:
            if self.path:
                write_json(self.path, self.as_stats())
        except DiskError as error:  # there may be room again by the time that there are weights to save
            logger.warning("%s", error)


def start_record(model: Model, total_epochs: int, is_written: bool = True) -> TrainingRecord:
    """Begin the record of a new run, whose stats replace those of the last run."""
    if is_written and (last := read_stats(model)).get("stage") == "interrupted":
        _end_report(model, last)
    record = TrainingRecord(_stats_path(model) if is_written else None, History(), total_epochs)
    record.write()
    return record


def read_stats(model: Model) -> dict[str, Any]:
    """Return the stats of the latest run. A killed trainer could not say so, and gets the stage `interrupted`."""
    stats = _stored_stats(model)
    owner = stats.pop("process", None)
    if owner and stats.get("stage") not in ENDED and is_abandoned(_stats_path(model), owner):
        stats["stage"] = "interrupted"
    return stats


def record_killed_run(model: Model, ending: Mapping[str, str]) -> None:
    """Put the `stage` and any `error` into the stats and the report of a run whose trainer could not state them.

    That trainer may also have died before it could replace the record that this process had begun for it.
    """
    stats = _stored_stats(model)
    if stats.get("process") == this_process() or read_stats(model).get("stage") == "interrupted":
        _end_report(model, stats := stats | dict(ending))
        with suppress(OSError, DiskError):  # the run then counts as interrupted
            write_json(_stats_path(model), stats)


def run_folder(model: Model, stats: Mapping[str, Any]) -> Path | None:
    """Return the folder of the run that has these stats, wherever the app has been moved since, or on what system."""
    return model.runs_dir / PureWindowsPath(stats["report"]).parent.name if stats.get("report") else None


def current_report(model: Model, stats: Mapping[str, Any]) -> str | None:
    """Return the HTML of the run's report, saying how the run stands now, or None if there is no report."""
    try:
        return report_with_ending(folder / REPORT, stats) if (folder := run_folder(model, stats)) else None
    except OSError:
        return None


def _end_report(model: Model, stats: Mapping[str, Any]) -> None:
    if folder := run_folder(model, stats):
        write_ending(folder / REPORT, stats)


def _stored_stats(model: Model) -> dict[str, Any]:
    try:
        return dict(json.loads(_stats_path(model).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _stats_path(model: Model) -> Path:
    return model.run_dir / "train_stats.json"
