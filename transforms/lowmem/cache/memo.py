"""Keep arrays that were computed from a cache entry in its folder. Losing one costs only time."""

import io
import itertools
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import blosc2
import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import DTypeLike

from lowmem.cache.entry import Entry
from lowmem.cache.keys import digest
from lowmem.utils.disk import require_disk
from lowmem.volumes.geometry import Box, Size, intersection, slices_within


class Memo:
    """This store holds the arrays of one `topic`, by key. Saving one deletes those of any other `version`."""

    def __init__(self, entry: Entry, topic: str, version: str = "") -> None:
        self._prefix = f"memo-{digest(topic)[:16]}-"
        self._folder = entry.folder / f"{self._prefix}{digest(version)[:16]}"

    def load(self, key: str) -> np.ndarray | None:
        """Return the array, or None if it is missing, half written or damaged, which a checksum shows."""
        try:
            return np.load(io.BytesIO(self._unpacked((self._folder / digest(key)).read_bytes())))
        except Exception:  # the file, the codec and NumPy each have errors of their own
            return None

    def save(self, key: str, array: np.ndarray) -> None:
        np.save(buffer := io.BytesIO(), array)
        packed = self._packed(buffer.getbuffer(), array.itemsize)
        with suppress(OSError):  # a full disk, or a cache that was cleared meanwhile
            if not self._folder.is_dir():
                for other in self._folder.parent.glob(f"{self._prefix}*"):
                    shutil.rmtree(other, ignore_errors=True)
                self._folder.mkdir(exist_ok=True)
            require_disk(self._folder, len(packed), "keeping a result")
            (self._folder / digest(key)).write_bytes(packed)

    def load_or_compute(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the saved array, or else compute it and save it."""
        if (array := self.load(key)) is None:
            self.save(key, array := compute())
        return array

    def trim(self, most_bytes: int) -> None:
        """Delete the oldest arrays, until the others take at most `most_bytes`."""
        with suppress(OSError):  # Another process may be doing the same.
            files = [(file.stat(), file) for file in self._folder.iterdir()]
            for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
                if (most_bytes := most_bytes - status.st_size) < 0:
                    file.unlink()

    def _packed(self, content: memoryview, itemsize: int) -> bytes:
        return igzip.compress(content, compresslevel=1)

    def _unpacked(self, packed: bytes) -> bytes:
        return igzip.decompress(packed)


class TileMemo(Memo):
    """This store holds volumes in tiles. Those are read again and again, and LZ4 is nine times as fast as gzip."""

    def read(
        self, key: str, box: Box, shape: Size, tile: Size, compute: Callable[[Box], np.ndarray], dtype: DTypeLike
    ) -> np.ndarray:
        """Return `box` of a volume of `shape` that is computed and saved one `tile` at a time, as it is asked for."""
        voxels = np.empty([len(span) for span in box], dtype)
        along = (
            [range(at, min(at + side, size)) for at in range(span.start // side * side, span.stop, side)]
            for span, side, size in zip(box, tile, shape, strict=True)
        )
        for part in itertools.product(*along):
            shared, values = intersection(box, part), self.load_or_compute(f"{key} {part}", partial(compute, part))
            voxels[slices_within(shared, box)] = values[slices_within(shared, part)]
        return voxels

    def _packed(self, content: memoryview, itemsize: int) -> bytes:
        packed = blosc2.compress2(content, typesize=itemsize, codec=blosc2.Codec.LZ4, clevel=5, nthreads=1)
        return _checksum(packed) + packed

    def _unpacked(self, packed: bytes) -> bytes:
        if packed[:4] != _checksum(content := packed[4:]):
            raise ValueError("its checksum does not match")
        return blosc2.decompress2(content, nthreads=1)


def _checksum(content: bytes) -> bytes:
    return isal_zlib.crc32(content).to_bytes(4, "little")
