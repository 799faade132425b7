"""Tell whether two files hold the same scan, whatever their formats."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from nibabel import orientations

from lowmem.volumes.geometry import Geometry, spans
from lowmem.volumes.volume import Volume

_SLAB_BYTES = 16 * 2**20
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # the relative error of a value that was scaled and saved as float32


def is_same_scan(first: Volume, second: Volume) -> bool:
    """Return True if they have equal values at equal places, as a scan and the copy that Slicer saves of it do.

    That copy may have another data type or order of axes, its slope applied, and no tilt. Peak memory is a few slabs.
    Where the two files order their voxels differently, `first` passes through a temporary file.
    """
    if first.channels != second.channels or (grids := _equal_grids(first, second)) is None:
        return False
    reorientation = orientations.ornt_transform(*(orientations.io_orientation(grid.voxel_to_world) for grid in grids))
    pairs: Iterator[tuple[np.ndarray, np.ndarray]]
    with tempfile.TemporaryFile() as spill:
        if first.channels == 1 and np.array_equal(reorientation, [[0, 1], [1, 1], [2, 1]]):
            pairs = ((a, b) for (*_, a), (*_, b) in zip(_planes(first), _planes(second), strict=True))
        else:
            pairs = _reordered_pairs(first, second, reorientation, spill)
        return all(_are_equal(first, second, *pair) for pair in pairs)


def _equal_grids(first: Volume, second: Volume) -> tuple[Geometry, Geometry] | None:
    """Return a grid of each volume such that the two agree up to the order of axes and a tilt, or None."""
    for grids in itertools.product((first.geometry, first.slicer_geometry), (second.geometry, second.slicer_geometry)):
        a, b = (grid.in_ras_order() for grid in grids)
        if a.coincides_with(b) or _differ_by_tilt(*grids) or _differ_by_tilt(a, b):
            return grids
    return None


def _differ_by_tilt(first: Geometry, second: Geometry) -> bool:
    return first.is_tilted_form_of(second) or second.is_tilted_form_of(first)


def _planes(volume: Volume) -> Iterator[tuple[int, int, np.ndarray]]:
    for channel, k, slab in volume.read_slabs([1] * volume.geometry.shape[2]):
        yield channel, k, slab[..., 0]


def _reordered_pairs(
    first: Volume, second: Volume, reorientation: np.ndarray, spill: IO[bytes]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield pieces of both that lie at the same place. `first` is written to `spill` in the order of `second`."""
    depth, axis, is_reversed = first.geometry.shape[2], int(reorientation[2, 0]), reorientation[2, 1] < 0
    steps = spans(depth, max(1, _SLAB_BYTES * depth // first.nbytes))
    slabs: list[list[tuple[int, list[range]]]] = [[] for _ in range(first.channels)]
    for channel, number, slab in first.read_slabs([len(span) for span in steps]):
        box, span = [range(size) for size in second.geometry.shape], steps[number]
        box[axis] = range(depth - span.stop, depth - span.start) if is_reversed else span
        slabs[channel].append((spill.tell(), box))
        spill.write(orientations.apply_orientation(slab, reorientation).tobytes("F"))
    for channel, k, plane in _planes(second):
        for start, (i, j, planes) in slabs[channel]:
            if k in planes:
                piece_bytes = len(i) * len(j) * first.dtype.itemsize
                spill.seek(start + (k - planes.start) * piece_bytes)
                piece = np.frombuffer(spill.read(piece_bytes), first.dtype).reshape(len(j), len(i)).T
                yield piece, plane[i.start : i.stop, j.start : j.stop]


def _are_equal(first: Volume, second: Volume, a: np.ndarray, b: np.ndarray) -> bool:
    """Compare stored values `a` of `first` and `b` of `second`. NaN and infinity count as 0, as ITK reads NIfTI."""
    if (first.slope, first.intercept) == (second.slope, second.intercept):
        if np.array_equal(a, b):
            return True
        if a.dtype.kind != "f" and b.dtype.kind != "f":
            return False
    a, b = (
        np.nan_to_num(stored.astype(float), copy=False, posinf=0, neginf=0) * volume.slope + volume.intercept
        for volume, stored in ((first, a), (second, b))
    )
    return np.allclose(a, b, _ROUNDING, _ROUNDING * max(abs(first.intercept), abs(second.intercept)))
