"""Read a region of a cached volume on the model's grid."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from lowmem.devices.transfers import upload
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.separable import apply_taps, interpolation_taps
from lowmem.volumes.geometry import Box, Size, spans

# A window at 3 mm covers 200 million voxels of a 0.5 mm scan. They are read this many at a time.
_VOXELS_PER_READ = 2**22


class Voxels(Protocol):
    """Voxels come from a cache entry, or from an array in its place."""

    @property
    def slope(self) -> float: ...

    @property
    def intercept(self) -> float: ...

    def read(self, box: Box, channel: int = 0) -> np.ndarray: ...


def _thickness(steps: np.ndarray, size: Size) -> int:
    return max(int(_VOXELS_PER_READ / (math.prod(steps) * size[1] * size[2])), 1)


def _layers(grid: ModelGrid, box: Box) -> list[Box]:
    thickness = _thickness(grid.steps, tuple(map(len, box)))
    return [(box[0][span.start : span.stop], *box[1:]) for span in spans(len(box[0]), thickness)]


def read_linear_bytes(steps: np.ndarray, size: Size) -> int:
    """Bound the memory of `read_linear`: the result twice, and a layer with what its filters make of it."""
    planes = min(_thickness(steps, size), size[0])
    layer = math.prod(side * max(step, 1) + 2 for side, step in zip((planes, *size[1:]), steps, strict=True))
    return math.ceil(16 * layer) + 8 * math.prod(size) * (planes < size[0])


def read_linear(
    scan: Voxels,
    grid: ModelGrid,
    box: Box,
    device: torch.device,
    channel: int = 0,
    first: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """Interpolate `box`, which lies inside the grid, as float32. `first` is applied to the scan's own voxels."""
    layers = []
    for layer in _layers(grid, box):
        taps = [interpolation_taps(grid.model_to_scan[axis][span], axis) for axis, span in enumerate(layer)]
        voxels = upload(scan.read(tuple(along.needed for along in taps), channel), device).float()
        if (scan.slope, scan.intercept) != (1, 0):
            voxels = voxels.mul_(scan.slope).add_(scan.intercept)
        layers.append(apply_taps(first(voxels) if first else voxels, taps))
    return layers[0] if len(layers) == 1 else torch.cat(layers)


def read_nearest(label: Voxels, grid: ModelGrid, box: Box) -> np.ndarray:
    """Read the label's stored values by nearest neighbour. Where `box` leaves the grid, the edge is repeated."""
    layers = []
    for layer in _layers(grid, box):
        nearest = [
            np.rint(positions.take(span, mode="clip")).astype(int)
            for positions, span in zip(grid.model_to_scan, layer, strict=True)
        ]
        values = label.read(tuple(range(indices[0], indices[-1] + 1) for indices in nearest))
        for axis, indices in enumerate(nearest):
            values = values.take(indices - indices[0], axis)
        layers.append(values)
    return np.concatenate(layers)
