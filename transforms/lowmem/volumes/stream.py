"""Voxels that follow each other in one file, compressed or not."""

import io
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, cast

import numpy as np
from isal import igzip, isal_zlib

from lowmem.errors import LowmemError

Compression = Literal["raw", "gzip", "zlib"]
# What a damaged file raises while it is decoded.
_DECODING_ERRORS = cast(tuple[type[Exception], ...], (OSError, zlib.error, isal_zlib.error))
_DECODERS: dict[Compression, Callable[[Any], Any]] = {
    "raw": nullcontext,
    "gzip": igzip.open,
    "zlib": lambda file: io.BufferedReader(_Inflater(file)),
}
_BEST_RATIO = 1040  # deflate cannot pack more than 1032 bytes into one
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Stream:
    path: Path
    start: int = 0  # bytes of the file that precede the stream
    compression: Compression = "raw"
    skip: int = 0  # bytes of the decoded stream that precede the voxels

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def is_compressed(self) -> bool:
        return self.compression != "raw"

    def check_holds(self, nbytes: int) -> None:
        size = self.path.stat().st_size
        most = (size - self.start) * (_BEST_RATIO if self.is_compressed else 1) - self.skip
        if min(self.start, self.skip) < 0 or most < nbytes:
            raise self._damaged(
                f"it is truncated: its {size:,} bytes cannot hold the {nbytes:,} that the header states"
            )

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        plane = np.empty(values, dtype)
        with self.opened() as stream:
            for left in range(self.skip, 0, -_BLOCK_BYTES):
                stream.read(min(left, _BLOCK_BYTES))
            for _ in range(count):
                if stream.readinto(plane.view(np.uint8).data) != plane.nbytes:
                    raise EOFError
                yield plane
            # A checksum is only compared when the reader passes the end of the compressed data.
            while self.is_compressed and stream.read(_BLOCK_BYTES):
                pass

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """The decoded stream, from its start."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                with _DECODERS[self.compression](file) as decoded:
                    yield decoded
        except EOFError as error:
            raise self._damaged("it is truncated") from error
        except _DECODING_ERRORS as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, reason: str) -> LowmemError:
        return LowmemError(f"{self.path} is damaged ({reason}). Copy or export it again.")


class _Inflater(io.RawIOBase):
    """A zlib stream as a file, which the standard library has for gzip only."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decoder = zlib.decompressobj(zlib.MAX_WBITS | 32)  # some writers use gzip's wrapper

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decoder.eof:
            packed = self._decoder.unconsumed_tail or self._file.read(2**16)
            if unpacked := self._decoder.decompress(packed, len(buffer)):
                buffer[: len(unpacked)] = unpacked
                return len(unpacked)
            if not packed and not self._decoder.eof:
                raise EOFError
        return 0


def data_file(header: Path, name: str, detached_suffix: str) -> Path:
    """The file that a header names for its voxels."""
    if header.suffix.lower() != detached_suffix:  # lest an upload should name any file of the server's
        raise LowmemError(f"{header} keeps its voxels in another file, which only a {detached_suffix} file may do.")
    if name.split()[:1] == ["LIST"] or ("%" in name and len(name.split()) > 3):
        raise LowmemError(f"{header} keeps its voxels in several files. Save it from Slicer as one .nrrd file.")
    path = header.parent / name
    if not path.is_file():
        raise LowmemError(f"{header} keeps its voxels in {path}, which is missing. Copy both files together.")
    return path
