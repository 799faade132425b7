"""Optimiser steps, under a schedule that ends with `max_epochs` or `max_minutes`."""

import math
import time
from collections.abc import Iterator
from statistics import fmean

import torch
from monai.losses import DiceCELoss

from lowmem.errors import LowmemError
from lowmem.models.network import logits_of
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.training.batches import Batch

_WARM_UP_SHARE = 0.05
_LARGEST_GRADIENT_NORM = 1.0


def make_loss(classes: int) -> torch.nn.Module:
    """With MONAI's defaults, the background holds a small organ at Dice 0 for hundreds of steps."""
    return DiceCELoss(
        include_background=False,
        to_onehot_y=True,
        softmax=True,
        batch=True,
        squared_pred=True,
        lambda_dice=4,
        weight=torch.tensor([0.1] + [1.0] * (classes - 1)),
    )


class Loop:
    def __init__(self, network: torch.nn.Module, batches: Iterator[Batch], settings: Settings) -> None:
        self._network = network
        self._batches = batches
        self._settings = settings
        self._loss = make_loss(settings.classes).to(next(network.parameters()).device)
        self._optimizer = torch.optim.AdamW(network.parameters(), settings.learning_rate, weight_decay=1e-5)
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
        self._network.train()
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
        for group in self._optimizer.param_groups:
            group["lr"] = self._settings.learning_rate * warm_up * (1 + math.cos(math.pi * before)) / 2

        images, classes = next(self._batches)
        loss = self._loss(logits_of(self._network, images, self._settings.classes), classes)
        if not loss.isfinite():
            raise LowmemError(
                f"The loss is not finite at step {self.steps}. The served weights are unharmed. "
                "Lower 'learning_rate', or choose an 'intensity' that normalises the scans."
            )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), _LARGEST_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()
