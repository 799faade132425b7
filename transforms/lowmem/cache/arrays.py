"""Write the files of a cache entry, a slab at a time."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import blosc2
import numpy as np

from lowmem.cache.crc import file_crc, write_checked_json
from lowmem.cache.entry import RECORD_FILE, blosc2_path, open_array
from lowmem.utils.disk import DISK_ADVICE, require_disk
from lowmem.utils.prefetch import read_ahead
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, Geometry, Size, slices, spans, tiles, with_span
from lowmem.volumes.limits import slices_at_once
from lowmem.volumes.volume import Volume

BLOCK = 32  # voxels along each axis of a Blosc2 block, which is the unit of reading
CHUNK = 128  # voxels along each in-plane axis of a Blosc2 chunk, which is the unit of writing


def caching_peak_bytes(geometry: Geometry) -> int:
    """Return an upper bound on the memory that caching a file takes, which is three slabs of 8-byte voxels."""
    return 3 * 8 * min(slices_at_once(geometry.shape, BLOCK), geometry.shape[2]) * geometry.shape[0] * geometry.shape[1]


def _slab_thickness(volume: Volume) -> int:
    return max(slices_at_once(volume.geometry.shape, BLOCK) // (volume.channels if volume.interleaved else 1), 1)


def chunk_shape(volume: Volume) -> Size:
    return tuple(_slab_thickness(volume) if axis == volume.geometry.slab_axis else CHUNK for axis in range(3))


def create_array(path: Path, shape: Size, chunks: Size, dtype: np.dtype) -> Any:
    chunks = tuple(map(min, chunks, shape))
    return blosc2.zeros(
        shape,
        dtype,
        urlpath=blosc2_path(path),
        chunks=chunks,
        blocks=tuple(min(BLOCK, size) for size in chunks),
        # Zstd would be a quarter smaller, but takes over twice as long to decode.
        cparams=blosc2.CParams(codec=blosc2.Codec.LZ4, clevel=5, nthreads=1),
    )


def read_tiles(volume: Volume, folder: Path) -> Iterator[tuple[int, Box, np.ndarray]]:
    """Yield the channel, RAS box and (R, A, S) voxels of each whole chunk, so that no chunk is compressed twice."""
    geometry = volume.geometry
    layers = spans(geometry.shape[2], _slab_thickness(volume))[:: -1 if geometry.slabs_descend else 1]
    with closing(read_ahead(volume.read_slabs([len(layer) for layer in layers]))) as slabs:
        for channel, number, slab in with_progress(slabs, len(layers) * volume.channels, f"Caching {volume.path.name}"):
            require_disk(folder.parent, slab.nbytes // 4, f"caching {volume.path.name}", DISK_ADVICE)
            in_ras = geometry.file_to_ras(slab)
            for tile in tiles(in_ras.shape, chunk_shape(volume)):
                yield channel, with_span(tile, geometry.slab_axis, layers[number]), in_ras[slices(tile)]


def write_record(folder: Path, source: Path, ras_geometry: Geometry, **fields: Any) -> None:
    """Write the entry's description. Call this last, since it holds the size and the CRC of every other file."""
    files = sorted(folder.iterdir())
    for array in folder.glob("*.b2nd"):
        open_array(array)[-1, -1, -1]  # Blosc2 does not report every write that fails
    record = {
        "source": str(source.resolve()),
        "shape": ras_geometry.shape,
        "voxel_to_world": ras_geometry.voxel_to_world.tolist(),
        "sizes": {file.name: file.stat().st_size for file in files},
        "checksums": {file.name: file_crc(file) for file in files},
    }
    write_checked_json(folder / RECORD_FILE, record | fields)
