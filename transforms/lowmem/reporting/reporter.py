"""Tell the log, the stats, the trackers and the report how a run goes. None of them can end a run that is under way."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from lowmem.models.model import Model
from lowmem.reporting.curves import Curves, write_curves
from lowmem.reporting.doubtful_labels import DoubtfulLabel
from lowmem.reporting.history import Overlay
from lowmem.reporting.report import write_report
from lowmem.reporting.stats import REPORT, TrainingRecord
from lowmem.reporting.tracking import MLflow, TensorBoard
from lowmem.settings.schema import TrainSettings
from lowmem.utils.progress import duration_text

logger = logging.getLogger(__name__)

# Each write of the stats goes through to the disk, which takes longer than finding a scan that is cached already.
_SECONDS_BETWEEN_WRITES = 0.25


class Reporter:
    """Every rank has a reporter. Only the leader opens its own, so the others report nothing."""

    def __init__(self, model: Model, record: TrainingRecord) -> None:
        self._model, self.record = model, record
        self._write_report: Callable[[], None] | None = None
        self._class_numbers: dict[str, int] = {}
        self._trackers: list[MLflow | TensorBoard] = []
        self._last_write = -math.inf

    def open(self, settings: TrainSettings, titles: Mapping[str, str]) -> None:
        """Start the trackers and name the report, once the record has the history that the run goes on from.

        `titles` are what people know the cases by, if not by their names. Only the report shows them.
        """
        name, history = self._model.name, self.record.history
        folder = self._model.runs_dir / history.run
        if settings.tracking_uri:  # it was asked for, so a fault at the start is an error
            self._trackers.append(MLflow(name, settings, folder, history))
        _try_to_write("TensorBoard", lambda: self._trackers.append(TensorBoard(folder, history)))
        self._write_report = partial(write_report, folder / REPORT, name, settings, self.record, titles)
        self._class_numbers = dict(settings.class_numbers)
        self._write_curves()  # a resumed run has some already
        self.record.report = str(folder / REPORT)
        self.record.write()

    def case_cached(self, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._last_write > _SECONDS_BETWEEN_WRITES:
            self.record.write(f"caching {done} of {total}")
            self._last_write = time.monotonic()

    def epoch_ended(self, total_epochs: int, seconds_left: float) -> None:
        record, epochs = self.record, self.record.history.epochs
        epoch, wait = epochs[-1], record.history.data_wait_share
        if record.report:  # only the leader has one
            message = "Epoch %d of %d: loss %.4f, %.0f%% waiting for data, %s left"
            logger.info(message, len(epochs), total_epochs, epoch.loss, 100 * wait, duration_text(seconds_left))
        record.total_epochs, record.seconds_left = total_epochs, round(seconds_left)
        self._write_curves()
        record.write()
        self._log({"train/loss": epoch.loss, "train/learning_rate": epoch.learning_rate, "train/data_wait_share": wait})

    def validation_ended(self, overlays: Sequence[Overlay]) -> None:
        self._write_curves()
        self.record.write()
        if (epoch := self.record.history.epochs[-1]).dice is not None:
            by_label = {f"dice/{label}": dice for label, dice in epoch.by_label.items()}
            self._log({"held_out/mean_dice": epoch.dice, **by_label}, overlays)

    def labels_checked(self, doubtful: list[DoubtfulLabel], coverage: str) -> None:
        self.record.doubtful_labels, self.record.label_check = doubtful, coverage
        if doubtful and self.record.report:  # only the leader has one
            lines = "".join(f"\n  {each}" for each in doubtful)
            logger.warning("These labels disagree most with the model. Look at them over their scans.%s", lines)
        logger.info("%s", coverage)

    def write_report(self) -> None:
        if self._write_report and self.record.train_cases and self.record.history.epochs:
            _try_to_write("The report", self._write_report)

    def close(self) -> None:
        """Write the last report and close the trackers. Call this once the record says how the run has ended."""
        self.write_report()
        report, is_done = Path(self.record.report or ""), self.record.stage == "done"
        for tracker in self._trackers:
            _try_to_write(type(tracker).__name__, partial(tracker.close, report, is_done))

    def _write_curves(self) -> None:
        if self._write_report and (history := self.record.history).epochs:
            curves = Curves(class_numbers=self._class_numbers, epochs=history.epochs)
            _try_to_write("The curves", partial(write_curves, self._model.runs_dir / history.run, curves))

    def _log(self, values: dict[str, float], overlays: Sequence[Overlay] = ()) -> None:
        """Pass `values` to the trackers, and drop each tracker that fails."""
        step = self.record.history.steps
        for tracker in list(self._trackers):
            if not _try_to_write(type(tracker).__name__, partial(tracker.log, step, values, overlays)):
                self._trackers.remove(tracker)


def _try_to_write(what: str, write: Callable[[], None]) -> bool:
    try:
        write()
    except Exception as error:  # a full disk, or whatever a database or a server raises
        logger.warning("%s could not be written. Training goes on. %r", what, error)
        return False
    return True
