"""NRRD headers: parsed by pynrrd, written as Slicer writes them."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import nrrd
import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.limits import LONGEST_HEADER
from lowmem.volumes.stream import Stream, data_file
from lowmem.volumes.volume import Part, Volume, no_orientation_note, shape_and_channels

_SIGNS_TO_RAS = {
    "right-anterior-superior": (1, 1, 1),
    "ras": (1, 1, 1),
    "left-anterior-superior": (-1, 1, 1),
    "las": (-1, 1, 1),
    "left-posterior-superior": (-1, -1, 1),
    "lps": (-1, -1, 1),
}
# Every spelling that the format allows, by NumPy type.
_TYPE_NAMES = {
    "i1": ("int8", "int8_t", "signed char"),
    "u1": ("uint8", "uint8_t", "uchar", "unsigned char"),
    "i2": ("int16", "int16_t", "short", "short int", "signed short", "signed short int"),
    "u2": ("uint16", "uint16_t", "ushort", "unsigned short", "unsigned short int"),
    "i4": ("int32", "int32_t", "int", "signed int"),
    "u4": ("uint32", "uint32_t", "uint", "unsigned int"),
    "i8": ("int64", "int64_t", "longlong", "long long", "long long int", "signed long long", "signed long long int"),
    "u8": ("uint64", "uint64_t", "ulonglong", "unsigned long long", "unsigned long long int"),
    "f4": ("float",),
    "f8": ("double",),
}
_TYPES = {name: code for code, names in _TYPE_NAMES.items() for name in names}
_PLACE_FIELDS = ("data file", "line skip", "byte skip")
_HEADER_ERRORS = (nrrd.NRRDError, KeyError, ValueError, IndexError, OverflowError, StopIteration, OSError)
_ADVICE = "Save it from Slicer as one .nrrd or .nii.gz file."


def read_header(path: Path) -> Volume:
    try:
        with path.open("rb") as file, np.errstate(all="ignore"):
            header = nrrd.read_header(_lines(file))
            header_end = file.tell()
        _refuse_unsupported(path, header)
        sizes, is_first = [int(size) for size in header["sizes"]], _has_channels_first(header)
        shape, channels = shape_and_channels(path, sizes[is_first:] + sizes[:is_first])
        dtype = np.dtype((">" if header.get("endian") == "big" else "<") + _TYPES[header["type"]])
        with np.errstate(all="ignore"):
            voxel_to_world, notes = _voxel_to_world(path, header, is_first)
        return Volume(
            path,
            Geometry(shape, voxel_to_world),
            dtype,
            _stream(path, header, header_end, math.prod(sizes) * dtype.itemsize),
            channels,
            interleaved=is_first and sizes[0] > 1,
            segment_names=_segment_names(header),
            notes=notes,
        )
    except _HEADER_ERRORS as error:
        raise LowmemError(f"{path} is not a readable NRRD file ({error!r}). {_ADVICE}") from error


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """pynrrd drops what is not ASCII, which would change names. They are escaped here, and `_text` restores them."""
    while line := file.readline(LONGEST_HEADER):
        if file.tell() >= LONGEST_HEADER:
            raise ValueError("its header has no end")
        yield line.rstrip(b"\r\n").decode(errors="replace").encode("unicode_escape")


def _text(value: str) -> str:
    return value.encode().decode("unicode_escape")


def _refuse_unsupported(path: Path, header: Mapping[str, Any]) -> None:
    if header["encoding"] not in ("raw", "gzip", "gz"):
        raise LowmemError(f"{path} has the encoding {header['encoding']!r}; raw and gzip can be read. {_ADVICE}")
    if "space directions" not in header and "spacings" not in header:
        raise LowmemError(f"{path} does not state its spacing and orientation ('space directions'). {_ADVICE}")
    if header.get("space", "lps").lower() not in _SIGNS_TO_RAS:
        raise LowmemError(f"{path} does not state an anatomical orientation ('space'). {_ADVICE}")
    # Slicer takes every unit for mm, so no mask could be both of the right size and where Slicer shows the scan.
    units = [*header.get("space units", [])[:3], *header.get("units", [])[:3]]
    if any(unit not in ("", "mm") for unit in units):
        raise LowmemError(f"{path} has the units {units}; only mm can be read. State its spacing in mm.")
    if len(header["sizes"]) != header["dimension"]:
        raise ValueError("its sizes do not match its dimension")


def _steps(header: Mapping[str, Any]) -> np.ndarray:
    """A row for each axis of the file. That of an axis with no direction in space is NaN."""
    if "space directions" in header:
        return np.array(header["space directions"], dtype=float)
    spacings = np.array(header["spacings"], dtype=float)
    return np.eye(len(spacings))[np.maximum(np.cumsum(~np.isnan(spacings)) - 1, 0)] * spacings[:, None]


def _has_channels_first(header: Mapping[str, Any]) -> bool:
    return bool(np.isnan(_steps(header)[0]).all())


def _voxel_to_world(path: Path, header: Mapping[str, Any], first_axis: int) -> tuple[np.ndarray, tuple[str, ...]]:
    matrix = np.eye(4)
    matrix[:3, :3] = _steps(header)[first_axis : first_axis + 3, :3].T.reshape(3, 3)
    matrix[:3, 3] = np.reshape(header.get("space origin", np.zeros(3))[:3], 3)
    notes = () if "space" in header else (no_orientation_note(path),)
    return np.diag([*_SIGNS_TO_RAS[header.get("space", "lps").lower()], 1]) @ matrix, notes


def _stream(path: Path, header: Mapping[str, Any], header_end: int, nbytes: int) -> Stream:
    name, lines, skip = (header.get(key, header.get(key.replace(" ", ""))) for key in _PLACE_FIELDS)
    data, start = (data_file(path, _text(name), ".nhdr"), 0) if name else (path, header_end)
    with data.open("rb") as file:
        file.seek(start)
        for _ in range(lines or 0):
            if not file.readline(LONGEST_HEADER).endswith(b"\n") or file.tell() - start > LONGEST_HEADER:
                raise ValueError("its line skip has no end")
        start = file.tell()
    if header["encoding"] != "raw":
        return Stream(data, start, "gzip", skip or 0)
    return Stream(data, max(data.stat().st_size - nbytes, start)) if skip == -1 else Stream(data, start, skip=skip or 0)


def _segment_names(header: Mapping[str, Any]) -> dict[Part, str]:
    """The names in a segmentation that Slicer saved as .seg.nrrd. Before 4.11, each segment had a layer to itself."""
    names: dict[Part, str] = {}
    for key, name in header.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            value = header.get(f"Segment{match[1]}_LabelValue")
            layer = header.get(f"Segment{match[1]}_Layer", 0 if value else match[1])
            part = (int(layer), int(value or 1))
            if part in names:
                raise ValueError(f"the segments {names[part]} and {_text(name)} have the same layer and value")
            names[part] = _text(name)
    return names


def encode_header(geometry: Geometry, dtype: np.dtype) -> bytes:
    """Every byte of a NRRD file that precedes its gzipped voxels."""
    to_lps = (LPS_TO_RAS @ geometry.voxel_to_world)[:3] + 0.0  # adding zero clears negative zeros
    *directions, origin = ("(" + ",".join(repr(float(mm)) for mm in column) + ")" for column in to_lps.T)
    lines = [
        "NRRD0004",
        f"type: {_TYPE_NAMES[dtype.str[1:]][0]}",
        "dimension: 3",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, geometry.shape))}",
        f"space directions: {' '.join(directions)}",
        "kinds: domain domain domain",
        "endian: little",
        "encoding: gzip",
        f"space origin: {origin}",
    ]
    return ("\n".join(lines) + "\n\n").encode()
