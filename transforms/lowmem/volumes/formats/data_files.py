"""Stream the voxels that a header places in one data file or in several, compressed or not, and gzip new ones."""

import bz2
import io
import itertools
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, cast

import numpy as np
from isal import igzip, isal_zlib

from lowmem.errors import LowmemError
from lowmem.volumes.limits import LONGEST_SIDE
from lowmem.volumes.volume import VoxelSource

Encoding = Literal["raw", "deflate", "bzip2", "hex", "text"]
GZIP_MAGIC = b"\x1f\x8b"
# A damaged file raises one of these while it is decoded.
_DECODING_ERRORS = cast(tuple[type[Exception], ...], (OSError, ValueError, zlib.error, isal_zlib.error))
# One byte of a file gives at most this many bytes of voxels. bzip2 has no such limit worth checking.
_BEST_RATIOS = {"raw": 1, "deflate": 1040, "bzip2": 2**26, "hex": 1, "text": 8}
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class DataFile(VoxelSource):
    """A data file holds voxels that follow each other, perhaps after a header."""

    path: Path
    start: int = 0  # bytes of the file that precede the stream
    encoding: Encoding = "raw"  # "deflate" covers both gzip and zlib
    skip: int = 0  # bytes of the decoded stream that precede the voxels
    is_tail: bool = False  # if set, the voxels are instead the end of the decoded stream

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def is_compressed(self) -> bool:
        return self.encoding in ("deflate", "bzip2")

    def check_length(self, nbytes: int) -> None:
        size = self.path.stat().st_size
        most = (size - self.start) * _BEST_RATIOS[self.encoding] - self.skip
        if min(self.start, self.skip) < 0 or most < nbytes:
            reason = f"it is truncated: its {size:,} bytes cannot hold the {nbytes:,} that the header states"
            raise self._damaged(reason)

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        plane, skip = np.empty(values, dtype), self.skip
        if self.is_tail:
            with self.opened(dtype) as stream:
                skip = sum(map(len, iter(lambda: stream.read(_BLOCK_BYTES), b""))) - count * plane.nbytes
        with self.opened(dtype) as stream:
            for left in range(skip, 0, -_BLOCK_BYTES):
                stream.read(min(left, _BLOCK_BYTES))
            for _ in range(count):
                if stream.readinto(plane.view(np.uint8).data) != plane.nbytes:
                    raise EOFError
                yield plane
            # A checksum is only compared when the reader passes the end of the compressed data.
            while self.is_compressed and stream.read(_BLOCK_BYTES):
                pass

    @contextmanager
    def opened(self, dtype: np.dtype | None = None) -> Iterator[Any]:
        """Yield the decoded stream, from its start. Numbers that are written as text come as bytes of `dtype`."""
        decoders: dict[Encoding, Callable[[Any], Any]] = {
            "raw": nullcontext,
            "deflate": lambda file: io.BufferedReader(_BlockReader(_inflate(file))),
            "bzip2": bz2.open,
            "hex": lambda file: io.BufferedReader(_BlockReader(_decode_hex(file))),
            "text": lambda file: io.BufferedReader(_BlockReader(_decode_text(file, np.dtype(dtype)))),
        }
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                with decoders[self.encoding](file) as decoded:
                    yield decoded
        except EOFError as error:
            raise self._damaged("it is truncated") from error
        except _DECODING_ERRORS as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, reason: str) -> LowmemError:
        return LowmemError(f"{self.path} is damaged ({reason}). Copy or export it again.")


@dataclass(frozen=True)
class DataFiles(VoxelSource):
    """These data files each hold an equal number of whole planes."""

    parts: tuple[DataFile, ...]

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(part.path for part in self.parts)

    @property
    def is_compressed(self) -> bool:
        return self.parts[0].is_compressed

    def check_length(self, nbytes: int) -> None:
        for part in self.parts:
            part.check_length(nbytes // len(self.parts))

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        for part in self.parts:
            yield from part.planes(count // len(self.parts), values, dtype)


def concatenate(parts: Sequence[DataFile], planes: int) -> DataFile | DataFiles:
    if planes % len(parts):
        raise ValueError(f"its {len(parts)} data files cannot each hold whole slices of its {planes}")
    return parts[0] if len(parts) == 1 else DataFiles(tuple(parts))


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _inflate(file: IO[bytes]) -> Iterator[bytes]:
    """Yield decompressed blocks. Like ITK, ignore what follows the last gzip member, which Python's gzip refuses."""
    packed, most = file.read(2**12), 2**12  # little at first, for a caller that wants only a header
    while True:
        decoder = isal_zlib.decompressobj(isal_zlib.MAX_WBITS + (16 if packed.startswith(GZIP_MAGIC) else 0))
        while not decoder.eof:
            yield (block := decoder.decompress(packed, most))
            if not (block or packed or decoder.eof):
                raise EOFError
            packed, most = decoder.unconsumed_tail or (b"" if decoder.eof else file.read(2**17)), 2**18
        if not (packed := decoder.unused_data + file.read(2)).startswith(GZIP_MAGIC):
            return


def _decode_hex(file: IO[bytes]) -> Iterator[bytes]:
    odd = b""
    while block := file.read(_BLOCK_BYTES):
        digits = odd + b"".join(block.split())
        even = len(digits) - len(digits) % 2
        yield bytes.fromhex(digits[:even].decode())
        odd = digits[even:]


def _decode_text(file: IO[bytes], dtype: np.dtype) -> Iterator[bytes]:
    unfinished = b""  # the start of a number that goes on in the next block
    for block in itertools.chain(iter(lambda: file.read(2**16), b""), [b" "]):
        *words, unfinished = (unfinished + block.replace(b",", b" ") + b"_").split()
        if len(unfinished := unfinished[:-1]) > 2**10:
            raise ValueError("its voxels are no numbers")
        yield np.array(words, float).astype(dtype).tobytes()


def gzip_writer(file: IO[bytes], compress: bool) -> Any:
    """Return a context with a file that writes to `file`, through fast gzip if `compress` is set."""
    return igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) if compress else nullcontext(file)


def find_data_files(
    header: Path, field: str, listed: Sequence[str], detached_suffix: str, most: int | None = None
) -> list[Path]:
    """Return the files that a header's `field` names: one file, those `listed` after it, or a numbered range."""
    if header.suffix.lower() != detached_suffix:  # or an upload could name any file on the server
        raise LowmemError(f"{header} keeps its voxels in another file, which only a {detached_suffix} file may do.")
    names, words = [field], field.split()
    if words[:1] == ["LIST"]:
        names = list(listed)
    elif pattern := re.fullmatch(r"([^%]*%\d?\d?[di][^%]*?)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(\s+\d)?", field):
        first, last, step = map(int, pattern.groups()[1:4])
        numbers = range(first, last + (1 if step > 0 else -1), step)
        names = [pattern[1] % number for number in numbers[: LONGEST_SIDE + 1]]
    if not 0 < len(names) <= LONGEST_SIDE:
        raise ValueError(f"it names no data files, or over {LONGEST_SIDE:,}")
    paths = [header.parent / name for name in names[:most]]
    if detached_suffix == ".mhd":  # its data file may have been compressed since it was written
        paths = [packed if not path.exists() and (packed := Path(f"{path}.gz")).is_file() else path for path in paths]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise LowmemError(f"{header} keeps its voxels in {missing}, which is missing. Copy those files together.")
    return paths
