"""NRRD headers: parsed by pynrrd, written as Slicer writes them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume, spatial_shape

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
_ADVICE = "Save it from Slicer as one .nrrd or .nii.gz file."


def read_header(path: Path) -> Volume:
    try:
        with path.open("rb") as file:
            # pynrrd drops what is not ASCII, which would change segment names: escape it on the way in.
            lines = (line.decode(errors="replace").encode("unicode_escape")[:-2] for line in file)
            header = nrrd.read_header(line.removesuffix(b"\\r") for line in lines)
            stream_start = file.tell()
        _refuse_unsupported(path, header)
        shape = spatial_shape(path, header["sizes"])
        byte_order = ">" if header.get("endian") == "big" else "<"
        return Volume(
            path,
            Geometry(shape, _voxel_to_world(header)),
            np.dtype(byte_order + _TYPES[header["type"]]),
            stream_start,
            gzipped=header["encoding"] != "raw",
            segment_names=_segment_names(header),
        )
    except (nrrd.NRRDError, KeyError, ValueError, IndexError, StopIteration, OSError) as error:
        raise LowmemError(f"{path} is not a readable NRRD file ({error!r}). {_ADVICE}") from error


def _refuse_unsupported(path: Path, header: Mapping[str, Any]) -> None:
    if header["encoding"] not in ("raw", "gzip", "gz"):
        raise LowmemError(f"{path} has the encoding {header['encoding']!r}; raw and gzip can be read. {_ADVICE}")
    for name in ("data file", "datafile", "line skip", "lineskip", "byte skip", "byteskip"):
        if header.get(name):
            raise LowmemError(f"{path} uses the NRRD field {name!r}, which cannot be read. {_ADVICE}")
    if str(header.get("space")).lower() not in _SIGNS_TO_RAS or "space directions" not in header:
        raise LowmemError(f"{path} does not state its anatomical orientation ('space'). {_ADVICE}")
    if any(unit not in ("", "mm") for unit in header.get("space units", [])):
        raise LowmemError(f"{path} has the units {header['space units']}; only mm can be read. {_ADVICE}")


def _voxel_to_world(header: Mapping[str, Any]) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = np.array(header["space directions"][:3], dtype=float).T
    matrix[:3, 3] = header.get("space origin", 0.0)
    return np.diag([*_SIGNS_TO_RAS[header["space"].lower()], 1]) @ matrix


def _segment_names(header: Mapping[str, Any]) -> dict[int, str]:
    """The names in a segmentation that Slicer saved as .seg.nrrd."""
    segments = [match[1] for key in header if (match := re.fullmatch(r"(Segment\d+)_LabelValue", key))]
    return {
        int(header[f"{segment}_LabelValue"]): header[f"{segment}_Name"].encode().decode("unicode_escape")
        for segment in segments
    }


def encode_header(geometry: Geometry, dtype: np.dtype) -> bytes:
    """Every byte of a NRRD file that precedes its gzipped voxels."""
    to_lps = np.diag([-1, -1, 1]) @ geometry.voxel_to_world[:3] + 0.0  # adding zero clears negative zeros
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
