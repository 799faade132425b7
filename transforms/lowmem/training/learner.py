"""A network with its optimiser. A step that fails changes neither, so it can be tried again in another way."""

import logging
from typing import Any

import torch

from lowmem.errors import NotFiniteError
from lowmem.memory.estimate import outline_of
from lowmem.memory.placement import CPU, Placement
from lowmem.models.copies import copy_to
from lowmem.models.recompute import trial_statistics
from lowmem.models.settings import Settings
from lowmem.training.batches import Batch
from lowmem.training.gradients import backpropagate

logger = logging.getLogger(__name__)

_LARGEST_GRADIENT_NORM = 1.0
_FIRST_LOSS_SCALE = 2.0**16
_BETAS = (0.9, 0.97)  # the usual 0.999 remembers more steps than a short run has


class Learner:
    def __init__(self, network: torch.nn.Module, settings: Settings) -> None:
        """`network` is on the CPU."""
        self.network = network
        self._settings = settings
        self._head = outline_of(settings).training_head
        self._device = CPU
        self._optimizer = _optimizer_for(network, None)
        self._loss_scale = _FIRST_LOSS_SCALE
        self._steps_at_scale = 0

    def move_to(self, device: torch.device) -> None:
        if device != self._device:
            network = copy_to(self.network, device)
            optimizer = _optimizer_for(network, self._optimizer.state_dict())
            self.network, self._optimizer, self._device = network, optimizer, device

    def step(self, batch: Batch, learning_rate: float, placement: Placement) -> float:
        """Return the loss."""
        self.move_to(placement.network)
        self.network.train()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        while (loss := self._try_step(batch, placement)) is None:
            logger.debug("The gradients overflowed fp16. Trying a loss scale of %g.", self._loss_scale)
        return loss

    def _try_step(self, batch: Batch, placement: Placement) -> float | None:
        # A scaler that an error has interrupted cannot go on, so each try has its own.
        scaled = placement.precision == "fp16"
        scaler = torch.amp.GradScaler(self._device.type, self._loss_scale, enabled=scaled)
        try:
            with trial_statistics(self.network) as keep_statistics:
                loss = backpropagate(self.network, self._head, self._settings.classes, batch, placement, scaler.scale)
                scaler.unscale_(self._optimizer)
                norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), _LARGEST_GRADIENT_NORM)
                if loss.isfinite() and norm.isfinite():
                    value = loss.item()
                    self._optimizer.step()
                    keep_statistics()
                    self._steps_at_scale += 1
                    if scaled and self._steps_at_scale == scaler.get_growth_interval():
                        self._rescale(scaler.get_growth_factor())
                    return value
        finally:
            self._optimizer.zero_grad()
        if scaled and loss.isfinite() and self._loss_scale > 1:
            self._rescale(scaler.get_backoff_factor())
            return None
        raise NotFiniteError(
            "The loss or its gradient is not finite. The served weights are unharmed. "
            "Lower 'learning_rate', or choose an 'intensity' that normalises the scans."
        )

    def _rescale(self, factor: float) -> None:
        self._loss_scale *= factor
        self._steps_at_scale = 0


def _optimizer_for(network: torch.nn.Module, stored: dict[str, Any] | None) -> torch.optim.Optimizer:
    """Fused, and with all its state from the start: its step needs no memory, so it cannot fail half done."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, betas=_BETAS, weight_decay=1e-5, fused=True)
    if stored is None:
        stored = optimizer.state_dict()
        stored["state"] = {
            number: {"step": torch.zeros(()), "exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.zeros_like(each)}
            for number, each in enumerate(parameters)
        }
    optimizer.load_state_dict(stored)
    return optimizer
