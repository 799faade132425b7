"""Give a network's convolutions and norms the back end's kernels. All other layers, and their order, stay torch's.

Features keep torch's shape of (B, channels, ...), but lie in memory with the channels last.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lowmem.devices.onednn import has_foreign_hooks, remove_hooks
from lowmem.networks.backend.choice import CONVOLUTIONS, suits_winograd
from lowmem.networks.backend.norms import normalise
from lowmem.networks.backend.winograd import convolve
from lowmem.networks.copies import shallow_copy

_FEWEST_VOXELS = 1024  # For fewer, mixing the weights costs more than it saves.


def _is_group_norm(module: Any) -> bool:
    """An instance norm is a group norm with one channel in each group."""
    is_instance_norm = type(module) in (nn.InstanceNorm2d, nn.InstanceNorm3d) and not module.track_running_stats
    return (is_instance_norm or type(module) is nn.GroupNorm) and not has_foreign_hooks(module)


def with_winograd(network: nn.Module) -> nn.Module:
    """Return a copy for inference on a CPU in fp32, which shares the weights."""
    altered: Any = shallow_copy(network)
    pairs = list(zip(altered.modules(), network.modules(), strict=True))
    for layers in [each for each in altered.modules() if isinstance(each, nn.Sequential)]:
        for number, (before, norm, after) in enumerate(zip(layers, [*layers][1:], [*layers][2:], strict=False), 1):
            if _suits_in_place(before, norm, after):
                layers[number] = _Function(partial(_norm, norm, getattr(after, "negative_slope", 0.0)))
                layers[number + 1] = nn.Identity()
    for module, original in pairs:
        if suits_winograd(module):
            remove_hooks(module)
            module.convolve_parts = _Convolution(original)
            module.forward = module.convolve_parts.of_one
        elif _is_group_norm(module):
            module.forward = partial(_norm, original, None)
    return altered


def _suits_in_place(before: nn.Module, norm: nn.Module, after: nn.Module) -> bool:
    """Return whether nothing but the norm sees the output of `before`, and a ReLU follows that the norm can apply."""
    is_plain = not (has_foreign_hooks(before) or has_foreign_hooks(after))
    return is_plain and type(before) in CONVOLUTIONS and _is_group_norm(norm) and type(after) in (nn.ReLU, nn.LeakyReLU)


class _Function(nn.Module):
    def __init__(self, forward: Any) -> None:
        super().__init__()
        self.forward = forward


class _Convolution:
    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def of_one(self, features: torch.Tensor) -> torch.Tensor:
        return self([features])

    def __call__(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        layer, (batch, _, *size) = self._layer, parts[0].shape
        if math.prod(size) < _FEWEST_VOXELS:
            return layer(torch.cat(list(parts), dim=1))
        result = parts[0].new_empty((batch, *size, layer.out_channels))
        # The slices of a 2D network are the planes of a volume, along which the kernel has a size of 1.
        weight = layer.weight if len(size) == 3 else layer.weight[:, :, None]
        volumes = [each if len(size) == 3 else each[None] for each in (result, *map(_channels_last, parts))]
        for own, *inputs in zip(*volumes, strict=True):
            convolve(inputs, weight, layer.bias, own)
        return result.movedim(-1, 1)


def _channels_last(features: torch.Tensor) -> torch.Tensor:
    return features.movedim(1, -1).contiguous()


def _norm(norm: Any, negative_slope: float | None, features: torch.Tensor) -> torch.Tensor:
    """With a `negative_slope`, apply that leaky ReLU too, and overwrite the features."""
    voxels, channels = _channels_last(features), features.shape[1]
    result = torch.empty_like(voxels) if negative_slope is None else voxels
    weight = torch.ones(channels) if norm.weight is None else norm.weight
    affine = torch.stack([weight, torch.zeros(channels) if norm.bias is None else norm.bias])
    groups, slope = getattr(norm, "num_groups", channels), 1.0 if negative_slope is None else negative_slope
    for own, place in zip(voxels, result, strict=True):
        normalise(own.view(-1, channels), place.view(-1, channels), groups, norm.eps, affine, slope)
    return result.movedim(-1, 1)
