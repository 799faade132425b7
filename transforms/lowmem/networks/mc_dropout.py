"""Dropout at inference, for any convolutional network, whether or not it was built with any."""

import torch

from lowmem.errors import LowmemError

_DROPPED_SHARE = 0.2


class MCDropout:
    """Makes `network`, and any copy made of it afterwards, one of `samples` networks that each lack some channels.

    They are the same for every window and scan, so scores can be compared. Only the widest convolutions are thinned:
    the narrow ones, near the input and the output, have no channels to spare.
    """

    def __init__(self, network: torch.nn.Module, samples: int, seed: int) -> None:
        self.samples, self.chosen = samples, 0
        inner = [each for each in network.modules() if isinstance(each, torch.nn.Conv3d)][:-1]
        if not inner:
            raise LowmemError("Uncertainty cannot be scored: the network has no inner 3D convolutions to drop out.")
        widest, generator = max(each.out_channels for each in inner), torch.Generator().manual_seed(seed)
        for convolution in inner:
            if 2 * convolution.out_channels >= widest:
                kept = torch.rand((samples, convolution.out_channels, 1, 1, 1), generator=generator) > _DROPPED_SHARE
                self._thin(convolution, kept / (1 - _DROPPED_SHARE))

    def _thin(self, convolution: torch.nn.Module, factors: torch.Tensor) -> None:
        # A plain function, which a copy of the network shares instead of copying this object.
        convolution.register_forward_hook(lambda _, __, output: output.mul_(factors[self.chosen].to(output.device)))
