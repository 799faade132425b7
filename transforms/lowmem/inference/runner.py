"""A network, wherever a placement wants it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from lowmem.memory.placement import Placement
from lowmem.memory.precision import autocast
from lowmem.models.copies import copy_to, is_on, twin_of
from lowmem.models.head import Head, headless
from lowmem.models.network import output_of

Network = Callable[[torch.Tensor], Any]


class Runner:
    """Never moves or alters the network that it is given, which another thread may be using.

    With the name of a `head`, it gives that head's input instead of logits.
    """

    def __init__(self, network: Network, placement: Placement, head: str | None, classes: int | None) -> None:
        if isinstance(network, torch.nn.Module) and not is_on(network, placement.network):
            network = copy_to(network, placement.network)
        elif isinstance(network, torch.nn.Module) and head is not None:
            network = twin_of(network)
        self._network = network
        self._placement = placement
        self._head_name = head
        self.head = None
        if head is not None and isinstance(network, torch.nn.Module):
            self.head = Head.of(network, head).to(placement.work)
        self._channels = self.head.weight.shape[1] if self.head else classes

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        network, device = self._network, self._placement.network
        without_head = headless(network, self._head_name) if isinstance(network, torch.nn.Module) else nullcontext()
        with without_head, autocast(device, self._placement.precision):
            return output_of(network, windows.to(device), self._channels)
