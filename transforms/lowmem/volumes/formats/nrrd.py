"""Read NRRD, with ITK for the data type and the grid, and write it as Slicer does."""

import colorsys
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from lowmem.errors import LowmemError
from lowmem.volumes.formats.data_files import DataFile, Encoding, concatenate, find_data_files, gzip_writer
from lowmem.volumes.formats.itk_header import parse_with_itk
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.limits import LONGEST_HEADER
from lowmem.volumes.volume import OutputHeader, SegmentKey, Volume, no_orientation_note, shape_and_channels

_ENCODINGS: dict[str, Encoding] = {"raw": "raw", "gzip": "deflate", "gz": "deflate", "bzip2": "bzip2", "bz2": "bzip2"}
_ENCODINGS |= {"hex": "hex", "ascii": "text", "text": "text", "txt": "text"}
_REAL_TYPES = {"float32": "float", "float64": "double"}
_PER_AXIS = ("space directions", "spacings", "axis mins", "axis maxs", "centers")
_ANATOMICAL = re.compile(r"(ras|las|lps)t?|(right|left)\W*(anterior|posterior)\W*superior.*", re.IGNORECASE)
_MILLIMETRES = re.compile(r"(mm|millimet(er|re)s?|\?*)", re.IGNORECASE)
_LONGEST_FIELD = 1000
_ADVICE = "Save it from Slicer as one .nrrd or .nii.gz file."


@dataclass
class _Header:
    fields: dict[str, str] = field(default_factory=dict)  # by names in lower case and without spaces
    keys: dict[str, str] = field(default_factory=dict)  # what the writer has added, such as segments
    listed: list[str] = field(default_factory=list)  # the lines after `data file: LIST`
    end: int = 0

    def get(self, name: str) -> str:
        return self.fields.get(name.replace(" ", ""), "")

    def per_axis(self, name: str) -> list[str]:
        return re.findall(r'\([^)]*\)|"[^"]*"|\S+', self.get(name))


def read_header(path: Path) -> Volume:
    try:
        header = _parse(path)
        sizes = [int(size) for size in header.per_axis("sizes")]
        if len(sizes) != int(header.get("dimension")):
            raise ValueError("its sizes do not match its dimension")
        spatial = _spatial_axes(header, len(sizes))
        others = [axis for axis in range(len(sizes)) if axis not in spatial[:3] and sizes[axis] != 1]
        ordered = spatial[:3] + others if len(spatial) > 2 else spatial
        shape, channels = shape_and_channels(path, [sizes[axis] for axis in ordered])
        if others and spatial[0] < others[0] < spatial[2]:
            raise ValueError("its channels lie between its spatial axes")
        interleaved = bool(others) and others[0] < spatial[0]
        planes = shape[2] * (1 if interleaved else channels)
        dtype, voxel_to_world = parse_with_itk(_spatial_header(path, header, spatial), "NrrdImageIO", ".nrrd")
        if (endian := header.get("endian").lower()) not in ("", "little", "big"):
            raise ValueError(f"its endian is {endian!r}")
        dtype = dtype.newbyteorder(">" if endian == "big" else "<")
        source = concatenate(_data_files(path, header, math.prod(sizes) * dtype.itemsize), planes)
        is_oriented = _ANATOMICAL.fullmatch(header.get("space")) and header.get("space directions")
        notes = () if is_oriented else (no_orientation_note(path),)
        geometry, names = Geometry(shape, voxel_to_world), _segment_names(header.keys)
        return Volume(path, geometry, dtype, source, channels, interleaved, segment_names=names, notes=notes)
    except (ValueError, IndexError, OverflowError, OSError) as error:
        raise LowmemError(f"{path} is not a readable NRRD file ({error}). {_ADVICE}") from error


def _parse(path: Path) -> _Header:
    header = _Header()
    with path.open("rb") as file:
        lines = _lines(file)
        if not next(lines, "").startswith("NRRD"):
            raise ValueError("it does not start with NRRD")
        for line in lines:
            name, _, value = line.partition(":")
            if header.get("data file").split()[:1] == ["LIST"]:
                header.listed.append(line.strip())
            elif line.startswith("#"):
                continue
            elif ":=" in line.partition(": ")[0]:
                key, _, value = line.encode(errors="surrogateescape").decode(errors="replace").partition(":=")
                header.keys[key.strip()] = re.sub(r"\\([\\n])", lambda m: m[1].replace("n", "\n"), value.strip())
            else:
                header.fields[name.lower().replace(" ", "").replace("centerings", "centers")] = value.strip()
        header.end = file.tell()
    for name in ("type", "dimension", "sizes", "encoding"):
        if not header.get(name):
            raise ValueError(f"it has no field '{name}'")
    return header


def _lines(file: IO[bytes]) -> Iterator[str]:
    """Yield the header's lines, up to the empty one that ends it."""
    while line := file.readline(LONGEST_HEADER).rstrip():
        if file.tell() >= LONGEST_HEADER:
            raise ValueError("its header has no end")
        yield line.decode("utf-8-sig", errors="surrogateescape")


def _spatial_axes(header: _Header, count: int) -> list[int]:
    """Return the spatial axes, and that of time if it has a direction too. The other axes are channels."""
    if directions := header.per_axis("space directions"):
        return [axis for axis in range(count) if not re.search("none|nan", directions[axis].lower())]
    kinds = header.per_axis("kinds") or ["domain"] * count
    spatial = [axis for axis in range(count) if kinds[axis].lower() in ("domain", "space", "time", "???", "none")]
    spacings = header.per_axis("spacings") or ["nan"] * count
    spaced = [axis for axis in spatial if spacings[axis].lower() != "nan"]
    return spaced if len(spaced) > 2 else spatial


def _spatial_header(path: Path, header: _Header, spatial: list[int]) -> bytes:
    """Build a header for ITK with only the fields that place the spatial axes, in the order that it needs."""
    placing = {name: [values[axis] for axis in spatial] for name in _PER_AXIS if (values := header.per_axis(name))}
    if not (placing.keys() & {"space directions", "spacings"} or placing.keys() >= {"axis mins", "axis maxs"}):
        raise LowmemError(f"{path} does not state its spacing and orientation ('space directions'). {_ADVICE}")
    # Slicer takes every unit for mm, so no mask could be both of the right size and where Slicer shows the scan.
    by_axis = [unit for axis, unit in enumerate(header.per_axis("units")) if axis in spatial[:3]]
    units = [unit.strip('" ') for unit in header.per_axis("space units")[:3] + by_axis]
    if not all(map(_MILLIMETRES.fullmatch, units)):
        raise LowmemError(f"{path} has the units {units}; only mm can be read. State its spacing in mm.")
    fields = {"type": header.get("type"), "dimension": str(len(spatial)), "encoding": "raw", "endian": "little"}
    fields["sizes"] = " ".join(header.per_axis("sizes")[axis] for axis in spatial)
    if directions := placing.get("space directions"):
        placing = {"space directions": directions}  # the format forbids the others beside it
    if header.get("space"):
        fields["space"] = header.get("space")
    elif vector := (directions or [header.get("space origin")])[0]:
        fields["space dimension"] = str(vector.count(",") + 1)
    fields |= {name: " ".join(values) for name, values in placing.items()}
    fields["space origin"] = header.get("space origin")
    for name, value in fields.items():
        if len(value) > _LONGEST_FIELD or not value.isascii():
            raise ValueError(f"its field '{name}' is too long, or is not ASCII")
    return "".join(["NRRD0005\n", *(f"{name}: {value}\n" for name, value in fields.items() if value), "\n"]).encode()


def _data_files(path: Path, header: _Header, nbytes: int) -> list[DataFile]:
    if (encoding := _ENCODINGS.get(header.get("encoding").lower())) is None:
        raise ValueError(f"its encoding is {header.get('encoding')!r}, and not one of {', '.join(_ENCODINGS)}")
    name, lines, skip = header.get("data file"), int(header.get("line skip") or 0), int(header.get("byte skip") or 0)
    paths = find_data_files(path, name, header.listed, ".nhdr") if name else [path]
    parts = []
    for data in paths:
        start = _offset_after_lines(data, 0 if name else header.end, lines)
        if encoding in ("deflate", "bzip2"):
            parts.append(DataFile(data, start, encoding, 0 if skip == -1 else skip, is_tail=skip == -1))
        elif skip == -1:  # the voxels are the end of the file
            parts.append(DataFile(data, max(data.stat().st_size - nbytes // len(paths), start), encoding))
        else:
            parts.append(DataFile(data, start + skip if skip >= 0 else skip, encoding))
    return parts


def _offset_after_lines(path: Path, start: int, lines: int) -> int:
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(lines):
            if not file.readline(LONGEST_HEADER).endswith(b"\n") or file.tell() - start > LONGEST_HEADER:
                raise ValueError("its line skip has no end")
        return file.tell()


def _segment_names(keys: Mapping[str, str]) -> dict[SegmentKey, str]:
    """Return the names in a .seg.nrrd file. Before Slicer 4.11, each segment had a layer to itself."""
    names: dict[SegmentKey, str] = {}
    for key, name in keys.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            value = keys.get(f"Segment{match[1]}_LabelValue")
            layer = keys.get(f"Segment{match[1]}_Layer", "0" if value else match[1])
            segment = (int(layer), int(value or 1))
            if segment in names:
                raise ValueError(f"the segments {names[segment]} and {name} have the same layer and value")
            names[segment] = name
    return names


def write(file: IO[bytes], output: OutputHeader, planes: Iterable[bytes]) -> None:
    geometry, dtype = output.untilted or output.geometry, output.dtype
    to_lps = (LPS_TO_RAS @ geometry.voxel_to_world)[:3] + 0.0  # adding zero clears negative zeros
    *directions, origin = ("(" + ",".join(repr(float(mm)) for mm in column) + ")" for column in to_lps.T)
    # As in Slicer's own files, the layers of a voxel lie together, and a single layer has no axis.
    layers = [output.layer_count] if output.layer_count > 1 else []
    lines = [
        "NRRD0004",
        f"type: {_REAL_TYPES.get(dtype.name, dtype.name)}",
        f"dimension: {3 + len(layers)}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, [*layers, *geometry.shape]))}",
        f"space directions: {'none ' * len(layers)}{' '.join(directions)}",
        f"kinds: {'list ' * len(layers)}domain domain domain",
        f"endian: {'big' if dtype.str[0] == '>' else 'little'}",
        f"encoding: {'gzip' if output.compress else 'raw'}",
        f"space origin: {origin}",
        *_segment_lines(geometry, output.segments if output.extension == ".seg.nrrd" else {}, output.layers),
    ]
    file.write(("\n".join(lines) + "\n\n").encode(errors="replace"))
    with gzip_writer(file, output.compress) as stream:
        stream.writelines(planes)


def _segment_lines(geometry: Geometry, segments: Mapping[str, int], layers: Mapping[str, int]) -> Iterator[str]:
    for number, (name, value) in enumerate(segments.items()):
        colour = colorsys.hsv_to_rgb(number * 0.382 % 1, 0.6, 0.9)  # the golden angle keeps neighbours apart
        escaped = re.sub(r"\r\n?|\n", r"\\n", name.replace("\\", "\\\\"))
        keys = {
            # Layered segments replace those of Slicer's MONAI Label module, which takes their names for their IDs.
            "ID": escaped if layers else f"Segment_{number + 1}",
            "Name": escaped,
            "NameAutoGenerated": 0,
            "Color": " ".join(f"{share:.3f}" for share in colour),
            "LabelValue": value,
            "Layer": layers.get(name, 0),
            "Extent": " ".join(f"0 {size - 1}" for size in geometry.shape),
        }
        yield from (f"Segment{number}_{key}:={text}" for key, text in keys.items())
    if segments:
        yield "Segmentation_MasterRepresentation:=Binary labelmap"
        yield "Segmentation_ReferenceImageExtentOffset:=0 0 0"
