"""MetaImage headers: .mha, and .mhd with its data file. SimpleITK cannot stream the compressed ones."""

import math
from pathlib import Path

import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.limits import LONGEST_HEADER
from lowmem.volumes.stream import Stream, data_file
from lowmem.volumes.volume import Volume, no_orientation_note, shape_and_channels

_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
_LAST_FIELD = "ElementDataFile"


class _Fields(dict[str, str]):
    def first(self, *names: str, default: str = "") -> str:
        """The format has several names for most fields."""
        return next((self[name] for name in names if name in self), default)

    def is_set(self, *names: str, default: str = "false") -> bool:
        return self.first(*names, default=default).lower().startswith(("t", "1"))

    def numbers(self, *names: str) -> np.ndarray:
        return np.array([float(word) for word in self.first(*names).split()])


def read_header(path: Path) -> Volume:
    try:
        fields, end = _parse(path)
        if not fields.is_set("BinaryData", default="true"):
            raise ValueError("its voxels are text")
        sizes, together = [int(word) for word in fields["DimSize"].split()], fields.get("ElementNumberOfChannels", "1")
        if len(sizes) != int(fields["NDims"]):
            raise ValueError("DimSize does not match NDims")
        shape, channels = shape_and_channels(path, [*sizes, int(together)] if len(sizes) > 2 else sizes)
        byte_order = ">" if fields.is_set("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
        dtype = np.dtype(byte_order + _TYPES[fields["ElementType"].removesuffix("_ARRAY")])
        with np.errstate(all="ignore"):
            geometry, notes = _geometry(path, fields, shape, len(sizes))
        stream = _stream(path, fields, end, math.prod(shape) * channels * dtype.itemsize)
        return Volume(path, geometry, dtype, stream, channels, interleaved=int(together) > 1, notes=notes)
    except (KeyError, ValueError, OSError) as error:
        raise LowmemError(
            f"{path} is not a readable MetaImage file ({error!r}). Save it from Slicer as a .nrrd or .nii.gz file."
        ) from error


def _parse(path: Path) -> tuple[_Fields, int]:
    """The fields, and where the header ends."""
    fields = _Fields()
    with path.open("rb") as file:
        while _LAST_FIELD not in fields:
            line = file.readline(LONGEST_HEADER)
            if not line or file.tell() >= LONGEST_HEADER:
                raise ValueError(f"it has no {_LAST_FIELD}")
            name, _, value = line.decode("utf-8-sig", errors="surrogateescape").partition("=")
            fields[name.strip()] = value.strip()
        return fields, file.tell()


def _geometry(path: Path, fields: _Fields, shape: tuple[int, ...], axes: int) -> tuple[Geometry, tuple[str, ...]]:
    spacing = fields.numbers("ElementSpacing", "ElementSize")
    if len(spacing) != axes:
        raise ValueError("it states no ElementSpacing for each axis")
    directions = fields.numbers("TransformMatrix", "Rotation", "Orientation")
    origin = fields.numbers("Origin", "Offset", "Position")
    matrix = np.eye(4)
    matrix[:3, :3] = (directions.reshape(axes, axes).T if len(directions) else matrix)[:3, :3] * spacing[:3]
    matrix[:3, 3] = origin.reshape(axes)[:3] if len(origin) else 0
    notes = () if len(directions) else (no_orientation_note(path),)
    return Geometry(shape, LPS_TO_RAS @ matrix), notes


def _stream(path: Path, fields: _Fields, header_end: int, nbytes: int) -> Stream:
    name, skipped = fields[_LAST_FIELD], int(fields.get("HeaderSize", 0))
    data, start = (path, header_end) if name.lower() == "local" else (data_file(path, name, ".mhd"), 0)
    if fields.is_set("CompressedData"):
        return Stream(data, skipped if skipped > 0 else start, "zlib")
    return Stream(data, max(data.stat().st_size - nbytes, start) if skipped == -1 else skipped or start)
