"""One cached volume: a folder with its voxels in RAS order and what is known of them."""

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

from lowmem.cache.checksums import checksum, read_with_checksum, write_with_checksum
from lowmem.cache.keys import KEY_LENGTH, digest, file_signature
from lowmem.errors import DiskError, LowmemError
from lowmem.volumes.geometry import Box, Geometry, slices
from lowmem.volumes.labels import Census

RECORD = "entry.json"
POINTS = "points.npz"
_DAMAGE = (RuntimeError, OSError, ValueError, zipfile.BadZipFile)

T = TypeVar("T")
Repair = Callable[[Path, str], None]  # takes the file that failed, and the signature that it had


def voxels_name(channel: int = 0) -> str:
    return f"voxels{channel}.b2nd"


def key_of(folder: Path) -> str:
    """Of the file that the entry was made from."""
    return folder.name.partition("-")[2][:KEY_LENGTH]


def disk_bytes(folder: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # another process may be deleting it
        for file in folder.iterdir():
            total += disk_bytes(file) if file.is_dir() else file.stat().st_size
    return total


def blosc2_path(path: Path) -> str:
    """Blosc2 hands the C library a path's UTF-8, which Windows reads in its legacy code page unless told otherwise."""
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
    """Holds no voxels and no open file, so a data set of any size can be a list of these."""

    folder: Path
    source: Path  # the file that was asked for, which messages name
    geometry: Geometry  # in RAS order
    slope: float
    intercept: float
    ranges: list[tuple[float, float]]  # of a scan: for each channel, the 0.5th and 99.5th percentile
    census: Census  # of a label
    notes: tuple[str, ...]  # what the user should know about the file
    repair: Repair | None
    file: Geometry | None = None  # in file order, if the entry was found by its file
    modality: str | None = None  # DICOM's, if the entry was found by its file and that has one

    @classmethod
    def load(
        cls, folder: Path, source: Path | None = None, notes: tuple[str, ...] = (), repair: Repair | None = None
    ) -> "Entry | None":
        """None if it is missing or cut. Checksums are left to the first read, so that this stays cheap."""
        record = read_with_checksum(folder / RECORD)
        try:
            if not record or any((folder / name).stat().st_size != size for name, size in record["sizes"].items()):
                return None
        except OSError:
            return None
        source = source or Path(record["source"])
        if count := record.get("not_finite"):
            notes += (f"{source} has {count:,} NaN or infinite voxels, which are read as 0.",)
        census = Census(
            {int(code): count for code, count in record.get("voxel_counts", {}).items()},
            {int(code): tuple(map(tuple, parts)) for code, parts in record.get("parts", {}).items()},
            record.get("roughness", 0.0),
        )
        geometry = Geometry(tuple(record["shape"]), np.array(record["voxel_to_world"]))
        ranges = [(low, high) for low, high in record.get("ranges", [])]
        slope, intercept = record.get("slope", 1.0), record.get("intercept", 0.0)
        return cls(folder, source, geometry, slope, intercept, ranges, census, notes, repair)

    @property
    def channels(self) -> int:
        return max(len(self.ranges), 1)

    @property
    def voxel_counts(self) -> Mapping[int, int]:
        return self.census.voxel_counts

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        """Stored values, before slope and intercept. Only the 32³ blocks that `box` touches are decoded."""
        return self._use(voxels_name(channel), lambda path: open_array(path)[slices(box)])

    def points(self, code: int) -> np.ndarray:
        """Of a label: an (N, 3) uniform sample of the voxels that hold `code`."""

        def read(path: Path) -> np.ndarray:
            with np.load(path) as archive:
                return archive[str(code)]

        return self._use(POINTS, read)

    def remember(self, question: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, kept on disk as JSON. `question` must name everything else that shapes the answer."""
        path = self.folder / f"answer-{digest(question)}.json"
        if known := read_with_checksum(path):
            return known["answer"]
        answer = compute()
        if self.folder.is_dir():  # unless the cache was cleared meanwhile
            with suppress(OSError):
                write_with_checksum(path, {"question": question, "answer": answer})
        return answer

    def _use(self, name: str, read: Callable[[Path], T]) -> T:
        path, is_repaired = self.folder / name, False
        while True:
            signature = file_signature(path)
            try:
                _verify(path, signature)
                return read(path)
            except _DAMAGE as error:
                if is_repaired or not self.repair:
                    raise LowmemError(
                        f"The cached copy of {self.source} cannot be read, even when made anew ({error}). "
                        f"Check the disk of {self.folder.parent}, or set 'cache_dir'."
                    ) from error
            self.repair(path, signature)
            is_repaired = True


@functools.lru_cache(maxsize=2**16)
def _verify(path: Path, signature: str) -> None:
    """A file is read for this once in a process, and again whenever it has been touched."""
    record = read_with_checksum(path.with_name(RECORD))
    if not record or record["checksums"][path.name] != checksum(path):
        raise ValueError("its checksum does not match")
