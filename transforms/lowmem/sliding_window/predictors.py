"""A network, wherever a placement wants it."""

import torch

from lowmem.devices.placement import CPU, Placement
from lowmem.devices.precision import autocast
from lowmem.networks.build import output_of
from lowmem.networks.channels_last import with_channels_last
from lowmem.networks.copies import copy_to, is_on, shallow_copy
from lowmem.networks.head import Head, headless


class TorchPredictor:
    """Never moves or alters the network that it is given, which another thread may be using.

    With the name of a `head`, it gives that head's input instead of logits.
    """

    def __init__(self, network: torch.nn.Module, placement: Placement, head: str | None, classes: int | None) -> None:
        if not is_on(network, placement.network):
            network = copy_to(network, placement.network)
        elif head is not None:
            network = shallow_copy(network)
        self._network = with_channels_last(network) if placement.network == CPU else network
        self._placement = placement
        self._head_name = head
        self.head = None if head is None else Head.of(network, head).to(placement.work)
        self._channels = self.head.weight.shape[1] if self.head else classes

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        network, device = self._network, self._placement.network
        with headless(network, self._head_name), autocast(device, self._placement.precision):
            return output_of(network, windows.to(device), self._channels)
