"""Say which layers and networks the back end speeds up, and what memory it takes. This does not load LLVM."""

import math
from typing import Any

import torch

from lowmem.devices.onednn import has_foreign_hooks
from lowmem.utils.units import MIB

CONVOLUTIONS = (torch.nn.Conv2d, torch.nn.Conv3d)
LLVM_BYTES = 80 * MIB  # Loading it and compiling a network's kernels takes this much.
TILES_AT_ONCE = 24
_LARGEST_MIXED_WEIGHTS = 128 * MIB
_MOST_THREADS = 32  # More would only wait for the memory.
# Torch needs less time for a smaller network or patch than it takes to compile and check the kernels.
_FEWEST_WEIGHTS, _FEWEST_VOXELS = 250_000, 40**3


def thread_count() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


def suits_winograd(layer: Any) -> bool:
    return (
        type(layer) in CONVOLUTIONS
        and {*layer.kernel_size} in ({3}, {1, 3})
        and {*layer.stride, *layer.dilation, layer.groups} == {1}
        and (layer.padding, layer.padding_mode) == (tuple(size // 2 for size in layer.kernel_size), "zeros")
        and _mixed_weight_bytes(layer) <= _LARGEST_MIXED_WEIGHTS
        and not has_foreign_hooks(layer)
    )


def gains_from_winograd(network: torch.nn.Module, window: tuple[int, ...]) -> bool:
    weights = sum(layer.weight.numel() for layer in _suited_layers(network))
    return weights >= _FEWEST_WEIGHTS and math.prod(window) >= _FEWEST_VOXELS


def workspace_bytes(network: torch.nn.Module) -> int:
    """Bound what a convolution takes beside its input and its result: its mixed weights, and each thread's tiles."""

    def needs(layer: Any) -> int:
        tiles = thread_count() * TILES_AT_ONCE * _products(layer) * (layer.in_channels + layer.out_channels + 32)
        return _mixed_weight_bytes(layer) + 2 * layer.weight.nbytes + 4 * tiles

    return max(map(needs, _suited_layers(network)), default=0)


def _suited_layers(network: torch.nn.Module) -> list[Any]:
    return [layer for layer in network.modules() if suits_winograd(layer)]


def _products(layer: Any) -> int:
    return 6 ** layer.kernel_size.count(3)


def _mixed_weight_bytes(layer: Any) -> int:
    return 4 * _products(layer) * layer.in_channels * layer.out_channels
