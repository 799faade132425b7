"""Read a region on nnU-Net's grid, by the cubic spline of scikit-image's `resize`.

SciPy filters the whole volume before it evaluates the spline. Both steps are linear and act on each axis by itself,
and the filter dies away within a few voxels. So together they are one kernel, which needs only a rim around a region.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from lowmem.devices.transfers import upload
from lowmem.preprocessing.nnunet_grid import NnunetGrid
from lowmem.preprocessing.separable import Taps, apply_taps
from lowmem.volumes.geometry import Box, Size, slices_within, with_span

_POLE = math.sqrt(3) - 2  # The filter shrinks by this factor with each voxel.
_REACH = 10  # This many voxels away, the kernel is down to two millionths.
_VOXELS_PER_READ = 2**22

Read = Callable[[Box], torch.Tensor]  # It gives the float32 voxels that are resized, in a box of their own grid.


def read_cubic(read: Read, grid: NnunetGrid, box: Box, ranges: np.ndarray) -> torch.Tensor:
    """Interpolate `box`, which lies inside the grid, and clip the overshoot to what `value_ranges` has found."""
    taps, result = [_taps(grid, axis, span) for axis, span in enumerate(box)], None
    for part, own in pieces(box, taps):
        voxels = apply_taps(read(tuple(along.needed for along in own)), own)
        result = voxels.new_empty([len(span) for span in box]) if result is None else result
        result[slices_within(part, box)] = voxels
        del voxels
    assert result is not None
    if (axis := grid.coarse_axis) is not None:
        ranges = ranges[:, taps[axis].indices[:, 0]]
    low, high = upload(ranges, result.device).view(2, *(-1 if n == axis else 1 for n in range(3)))
    return result.clamp_(low, high)


def read_cubic_bytes(steps: np.ndarray, size: Size) -> int:
    """Bound the memory of `read_cubic`: the result, and a piece with what its filters make of it and their taps."""
    sides = np.array(size) * np.maximum(steps, 1) + 2 * _REACH
    piece = min(math.ceil(sides.prod()), _VOXELS_PER_READ)
    return 4 * math.prod(size) + 16 * piece + 24 * _REACH * math.ceil(sides[0] * sides[1:].max())


def value_ranges(read: Read, grid: NnunetGrid, boxes: Iterable[Box]) -> list[list[float]]:
    """Return the lowest values and the highest: of each slice along the coarse axis if there is one, or else of all."""
    axis = grid.coarse_axis
    ranges = np.tile([[np.inf], [-np.inf]], 1 if axis is None else grid.scan_shape[axis])
    for box in boxes:
        voxels = read(box)
        others = [n for n in range(3) if n != axis]
        low, high = ranges if axis is None else ranges[:, box[axis].start : box[axis].stop]
        np.minimum(low, voxels.amin(others).cpu().numpy(), out=low)
        np.maximum(high, voxels.amax(others).cpu().numpy(), out=high)
    return ranges.tolist()


def pieces(box: Box, taps: list[Taps], most_voxels: int = 0) -> Iterator[tuple[Box, list[Taps]]]:
    """Halve `box` until neither a piece, nor what its `taps` need, nor anything between the two has too many voxels."""
    sides = [max(len(along.needed), len(span)) for along, span in zip(taps, box, strict=True)]
    axis = max(range(3), key=lambda n: sides[n] * (len(box[n]) > 1))
    if math.prod(sides) <= (most_voxels or _VOXELS_PER_READ) or (count := len(box[axis])) == 1:
        yield box, taps
        return
    for half in (range(count // 2), range(count // 2, count)):
        own = [along.part(half) if n == axis else along for n, along in enumerate(taps)]
        yield from pieces(with_span(box, axis, box[axis][half.start : half.stop]), own, most_voxels)


def _taps(grid: NnunetGrid, axis: int, span: range) -> Taps:
    positions, size = grid.model_to_scan[axis][span.start : span.stop, None], grid.scan_shape[axis]
    lower = np.floor(positions).astype(int)
    if axis == grid.coarse_axis or size == grid.shape[axis]:
        return Taps(lower, np.ones(lower.shape))
    # Four cubic B-splines reach a position, and the filter makes each one's coefficient from all the voxels.
    splines, offsets = np.arange(-1, 3), np.arange(1 - _REACH, _REACH + 1)
    distances = np.abs(positions - lower - splines)
    basis = ((2 - distances) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
    weights = basis @ _POLE ** np.abs(splines[:, None] - offsets)
    return Taps(np.clip(lower + offsets, 0, size - 1), weights / weights.sum(axis=1, keepdims=True))
