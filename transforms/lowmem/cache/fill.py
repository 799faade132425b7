"""Turn a file into the folder of a cache entry, in one pass and one slab of memory."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import blosc2
import numpy as np

from lowmem.atomic import write_json
from lowmem.cache.entry import POINTS, RECORD, VOXELS
from lowmem.cache.foreground import ForegroundIndex
from lowmem.errors import LowmemError
from lowmem.progress import with_progress
from lowmem.volumes.geometry import Box, Geometry, slices, spans, tiles
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)

BLOCK = 32  # voxels along each axis of the unit that is decoded
CHUNK = 128  # voxels along each in-plane axis of the unit that is written
LARGEST_LABEL_VALUE = 2**16 - 1


def fill_bytes(geometry: Geometry) -> int:
    """An upper bound on the memory of caching a file: two slabs of 8-byte voxels."""
    return 2 * 8 * min(BLOCK, geometry.shape[2]) * geometry.shape[0] * geometry.shape[1]


def fill_scan(volume: Volume, folder: Path) -> None:
    """Store the scan's own voxels, so that one entry serves every model and spacing."""
    is_float = volume.dtype.kind == "f"
    # Torch has no arithmetic on 64-bit unsigned integers, and networks see float32 in any case.
    dtype = np.dtype(np.float32) if is_float or volume.dtype.itemsize == 8 else volume.dtype.newbyteorder("=")
    array = _create_array(volume, folder, dtype)
    not_finite = 0
    for box, tile in _read_tiles(volume):
        voxels = np.array(tile, dtype, order="C")
        if is_float:
            faulty = ~np.isfinite(voxels)
            not_finite += int(faulty.sum())
            voxels[faulty] = 0
        array[slices(box)] = voxels
    if not_finite:
        logger.warning("%s has %d NaN or infinite voxels, which are read as 0.", volume.path, not_finite)
    _write_record(volume, folder, volume.slope, volume.intercept, {})


def fill_label(volume: Volume, folder: Path) -> None:
    """Store the file's own values, so that the entry outlives a change of the model's labels."""
    array = _create_array(volume, folder, np.dtype(np.uint16))
    index = ForegroundIndex()
    for box, tile in _read_tiles(volume):
        if tile.any() or volume.intercept:
            values = _label_values(volume, tile)
            index.add(box, values)
            array[slices(box)] = values
    points: dict[str, Any] = {str(value): sample for value, sample in index.points.items()}
    np.savez(folder / POINTS, **points)
    _write_record(volume, folder, 1.0, 0.0, index.counts)


def _label_values(volume: Volume, tile: np.ndarray) -> np.ndarray:
    if tile.dtype == np.uint8 and (volume.slope, volume.intercept) == (1, 0):
        return np.array(tile, np.uint16, order="C")
    exact = tile.astype(np.float64) * volume.slope + volume.intercept
    whole = np.rint(exact)
    # Writers that scale on saving leave values such as 0.9882.
    usable = (np.abs(exact - whole) < 0.1) & (whole >= 0) & (whole <= LARGEST_LABEL_VALUE)
    if not usable.all():
        raise LowmemError(
            f"{volume.path} holds the value {exact[~usable][0]:g}. "
            f"A label must hold whole numbers from 0 to {LARGEST_LABEL_VALUE}."
        )
    return np.array(whole, np.uint16, order="C")


def _chunk_shape(volume: Volume) -> list[int]:
    return [BLOCK if axis == volume.geometry.slab_axis else CHUNK for axis in range(3)]


def _create_array(volume: Volume, folder: Path, dtype: np.dtype) -> Any:
    shape = volume.geometry.in_ras_order().shape
    return blosc2.zeros(
        shape,
        dtype,
        urlpath=str(folder / VOXELS),
        chunks=np.minimum(_chunk_shape(volume), shape).tolist(),
        blocks=np.minimum(BLOCK, shape).tolist(),
        # Zstd would be a quarter smaller, but takes over twice as long to decode.
        cparams=blosc2.CParams(codec=blosc2.Codec.LZ4, clevel=5, nthreads=1),
    )


def _read_tiles(volume: Volume) -> Iterator[tuple[Box, np.ndarray]]:
    """The file as RAS views that each fill one chunk, so that no chunk is compressed twice."""
    geometry = volume.geometry
    layers = spans(geometry.shape[2], BLOCK)[:: -1 if geometry.slabs_descend else 1]
    slabs = with_progress(volume.read_slabs(map(len, layers)), len(layers), f"Caching {volume.path.name}")
    for layer, slab in zip(layers, slabs, strict=True):
        in_ras = geometry.file_to_ras(slab)
        for tile in tiles(in_ras.shape, _chunk_shape(volume)):
            box = tuple(layer if axis == geometry.slab_axis else span for axis, span in enumerate(tile))
            yield box, in_ras[slices(tile)]


def _write_record(volume: Volume, folder: Path, slope: float, intercept: float, counts: dict[int, int]) -> None:
    geometry = volume.geometry.in_ras_order()
    record = {
        "source": str(volume.path.resolve()),
        "shape": geometry.shape,
        "voxel_to_world": geometry.voxel_to_world.tolist(),
        "slope": slope,
        "intercept": intercept,
        "voxel_counts": counts,
        "stored_bytes": (folder / VOXELS).stat().st_size,
    }
    write_json(folder / RECORD, record)
