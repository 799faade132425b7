"""Cache a scan's voxels, and measure the range of each channel on the way."""

import math
from pathlib import Path

import numpy as np

from lowmem.cache.arrays import chunk_shape, create_array, read_tiles, write_record
from lowmem.cache.entry import voxels_name
from lowmem.errors import LowmemError
from lowmem.volumes.geometry import slices, whole
from lowmem.volumes.volume import Volume

_SAMPLED_VOXELS = 100_000
_PERCENTILES = (0.5, 99.5)
_LARGEST_SCALED = 1e18  # its square still fits a float32


def fill_scan(volume: Volume, folder: Path) -> None:
    """Write the entry of a scan into `folder`. It holds the scan's own voxels, to serve every model and spacing."""
    is_float = volume.dtype.kind == "f"
    # Torch has no arithmetic on 64-bit unsigned integers, and networks see float32 in any case.
    dtype = np.dtype(np.float32) if is_float or volume.dtype.itemsize == 8 else volume.dtype.newbyteorder("=")
    geometry = volume.geometry.in_ras_order()
    arrays = [
        create_array(folder / voxels_name(channel), geometry.shape, chunk_shape(volume), dtype)
        for channel in range(volume.channels)
    ]
    samples: list[list[np.ndarray]] = [[] for _ in arrays]
    share, random = min(_SAMPLED_VOXELS / math.prod(geometry.shape), 1), np.random.default_rng(0)
    not_finite = 0
    for channel, box, tile in read_tiles(volume, folder):
        with np.errstate(over="ignore", invalid="ignore"):
            voxels = _in_c_order(tile, dtype)
        if is_float:
            faulty = ~np.isfinite(voxels)
            not_finite += int(faulty.sum())
            voxels[faulty] = -volume.intercept / volume.slope
        if (volume.slope, volume.intercept) != (1, 0):
            _check_scaled(volume, voxels)
        arrays[channel][slices(box)] = voxels
        samples[channel].append(random.choice(voxels.ravel(), math.ceil(share * voxels.size)))
    if not_finite == math.prod(geometry.shape) * volume.channels:
        raise LowmemError(f"Every voxel of {volume.path} is NaN or infinite. Export it again.")
    ranges = [
        np.percentile(np.concatenate(sample).astype(float) * volume.slope + volume.intercept, _PERCENTILES).tolist()
        for sample in samples
    ]
    fields = {"slope": volume.slope, "intercept": volume.intercept, "ranges": ranges, "not_finite": not_finite}
    write_record(folder, volume.path, geometry, **fields)


def _in_c_order(tile: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Copy a tile twice as fast as NumPy would. The strides of a slab are powers of two, which defeat a CPU's cache."""
    order = np.argsort([-abs(stride) for stride in tile.strides])
    rows = tile.transpose(order)
    padded = np.empty([size | 1 for size in rows.shape], dtype)[slices(whole(rows.shape))]
    padded[...] = rows
    return np.ascontiguousarray(padded.transpose(np.argsort(order)))


def _check_scaled(volume: Volume, voxels: np.ndarray) -> None:
    largest = max(-float(voxels.min()), float(voxels.max()), 1) * abs(volume.slope) + abs(volume.intercept)
    if not largest < _LARGEST_SCALED:
        raise LowmemError(
            f"{volume.path} has a slope of {volume.slope:g} and an intercept of {volume.intercept:g}, which give "
            "values too large to compute with. Export it again."
        )
