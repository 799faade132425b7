"""Share each step among the ranks, with PyTorch's DistributedDataParallel.

DDP usually adds up gradients during the backward pass. A rank whose GPU filled up halfway would then leave the others
waiting for ever. So each rank first finishes its local pass, falling back as often as it must, and DDP follows.
"""

import torch
from torch.nn.parallel import DistributedDataParallel

from lowmem.devices.process_group import ProcessGroup
from lowmem.errors import NotFiniteError
from lowmem.optimization.loss import NOT_FINITE


class _ZeroLoss(torch.nn.Module):
    """This module's backward pass adds zero to every gradient, so that DDP reduces them all, even an unused layer's."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self) -> torch.Tensor:
        return 0 * torch.stack([each.sum() for each in self.parameters() if each.requires_grad]).sum()


class Replica:
    """A replica keeps one rank's `network` in step with the others. Making it copies the leader's weights."""

    def __init__(self, network: torch.nn.Module, group: ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._others_sums: torch.Tensor | None = None  # for the step that is under way
        backend = group.group_for(device)
        with group.communicating():
            self._ddp = DistributedDataParallel(_ZeroLoss(network), process_group=backend, broadcast_buffers=False)

    def exchange(self, sums: torch.Tensor) -> torch.Tensor:
        """Trade this rank's loss sums for the total of the others', only once however often a step is tried."""
        if self._others_sums is None:
            if not (sent := sums.cpu()).isfinite().all():
                raise NotFiniteError(NOT_FINITE)
            self._others_sums = self._group.sum_of_others(sent)
        return self._others_sums.to(sums.device)

    def all_reduce_gradients(self) -> None:
        with self._group.communicating():
            self._ddp().backward()
        for parameter in self._ddp.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(self._group.size)  # DDP averages
        self._others_sums = None

    def broadcast_buffers(self) -> None:
        """Overwrite this rank's buffers with the leader's."""
        buffers = list(self._ddp.buffers())
        received = self._group.broadcast(lambda: [buffer.cpu() for buffer in buffers])
        for buffer, values in zip(buffers, received, strict=True):
            buffer.copy_(values)
