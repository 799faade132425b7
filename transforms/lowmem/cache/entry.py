"""Read a cache entry, which is a folder with the voxels of one volume in RAS order and a record that describes them."""

import functools
import locale
import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import blosc2
import numpy as np

from lowmem.cache.crc import file_crc, read_checked_json, write_checked_json
from lowmem.cache.keys import KEY_LENGTH, digest, file_signature
from lowmem.errors import DiskError, LowmemError
from lowmem.volumes.geometry import Box, Geometry, slices
from lowmem.volumes.labels import LabelCounts

RECORD_FILE = "entry.json"
POINTS_FILE = "points.npz"
_READ_ERRORS = (RuntimeError, OSError, ValueError, zipfile.BadZipFile)

T = TypeVar("T")
Repair = Callable[[Path, str], None]  # takes the file that failed, and the signature that it had


def voxels_name(channel: int = 0) -> str:
    return f"voxels{channel}.b2nd"


def key_of(folder: Path) -> str:
    """Return the content key of the file that the entry in `folder` was made from."""
    return folder.name.partition("-")[2][:KEY_LENGTH]


def disk_bytes(folder: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # another process may be deleting it
        for file in folder.iterdir():
            total += disk_bytes(file) if file.is_dir() else file.stat().st_size
    return total


def blosc2_path(path: Path) -> str:
    """Return `path` as text for Blosc2, whose C library gets it as UTF-8. Windows is told to read it as such."""
    text = str(path)
    if text.isascii():
        return text
    try:
        if sys.platform == "win32" and not locale.setlocale(locale.LC_CTYPE).lower().endswith(("utf8", "utf-8")):
            locale.setlocale(locale.LC_CTYPE, ".UTF8")
        if text.encode() == os.fsencode(text):
            return text
    except (locale.Error, UnicodeError):  # Windows before 10 (1803), or a name that is not UTF-8
        pass
    raise DiskError(f"The cache cannot be kept in {path.parent.parent}. Set 'cache_dir' to a path that is all ASCII.")


def open_array(path: Path) -> Any:
    # A handle has one decoding context, so threads cannot share it; opening one is cheap.
    return blosc2.open(blosc2_path(path), mode="r", dparams=blosc2.DParams(nthreads=1))


@dataclass(frozen=True)
class Entry:
    """An entry is one cached scan or label. It holds no voxels and no open file, so thousands fit in memory."""

    folder: Path
    source: Path  # the file that was asked for, which messages name
    geometry: Geometry  # in RAS order
    slope: float
    intercept: float
    ranges: list[tuple[float, float]]  # the 0.5th and 99.5th percentile of each channel of a scan
    label_counts: LabelCounts  # empty for a scan
    notes: tuple[str, ...]  # what the user should know about the file
    repair: Repair | None
    file: Geometry | None = None  # the grid in file order, if the entry was looked up by its file
    modality: str | None = None  # as DICOM states it, if the entry was looked up by its file

    @classmethod
    def load(
        cls, folder: Path, source: Path | None = None, notes: tuple[str, ...] = (), repair: Repair | None = None
    ) -> "Entry | None":
        """Return the entry, or None if a file is missing or truncated. CRCs wait for the first read, to save time."""
        record = read_checked_json(folder / RECORD_FILE)
        try:
            if not record or any((folder / name).stat().st_size != size for name, size in record["sizes"].items()):
                return None
        except OSError:
            return None
        source = source or Path(record["source"])
        if count := record.get("not_finite"):
            notes += (f"{source} has {count:,} NaN or infinite voxels, which are read as 0.",)
        label_counts = LabelCounts(
            {int(code): count for code, count in record.get("voxel_counts", {}).items()},
            {int(code): tuple(map(tuple, keys)) for code, keys in record.get("parts", {}).items()},
            record.get("roughness", 0.0),
        )
        geometry = Geometry(tuple(record["shape"]), np.array(record["voxel_to_world"]))
        ranges = [(low, high) for low, high in record.get("ranges", [])]
        slope, intercept = record.get("slope", 1.0), record.get("intercept", 0.0)
        return cls(folder, source, geometry, slope, intercept, ranges, label_counts, notes, repair)

    @property
    def channels(self) -> int:
        return max(len(self.ranges), 1)

    @property
    def voxel_counts(self) -> Mapping[int, int]:
        return self.label_counts.voxel_counts

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        """Return the (R, A, S) stored values in `box`, before slope and intercept. Only its blocks are decoded."""
        return self._read_or_repair(voxels_name(channel), lambda path: open_array(path)[slices(box)])

    def points(self, code: int) -> np.ndarray:
        """Return the (N, 3) RAS indices of a uniform sample of the voxels of a label that hold `code`."""

        def read(path: Path) -> np.ndarray:
            with np.load(path) as archive:
                return archive[str(code)]

        return self._read_or_repair(POINTS_FILE, read)

    def load_or_compute(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, and keep it on disk as JSON. `key` must name all that it depends on but the voxels."""
        path = self.folder / f"answer-{digest(key)}.json"
        if stored := read_checked_json(path):
            return stored["answer"]
        result = compute()
        if self.folder.is_dir():  # unless the cache was cleared meanwhile
            with suppress(OSError):
                write_checked_json(path, {"question": key, "answer": result})
        return result

    def _read_or_repair(self, name: str, read: Callable[[Path], T]) -> T:
        path, is_repaired = self.folder / name, False
        while True:
            signature = file_signature(path)
            try:
                _verify(path, signature)
                return read(path)
            except _READ_ERRORS as error:
                if is_repaired or not self.repair:
                    raise LowmemError(
                        f"The cached copy of {self.source} cannot be read, even when made anew ({error}). "
                        f"Check the disk of {self.folder.parent}, or set 'cache_dir'."
                    ) from error
            self.repair(path, signature)
            is_repaired = True


@functools.lru_cache(maxsize=2**16)
def _verify(path: Path, signature: str) -> None:
    """Check a file's CRC. That happens once in a process, and again whenever the file's `signature` changes."""
    record = read_checked_json(path.with_name(RECORD_FILE))
    if not record or record["checksums"][path.name] != file_crc(path):
        raise ValueError("its checksum does not match")
