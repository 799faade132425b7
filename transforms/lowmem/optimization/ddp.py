"""One step shared among ranks, with PyTorch's DistributedDataParallel.

DDP usually adds up gradients during the backward pass. A rank whose card filled up halfway would then leave the others
waiting for ever. So each rank first finishes its own pass, stepping down as often as it must, and DDP follows.
"""

from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from lowmem.devices.process_group import ProcessGroup
from lowmem.errors import NotFiniteError
from lowmem.optimization.loss import NOT_FINITE


class _Weights(torch.nn.Module):
    """Its backward pass adds nothing to the gradients, but has DDP take up every one, also of an unused layer."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self) -> torch.Tensor:
        return 0 * torch.stack([each.sum() for each in self.parameters() if each.requires_grad]).sum()


class Replica:
    """Making one gives `network` the leader's weights."""

    def __init__(self, network: torch.nn.Module, group: ProcessGroup, device: torch.device) -> None:
        self._group = group
        backend = group.group_for(device)
        with group.communicating():
            self._ddp = DistributedDataParallel(_Weights(network), process_group=backend, broadcast_buffers=False)

    def exchange(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """For one step: from this rank's sums of the loss to the others'. They are asked once, however many tries."""
        known: list[torch.Tensor] = []

        def others(own: torch.Tensor) -> torch.Tensor:
            if not known:
                if not (sent := own.cpu()).isfinite().all():
                    raise NotFiniteError(NOT_FINITE)
                known.append(self._group.sum_of_others(sent))
            return known[0].to(own.device)

        return others

    def add_up_gradients(self) -> None:
        with self._group.communicating():
            self._ddp().backward()
        for parameter in self._ddp.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(self._group.size)  # DDP averages

    def share_buffers(self) -> None:
        """Take the leader's."""
        buffers = list(self._ddp.buffers())
        for own, broadcast in zip(
            buffers, self._group.broadcast(lambda: [each.cpu() for each in buffers]), strict=True
        ):
            own.copy_(broadcast)
