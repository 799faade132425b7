"""Read MetaImage: .mha files, and .mhd headers with their data files. ITK parses the data type and the grid."""

import math
import re
from pathlib import Path

import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.formats.data_files import DataFile, Encoding, concatenate, find_data_files
from lowmem.volumes.formats.itk_header import parse_with_itk
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.limits import LONGEST_HEADER
from lowmem.volumes.volume import Volume, no_orientation_note, shape_and_channels

_LAST_FIELD = "ElementDataFile"
# The format has several names for most fields.
_SPACINGS = ("ElementSpacing", "ElementSize")
_ORIGINS = ("Position", "Offset", "Origin")
_DIRECTIONS = ("Orientation", "Rotation", "TransformMatrix")
_MOST_AXES = 5


class _Fields(dict[str, str]):
    def is_set(self, *names: str, default: str = "false") -> bool:
        return next((self[name] for name in names if name in self), default).lower().startswith(("t", "1"))


def read_header(path: Path) -> Volume:
    try:
        fields, end = _parse(path)
        axes, per_voxel = int(fields["NDims"]), int(fields.get("ElementNumberOfChannels", "1"))
        sizes = [int(float(word)) for word in fields["DimSize"].split()[:axes]]
        if not len(sizes) == axes <= _MOST_AXES:
            raise ValueError("DimSize does not match NDims")
        shape, channels = shape_and_channels(path, [*sizes, per_voxel] if axes > 2 else sizes)
        dtype, voxel_to_world = parse_with_itk(_spatial_header(fields, sizes), "MetaImageIO", ".mha")
        dtype = dtype.newbyteorder(">" if fields.is_set("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<")
        parts = _data_files(path, fields, end, math.prod(sizes[2:]), math.prod(shape) * channels * dtype.itemsize)
        notes = [] if fields.keys() & _DIRECTIONS else [no_orientation_note(path)]
        if not fields.keys() & _SPACINGS:
            notes.append(f"{path} does not state its spacing. It is read as 1 mm, as in Slicer. Check the mask.")
        source = concatenate(parts, math.prod(sizes[2:]))
        return Volume(path, Geometry(shape, voxel_to_world), dtype, source, channels, per_voxel > 1, notes=tuple(notes))
    except (KeyError, ValueError, OverflowError, OSError) as error:
        reason = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
        raise LowmemError(
            f"{path} is not a readable MetaImage file ({reason}). Save it from Slicer as a .nrrd or .nii.gz file."
        ) from error


def _parse(path: Path) -> tuple[_Fields, int]:
    """Return the header's fields, and the offset in bytes at which it ends."""
    fields = _Fields()
    with path.open("rb") as file:
        while _LAST_FIELD not in fields:
            line = file.readline(LONGEST_HEADER)
            if not line or file.tell() >= LONGEST_HEADER:
                raise ValueError(f"it has no {_LAST_FIELD}")
            name, *value = re.split("[=:]+", line.decode("utf-8-sig", errors="surrogateescape"), maxsplit=1)
            fields[name.strip()] = "".join(value).strip()
        return fields, file.tell()


def _spatial_header(fields: _Fields, sizes: list[int]) -> bytes:
    """Build a header for ITK with only the type and the grid. Count the numbers, or ITK reads into the next line."""
    if not re.fullmatch(r"MET_[A-Z_]{3,20}", kind := fields["ElementType"]):
        raise ValueError("its ElementType is unknown")
    lines = [f"NDims = {len(sizes)}", f"DimSize = {' '.join(map(str, sizes))}", f"ElementType = {kind}"]
    for name in (name for name in fields if name in (*_SPACINGS, *_ORIGINS, *_DIRECTIONS)):
        count = len(sizes) ** (2 if name in _DIRECTIONS else 1)
        numbers = [float(word) for word in fields[name].split()[:count]]
        if len(numbers) < count or not np.isfinite(numbers).all():
            raise ValueError(f"its {name} does not have {count} numbers")
        lines.append(f"{name} = {' '.join(map(repr, numbers))}")
    return "\n".join([*lines, f"{_LAST_FIELD} = LOCAL\n"]).encode()


def _data_files(path: Path, fields: _Fields, header_end: int, depth: int, nbytes: int) -> list[DataFile]:
    name, skipped = fields[_LAST_FIELD], int(fields.get("HeaderSize", 0))
    if name.lower() == "local":
        paths, start = [path], header_end
    else:
        with path.open("rb") as file:
            file.seek(header_end)
            listed = file.read(LONGEST_HEADER).decode(errors="surrogateescape").splitlines()
        names = [*filter(None, map(str.strip, listed))]
        paths, start = find_data_files(path, _full_range(name, depth), names, ".mhd", most=depth), 0  # ITK ignores more
    encoding: Encoding = "raw" if fields.is_set("BinaryData", default="true") else "text"
    if encoding == "raw" and fields.is_set("CompressedData"):
        encoding = "deflate"
    if skipped == -1 and encoding == "raw":  # the voxels are the end of each file
        return [DataFile(data, max(data.stat().st_size - nbytes // len(paths), start)) for data in paths]
    return [DataFile(data, skipped if skipped > 0 else start, encoding) for data in paths]


def _full_range(name: str, depth: int) -> str:
    """Complete a pattern of numbered files, which may leave out its step, its last number and its first."""
    if not (match := re.fullmatch(r"(\S*%\d*[di]\S*)(?:\s+(\d+))?(?:\s+(\d+))?", name)):
        return name
    first = int(match[2] or 1)
    step = max((int(match[3]) - first) // depth, 1) if match[3] else 1
    return f"{match[1]} {first} {first + step * (depth - 1)} {step}"
