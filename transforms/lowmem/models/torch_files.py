"""Load a file that `torch.save` wrote, without running any code that it names."""

import math
import re
import threading
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

_PLAIN_TYPE = re.compile(r"[<>|=]?([biuf][1248]|U\d{1,6})")
_allowing = threading.Lock()  # Torch keeps one list of allowed names for all threads.


class _Dtype:
    """This stands in for NumPy's dtype, whose own pickled state can make it take bytes for pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.str = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.str = state[1] + self.str  # the order of the bytes


def _values(dtype: _Dtype, data: bytes) -> np.ndarray:
    if not _PLAIN_TYPE.fullmatch(dtype.str):
        raise ValueError(f"NumPy's type {dtype.str!r} is neither a number nor a text")
    return np.frombuffer(data, dtype.str)


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return _values(dtype, data).item()


class _Array(list[Any]):
    """A NumPy array is read as nested lists."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        if math.prod(shape):  # An empty array could have any number of empty rows.
            self.extend(_values(dtype, data).reshape(shape or 1, order="F" if is_fortran else "C").tolist())


def _new_array(*_: object) -> _Array:
    return _Array()


# Other programs keep their training's log beside the weights. NumPy 2 has renamed `core`.
_NUMPY: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    (lambda: b"", "builtins.bytes"),  # This is how the values of an empty array are pickled.
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_new_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
]


def load_file(file: BinaryIO, mapped: bool) -> Any:
    """Return the content, with NumPy's values as Python's own.

    With `mapped`, a tensor is read only when its values are used, and must be copied if it is to outlast the file.
    """
    mapped = mapped and _can_be_mapped(file)
    file.seek(0)
    with _allowing, torch.serialization.safe_globals(_NUMPY):
        return torch.load(Path(file.name) if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)


def _can_be_mapped(file: BinaryIO) -> bool:
    """Return False for torch's old format, and for a file that was zipped anew. Torch would misread the latter."""
    if file.read(2) != b"PK":
        return False
    with zipfile.ZipFile(file) as zipped:
        return all(member.compress_type == zipfile.ZIP_STORED for member in zipped.infolist())
