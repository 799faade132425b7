"""Tell the log, the stats, the trackers and the report of each epoch. None of them can end a run that is under way."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from lowmem.models.model import Model
from lowmem.reporting.history import History, Overlay
from lowmem.reporting.report import write_report
from lowmem.reporting.stats import Stats
from lowmem.reporting.tracking import MLflow, TensorBoard, Tracker
from lowmem.settings.schema import TrainSettings
from lowmem.utils.progress import clock

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, model: Model, settings: TrainSettings, history: History, stats: Stats) -> None:
        folder = model.runs_dir / history.run
        self.report_path = folder / "report.html"
        self._history = history
        self._stats = stats
        self._write_report = partial(write_report, self.report_path, model.name, settings, history)
        self._trackers: list[Tracker] = []
        if settings.tracking_uri:  # it was asked for, so a fault at the start is an error
            self._trackers.append(MLflow(model.name, settings, folder, history))
        _tried("TensorBoard", lambda: self._trackers.append(TensorBoard(folder, history)))
        stats.update(report=str(self.report_path))

    def trained(self, total_epochs: int, seconds_left: float) -> None:
        history, epoch = self._history, self._history.epochs[-1]
        number, wait = len(history.epochs), history.data_wait_share
        message = "Epoch %d of %d: loss %.4f, %.0f%% waiting for data, %s left"
        logger.info(message, number, total_epochs, epoch.loss, 100 * wait, clock(seconds_left))
        self._stats.update(
            epoch=number,
            total_epochs=total_epochs,
            loss=epoch.loss,
            seconds_left=round(seconds_left),
            data_wait_share=wait,
        )
        self._log({"train/loss": epoch.loss, "train/learning_rate": epoch.learning_rate, "train/data_wait_share": wait})

    def validated(self, overlays: Sequence[Overlay]) -> None:
        epoch = self._history.epochs[-1]
        if epoch.dice is not None:
            by_label = {f"dice/{label}": dice for label, dice in epoch.by_label.items()}
            self._log({"held_out/mean_dice": epoch.dice, **by_label}, overlays)

    def write_report(self) -> None:
        _tried("The report", partial(self._write_report, self._stats.values))

    def close(self) -> None:
        """Once the stats say how the run has ended."""
        if self._history.epochs:
            self.write_report()
        for tracker in self._trackers:
            _tried(
                type(tracker).__name__, partial(tracker.close, self.report_path, self._stats.values["stage"] == "done")
            )

    def _log(self, values: dict[str, float], overlays: Sequence[Overlay] = ()) -> None:
        self._trackers = [
            tracker
            for tracker in self._trackers
            if _tried(type(tracker).__name__, partial(tracker.log, self._history.steps, values, overlays))
        ]


def _tried(what: str, write: Callable[[], None]) -> bool:
    try:
        write()
    except Exception as error:  # a full disk, or whatever a database or a server raises
        logger.warning("%s could not be written. Training goes on. %r", what, error)
        return False
    return True
