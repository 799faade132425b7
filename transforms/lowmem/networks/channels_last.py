"""Run a SegResNet on a CPU with the channels last in memory, which spares every convolution two reorderings.

A convolution keeps its input's layout, so only the norms and the head are changed. Instance norms undo that layout,
which makes a DynUNet slower in it, and a user's own network may not work in it.
"""

import math
from functools import partial
from typing import Any

import torch

from lowmem.networks.arguments import is_known_network
from lowmem.networks.copies import shallow_copy

_VALUES_AT_ONCE = 2**18  # This many stay in a core's cache.


def with_channels_last(network: torch.nn.Module) -> torch.nn.Module:
    """Return a copy for inference that shares the weights, or `network` itself if it would gain nothing."""
    # MONAI takes seconds to import, and other networks need none of it.
    if (type(network).__module__, type(network).__name__) != ("monai.networks.nets.segresnet", "SegResNet"):
        return network
    altered = shallow_copy(network)
    for module in altered.modules():
        if type(module) is torch.nn.GroupNorm and module.affine and "forward" not in vars(module):
            module.forward = partial(_group_norm, module)  # type: ignore[method-assign]
    return _replace_head(altered, "conv_final.2.conv") if network.use_conv_final else altered


def with_head_as_product(network: torch.nn.Module, head: str | None) -> torch.nn.Module:
    """Return a copy whose `head` is a matrix product. On a CPU, a convolution would copy its input and its output.

    If one of MONAI's networks has no head because an activation follows, its last layer is replaced likewise.
    """
    if head is None and is_known_network(type(network)):
        layers = [(name, each) for name, each in network.named_modules() if list(each.parameters(recurse=False))]
        for name, last in layers[-1:]:
            if type(last) is torch.nn.Conv3d and {*last.kernel_size, *last.stride, last.groups} == {1}:
                head = None if any(last.padding) else name
    return network if head is None else _replace_head(shallow_copy(network), head)


def _replace_head(network: torch.nn.Module, name: str) -> torch.nn.Module:
    head = network.get_submodule(name)
    head.forward = partial(_head_with_channels_first, head)
    return network


def _head_with_channels_first(head: Any, features: torch.Tensor) -> torch.Tensor:
    """Apply the head as a matrix product, which gives for free the channels-first layout that blending wants."""
    weight = head.weight.flatten(1).expand(len(features), -1, -1)
    bias = weight.new_zeros(head.out_channels) if head.bias is None else head.bias
    return torch.baddbmm(bias[:, None], weight, features.flatten(2)).unflatten(2, features.shape[2:])


def _group_norm(norm: torch.nn.GroupNorm, features: torch.Tensor) -> torch.Tensor:
    """Apply a group norm. In this layout torch's kernel gathers rounding errors of 0.1%, which change the mask."""
    voxels = features.movedim(1, -1).contiguous()
    rows = voxels.flatten(1, -2)
    parts = rows.split(at_once := math.ceil(_VALUES_AT_ONCE / rows[:, 0].numel()), dim=1)

    def by_group(sums: list[torch.Tensor]) -> torch.Tensor:
        grouped = torch.stack(sums).sum(0).view(len(rows), 1, norm.num_groups, -1) / rows.shape[1]
        return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(2)

    mean = by_group([part.sum(1, dtype=torch.float32) for part in parts])
    variance = by_group([(part - mean).square_().sum(1) for part in parts])
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift, normed = norm.bias - mean * scale, torch.empty_like(rows)
    for part, place in zip(parts, normed.split(at_once, dim=1), strict=True):
        torch.addcmul(shift, part, scale, out=place)  # in float32, whatever the features' type
    return normed.view(voxels.shape).movedim(-1, 1)
