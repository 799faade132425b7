"""Where a U-Net joins its upsampled features to a skip connection, convolve the two in slabs.

They would be the largest tensors of a DynUNet, a BasicUNet or nnU-Net's networks. Neither the result nor the keys of
the weights change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from lowmem.volumes.geometry import spans

_FEWEST_VALUES = 2**24  # A smaller skip connection is not worth splitting.
_SLABS = 8


def upsample_and_join(coarse: torch.Tensor, upsample: Any, skip: torch.Tensor, convolution: torch.nn.Module) -> Any:
    """Return the input of the layers that start with `convolution`. They must have been given to `accept_join`."""
    join = Join(coarse, skip, lambda coarse, skip: [upsample(coarse), skip])
    in_slabs = is_local([upsample], [convolution]) and join.is_worth_slabs(upsample.stride)
    return join if in_slabs or "convolve_parts" in vars(convolution) else join.joined(coarse, skip)


def accept_join(layers: torch.nn.Sequential) -> None:
    layers.__class__ = JoiningLayers


def is_local(upsample: Any, layers: Any) -> bool:
    """Return whether each coarse plane is upsampled by itself, and a fine one needs only its two neighbours."""
    up, convolution = upsample[0], layers[0]
    return (
        (len(upsample), type(up), type(convolution)) == (1, torch.nn.ConvTranspose3d, torch.nn.Conv3d)
        and (up.kernel_size, up.padding, up.output_padding) == (up.stride, (0, 0, 0), (0, 0, 0))
        and (convolution.kernel_size[0], convolution.padding[0], convolution.stride[0]) in ((3, 1, 1), (1, 0, 1))
    )


class Join(NamedTuple):
    """This replaces the joined tensor until the first convolution. Activation checkpointing sees into a tuple."""

    coarse: torch.Tensor
    skip: torch.Tensor
    parts: Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]  # It upsamples, and puts the two in order.

    def joined(self, coarse: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.parts(coarse, skip), dim=1)

    def is_worth_slabs(self, stride: tuple[int, ...]) -> bool:
        is_even = self.skip.shape[2:] == tuple(n * step for n, step in zip(self.coarse.shape[2:], stride, strict=True))
        return is_even and self.skip.numel() >= _FEWEST_VALUES

    def convolve(self, convolution: torch.nn.Module) -> torch.Tensor:
        if convolve_parts := vars(convolution).get("convolve_parts"):  # The CPU's back end reads them where they lie.
            return convolve_parts(self.parts(self.coarse, self.skip))
        planes = self.coarse.shape[2]
        zoom, slabs = self.skip.shape[2] // planes, []

        def convolved(coarse: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
            return convolution(self.joined(coarse, skip))

        for span in spans(planes, -(-planes // _SLABS)):
            start, stop = max(span.start - 1, 0), min(span.stop + 1, planes)
            parts = self.coarse[:, :, start:stop], self.skip[:, :, start * zoom : stop * zoom]
            slab = checkpoint(convolved, *parts, use_reentrant=False) if torch.is_grad_enabled() else convolved(*parts)
            slabs.append(slab.narrow(2, (span.start - start) * zoom, len(span) * zoom))
        return torch.cat(slabs, dim=2)


class JoiningLayers(torch.nn.Sequential):
    def forward(self, features: Any) -> torch.Tensor:
        for layer in self:
            features = features.convolve(layer) if isinstance(features, Join) else layer(features)
        return features
