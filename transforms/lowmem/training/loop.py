"""Optimiser steps, under a schedule that ends with `max_epochs` or `max_minutes`."""

import time
from collections.abc import Callable, Iterator
from statistics import fmean

from lowmem.data.batch import Batch
from lowmem.devices.process_group import ProcessGroup
from lowmem.memory.fallback import OomFallback
from lowmem.optimization.learner import Learner
from lowmem.reporting.history import Epoch, History
from lowmem.settings.schema import TrainSettings
from lowmem.utils.progress import with_progress

_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.4  # small organs are learnt late, so the rate is held until then
_SECONDS_BETWEEN_SAVES = 120  # within an epoch


class Loop:
    """Goes on from where `history` stands, and adds to it."""

    def __init__(
        self,
        learner: Learner,
        batches: Iterator[Batch],
        settings: TrainSettings,
        fallback: OomFallback,
        history: History,
        group: ProcessGroup,
    ) -> None:
        self._learner = learner
        self._batches = batches
        self._settings = settings
        self._fallback = fallback
        self._history = history
        self._group = group
        self._start = time.monotonic() - history.seconds

    @property
    def share_done(self) -> float:
        settings, history = self._settings, self._history
        of_steps = history.steps / (settings.max_epochs * settings.steps_per_epoch)
        of_time = history.seconds / (60 * settings.max_minutes) if settings.max_minutes else 0
        return min(max(of_steps, of_time), 1.0)

    @property
    def total_epochs(self) -> int:
        """Under `max_minutes`, an estimate."""
        epochs = len(self._history.epochs)
        return epochs if self.share_done == 1 else max(round(epochs / self.share_done), epochs + 1)

    @property
    def seconds_left(self) -> float:
        return self._history.seconds * (1 / self.share_done - 1)

    def run_epoch(self, save: Callable[[], None]) -> None:
        """The epoch is cut short when the time is up. A long one calls `save` now and then."""
        history, saved = self._history, time.monotonic()
        if history.epochs:
            self._fallback.return_to_gpu()
            self._read_clock()  # validation has taken its time
        steps = self._settings.steps_per_epoch - len(history.losses)
        for left in with_progress(reversed(range(steps)), steps, f"Steps of epoch {len(history.epochs) + 1}"):
            rate = self._step()
            if self.share_done == 1:
                break
            if left and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                save()
                saved = time.monotonic()
        history.epochs.append(Epoch(step=history.steps, loss=fmean(history.losses), learning_rate=rate))
        history.losses = []

    def _step(self) -> float:
        """Return the learning rate."""
        history, before, start = self._history, self.share_done, time.monotonic()
        batch = next(self._batches)
        history.waiting_seconds += time.monotonic() - start
        history.steps += 1
        warm_up = min(self.share_done / _WARM_UP_SHARE, 1)
        rate = self._settings.learning_rate * warm_up * min((1 - before) / _DECAY_SHARE, 1)
        history.losses.append(
            self._fallback.attempt(
                f"at step {history.steps}", lambda plan: self._learner.step(batch, rate, plan.placement)
            )
        )
        history.step_seconds += time.monotonic() - start
        self._read_clock()
        return rate

    def _read_clock(self) -> None:
        """One clock for all, or the ranks would take other rates and stop at other steps."""
        self._history.seconds = self._group.broadcast(lambda: time.monotonic() - self._start)
