"""Optimiser steps, under a schedule that ends with `max_epochs` or `max_minutes`."""

import time
from collections.abc import Iterator
from statistics import fmean

from lowmem.memory.ladder import Ladder
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.training.batches import Batch
from lowmem.training.learner import Learner

_WARM_UP_SHARE = 0.05
_DECAY_SHARE = 0.4  # small organs are learnt late, so the rate is held until then


class Loop:
    def __init__(self, learner: Learner, batches: Iterator[Batch], settings: Settings, ladder: Ladder) -> None:
        self._learner = learner
        self._batches = batches
        self._settings = settings
        self._ladder = ladder
        self._start = time.monotonic()
        self.steps = 0
        self.epochs = 0

    @property
    def share_done(self) -> float:
        settings = self._settings
        of_steps = self.steps / (settings.max_epochs * settings.steps_per_epoch)
        of_time = (time.monotonic() - self._start) / (60 * settings.max_minutes) if settings.max_minutes else 0
        return min(max(of_steps, of_time), 1.0)

    def run_epoch(self) -> float:
        """Return the mean loss. The epoch is cut short when the time is up."""
        if self.epochs:
            self._ladder.return_to_card()
        self.epochs += 1
        steps, losses = self._settings.steps_per_epoch, []
        for _ in with_progress(range(steps), steps, f"Steps of epoch {self.epochs}"):
            losses.append(self._step())
            if self.share_done == 1:
                break
        return fmean(losses)

    def _step(self) -> float:
        before = self.share_done
        self.steps += 1
        warm_up = min(self.share_done / _WARM_UP_SHARE, 1)
        rate = self._settings.learning_rate * warm_up * min((1 - before) / _DECAY_SHARE, 1)
        batch = next(self._batches)
        return self._ladder.attempt(
            f"at step {self.steps}", lambda plan: self._learner.step(batch, rate, plan.placement)
        )
