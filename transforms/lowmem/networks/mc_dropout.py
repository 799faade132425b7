"""Apply dropout at inference to any convolutional network, whether or not it was built with dropout."""

import torch

from lowmem.errors import LowmemError

_DROPPED_SHARE = 0.2


class MCDropout:
    """Monte Carlo dropout makes `samples` variants of a network, and has it and its copies act as the `chosen` one.

    Each variant lacks the same channels for every patch and scan, so scores can be compared. Only the widest
    convolutions lose channels, since the narrow ones near the input and the output have none to spare.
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
                self._add_dropout(convolution, kept / (1 - _DROPPED_SHARE))

    def _add_dropout(self, convolution: torch.nn.Module, factors: torch.Tensor) -> None:
        # The hook is a plain function, so a copy of the network shares it and does not copy this object.
        convolution.register_forward_hook(lambda _, __, output: output.mul_(factors[self.chosen].to(output.device)))
