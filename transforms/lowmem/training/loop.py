"""Take optimiser steps, under a learning-rate schedule that ends with `max_epochs` or `max_minutes`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from lowmem.data.batch import Batch
from lowmem.devices.process_group import ProcessGroup
from lowmem.memory.fallback import OomFallback
from lowmem.optimization.learner import Learner
from lowmem.reporting.history import Epoch, History
from lowmem.settings.schema import TrainSettings
from lowmem.utils.progress import Progress, reporting, with_progress

_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.4  # small organs are learnt late, so the rate is held until then
_SECONDS_BETWEEN_SAVES = 120  # within an epoch


@dataclass
class Loop:
    """The loop goes on from where `history` stands, and adds each step and epoch to it."""

    learner: Learner
    batches: Iterator[Batch]
    settings: TrainSettings
    fallback: OomFallback
    history: History
    group: ProcessGroup

    def __post_init__(self) -> None:
        self._start = time.monotonic() - self.history.seconds
        self._tell: Callable[[], None] = lambda: None

    @contextmanager
    def reported(self) -> Iterator["Loop"]:
        """Report the whole schedule as one loop, within which the epochs and the validations run."""
        silent = self._tell
        try:
            with reporting(self._describe) as self._tell:
                yield self
        finally:
            self._tell = silent  # The other refers back to this loop, which would keep its weights on the GPU.

    @property
    def share_done(self) -> float:
        settings, history = self.settings, self.history
        by_steps = history.steps / (settings.max_epochs * settings.steps_per_epoch)
        by_time = history.seconds / (60 * settings.max_minutes) if settings.max_minutes else 0
        return min(max(by_steps, by_time), 1.0)

    @property
    def total_epochs(self) -> int:
        """Return the number of epochs in the schedule. Under `max_minutes`, this is an estimate."""
        epochs = len(self.history.epochs)
        return epochs if self.share_done == 1 else max(round(epochs / self.share_done), epochs + 1)

    @property
    def seconds_left(self) -> float:
        return self.history.seconds * (1 / self.share_done - 1)

    def run_epoch(self, save: Callable[[], None]) -> None:
        """Train for an epoch, or until the time is up. Call `save` now and then if the epoch is long."""
        history, saved = self.history, time.monotonic()
        if history.epochs:
            self.fallback.return_to_gpu()
            self._read_clock()  # validation has taken its time
        steps = self.settings.steps_per_epoch - len(history.losses)
        for left in with_progress(reversed(range(steps)), steps, f"Steps of epoch {len(history.epochs) + 1}"):
            rate = self._step()
            self._tell()
            if self.share_done == 1:
                break
            if left and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                save()
                saved = time.monotonic()
        history.epochs.append(Epoch(step=history.steps, loss=fmean(history.losses), learning_rate=rate))
        history.losses = []

    def _describe(self) -> Progress:
        share, left = self.share_done, self.seconds_left if self.share_done else None
        current = "last validation" if share == 1 else ""
        return Progress("Training", int(100 * share), 100, left, "percent", current=current)

    def _step(self) -> float:
        """Take one step, and return its learning rate."""
        history, before, start = self.history, self.share_done, time.monotonic()
        batch = next(self.batches)
        history.waiting_seconds += time.monotonic() - start
        history.steps += 1
        warm_up = min(self.share_done / _WARM_UP_SHARE, 1)
        rate = self.settings.learning_rate * warm_up * min((1 - before) / _DECAY_SHARE, 1)
        when = f"at step {history.steps}"
        history.losses.append(self.fallback.attempt(when, lambda plan: self.learner.step(batch, rate, plan.placement)))
        history.step_seconds += time.monotonic() - start
        self._read_clock()
        return rate

    def _read_clock(self) -> None:
        """Read the leader's clock. With a clock each, the ranks would differ in their rates and their last step."""
        self.history.seconds = self.group.broadcast(lambda: time.monotonic() - self._start)
