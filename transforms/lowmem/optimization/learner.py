"""Take one optimiser step, with loss scaling for fp16 and with gradients from every rank."""

import logging
from typing import Any

import torch

from lowmem.data.batch import Batch
from lowmem.data.simulated_clicks import corrected
from lowmem.devices.out_of_memory import calls_for_step_down, original_message
from lowmem.devices.placement import CPU, Placement
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.errors import NotFiniteError, OutOfGpuMemoryError
from lowmem.memory.estimate import profile_of
from lowmem.networks.activation_checkpointing import undoing_batch_norm_updates
from lowmem.networks.copies import copy_to
from lowmem.optimization.ddp import Replica
from lowmem.optimization.gradients import backpropagate
from lowmem.optimization.loss import NOT_FINITE
from lowmem.optimization.optimizer import Optimizer
from lowmem.settings.schema import TrainSettings

logger = logging.getLogger(__name__)

_LARGEST_GRADIENT_NORM = 1.0
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_THE_SCALE = 2000


class Learner:
    """A learner is a network with its optimiser. A step that fails changes neither, so it can be tried again."""

    def __init__(
        self,
        network: torch.nn.Module,
        settings: TrainSettings,
        group: ProcessGroup = SINGLE_PROCESS,
        stored: dict[str, Any] | None = None,
    ) -> None:
        """`network` is on the CPU. `stored` is an earlier learner's `state_dict`."""
        self.network, self._settings, self._group, self._device = network, settings, group, CPU
        self._head = profile_of(settings).training_head
        if stored:
            self.network.load_state_dict(stored["network"])
        self._optimizer = Optimizer(self.network, stored["optimizer"] if stored else None)
        self._loss_scale = stored["loss_scale"] if stored else _FIRST_LOSS_SCALE
        self._steps_at_scale = 0
        self._replica: Replica | None = None

    def state_dict(self) -> dict[str, Any]:
        network, optimizer = self.network.state_dict(), self._optimizer.state_dict()
        return {"network": network, "optimizer": optimizer, "loss_scale": self._loss_scale}

    def move_to(self, device: torch.device) -> None:
        if device != self._device:
            network = copy_to(self.network, device)
            optimizer = Optimizer(network, self._optimizer.state_dict())
            self.network, self._optimizer, self._device = network, optimizer, device

    def join_group(self) -> None:
        """Connect to the other ranks. Call this once the network is on the device where it will stay."""
        if self._group.size > 1:
            self._replica = Replica(self.network, self._group, self._device)

    def step(self, batch: Batch, learning_rate: float, placement: Placement) -> float:
        """Learn from one batch, and return its loss."""
        self.move_to(placement.network)
        batch = corrected(batch, self.network, self._settings, placement)
        self.network.train()
        while (loss := self._try_step(batch, learning_rate, placement)) is None:
            logger.debug("The gradients overflowed fp16. Trying a loss scale of %g.", self._loss_scale)
        return loss

    def broadcast_buffers(self) -> None:
        """Take the leader's batch-norm statistics, so that all ranks validate the same network."""
        if self._replica:
            self._replica.broadcast_buffers()

    def _try_step(self, batch: Batch, learning_rate: float, placement: Placement) -> float | None:
        """Return the loss, or None if the gradients overflowed and the loss scale has been lowered for another try."""
        network, settings, scaled = self.network, self._settings, placement.precision == "fp16"
        scale = self._loss_scale if scaled else 1.0
        exchange = self._replica.exchange if self._replica else None
        try:
            with undoing_batch_norm_updates(network) as keep_statistics:
                loss = backpropagate(network, self._head, settings, batch, placement, scale, exchange)
                gradients = [each.grad for each in network.parameters() if each.grad is not None]
                for gradient in gradients if scaled else ():
                    gradient.div_(scale)
                if loss.isfinite() and torch.nn.utils.get_total_norm(gradients).isfinite():
                    value = loss.item()
                    self._update(learning_rate)
                    keep_statistics()
                    self._steps_at_scale += 1
                    if scaled and self._steps_at_scale == _STEPS_TO_DOUBLE_THE_SCALE:
                        self._rescale(2)
                    return value
        finally:
            network.zero_grad()
        if scaled and loss.isfinite() and self._loss_scale > 1:
            self._rescale(1 / 2)
            return None
        raise NotFiniteError(NOT_FINITE)

    def _update(self, learning_rate: float) -> None:
        try:
            if self._replica:
                self._replica.all_reduce_gradients()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), _LARGEST_GRADIENT_NORM)
            self._optimizer.step(learning_rate)
        except RuntimeError as error:
            if self._replica and calls_for_step_down(error):  # the other ranks have gone on, so there is no second try
                raise OutOfGpuMemoryError(
                    f"The GPU could not finish the update ({original_message(error)}). Train again to resume."
                ) from error
            raise

    def _rescale(self, factor: float) -> None:
        self._loss_scale *= factor
        self._steps_at_scale = 0
