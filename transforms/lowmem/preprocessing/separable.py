"""Make and apply linear filters that act on each axis by itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lowmem.devices.transfers import upload

# Each axis has one, in voxels. They are far above float32's precision, far below anything visible, and no two cancel.
_NUDGES = (1.0e-5, 1.414e-5, 1.732e-5)


@dataclass(frozen=True)
class Taps:
    """Along one axis, output `n` is the sum of `weights[n] * input[indices[n]]`."""

    indices: np.ndarray
    weights: np.ndarray

    @property
    def needed(self) -> range:
        return range(self.indices.min(), self.indices.max() + 1)

    def part(self, outputs: range) -> "Taps":
        return Taps(self.indices[outputs.start : outputs.stop], self.weights[outputs.start : outputs.stop])

    @property
    def changes_nothing(self) -> bool:
        is_single = (self.weights[:, 0] == 1).all() and not self.weights[:, 1:].any()
        return bool(is_single and np.array_equal(self.indices[:, 0], self.needed))


def area_taps(span: range, size: int) -> Taps:
    """Resize `span` to `size` as torch's `area` mode does: each new voxel is the mean of all that it meets."""
    bounds = np.arange(size + 1) * len(span)
    starts, stops = bounds[:-1, None] // size, -(-bounds[1:, None] // size)
    indices = starts + np.arange((stops - starts).max())
    return Taps(span.start + np.minimum(indices, stops - 1), (indices < stops) / (stops - starts))


def interpolation_taps(positions: np.ndarray, axis: int) -> Taps:
    """Interpolate linearly at `positions`, which are in voxels.

    The stock intensity recipe leaves a voxel alone if it is exactly zero. Halfway between 3 and -3,
    or a rounding error away from a 0, MONAI's float64 gives 1e-14 where float32 would give zero.
    Weights that are not exact binary fractions are therefore moved just enough for float32 to see it.
    """
    lower = np.floor(positions).astype(int)
    fraction = positions - lower
    inexact = (fraction * 1024) % 1 != 0
    fraction = fraction + inexact * np.where(fraction < 0.5, _NUDGES[axis], -_NUDGES[axis])
    return Taps(np.stack([lower, lower + (fraction > 0)], axis=1), np.stack([1 - fraction, fraction], axis=1))


def kernel_taps(centres: np.ndarray, size: int, kernel: np.ndarray) -> Taps:
    """Lay `kernel` around each of `centres`, along an axis that has zeros beyond its `size` voxels."""
    indices = centres[:, None] + np.arange(len(kernel)) - len(kernel) // 2
    inside = np.clip(indices, 0, size - 1)
    return Taps(inside, kernel * (indices == inside))


def apply_taps(voxels: torch.Tensor, taps: Sequence[Taps]) -> torch.Tensor:
    """Filter a 3D tensor that holds what each axis's taps have `needed`. The result need not be contiguous.

    The axis that is last in memory has to be swapped out of that place, which is the costly step.
    It is not swapped back: a second call does so on its way.
    """
    if all(along.changes_nothing for along in taps):
        return voxels
    if voxels.stride(1) < voxels.stride(2):
        return apply_taps(voxels.transpose(1, 2), (taps[0], taps[2], taps[1])).transpose(1, 2)
    voxels = _filter_rows(voxels.flatten(1)[None], taps[0])[0].unflatten(1, voxels.shape[1:])
    voxels = _filter_rows(voxels, taps[1])
    return _filter_rows(voxels.transpose(1, 2), taps[2]).transpose(1, 2)


def _filter_rows(stack: torch.Tensor, taps: Taps) -> torch.Tensor:
    """Filter the middle axis. `embedding_bag` sums weighted rows in one pass, ten times faster than a dense product."""
    planes, rows, columns = stack.shape
    indices = np.arange(planes)[:, None, None] * rows + (taps.indices - taps.needed.start)
    weights = np.tile(taps.weights.astype(np.float32), (planes, 1))
    sums = torch.nn.functional.embedding_bag(
        upload(indices.reshape(weights.shape), stack.device),
        stack.contiguous().view(-1, columns),
        per_sample_weights=upload(weights, stack.device),
        mode="sum",
    )
    return sums.view(planes, -1, columns)
