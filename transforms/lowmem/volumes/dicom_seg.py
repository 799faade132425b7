"""A DICOM segmentation, as OHIF stores it: a label with a named channel for each segment."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from lowmem.errors import LowmemError
from lowmem.volumes.dicom import NEARLY_EVEN, in_plane_axes, parsed, stored_pixels
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.stream import Stream
from lowmem.volumes.volume import Volume, shape_and_channels

_ADVICE = "Load it in Slicer, and Submit it from there."


@dataclass(frozen=True)
class _Frames:
    """Of one bit for each pixel, with no padding between them. Empty ones are left out."""

    stream: Stream
    bits: int  # of all frames
    numbers: Mapping[int, int]  # of the frames, by their place among the planes of all channels
    is_compressed = False

    @property
    def files(self) -> tuple[Path, ...]:
        return self.stream.files

    def check_holds(self, nbytes: int) -> None:
        self.stream.check_holds(-(-self.bits // 8))

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        empty = np.zeros(values, dtype)
        with self.stream.opened() as file:
            for place in range(count):
                if place not in self.numbers:
                    yield empty
                    continue
                first_byte, first_bit = divmod(self.numbers[place] * values, 8)
                file.seek(self.stream.start + first_byte)
                packed = np.frombuffer(file.read(-(-(first_bit + values) // 8)), np.uint8)
                yield np.unpackbits(packed, count=first_bit + values, bitorder="little")[first_bit:]


def read_header(path: Path) -> Volume:
    return parsed(path, _describe)


def _describe(path: Path, header: pydicom.Dataset) -> Volume:
    if header.Modality != "SEG":
        raise LowmemError(f"{path} is one DICOM file. Give the folder of its series.")
    syntax = header.file_meta.TransferSyntaxUID
    if header.BitsAllocated != 1 or syntax not in (ExplicitVRLittleEndian, ImplicitVRLittleEndian):
        raise LowmemError(f"{path} is a compressed segmentation, or not a binary one. {_ADVICE}")
    frames = header.PerFrameFunctionalGroupsSequence

    def of_each(group: str) -> list[Any]:
        return [(frame.get(group) or header.SharedFunctionalGroupsSequence[0].get(group))[0] for frame in frames]

    measures, orientations = of_each("PixelMeasuresSequence"), of_each("PlaneOrientationSequence")
    axes = np.array([in_plane_axes(*pair) for pair in zip(measures, orientations, strict=True)])
    if not np.ptp(axes, axis=0).max() <= 1e-3 * np.abs(axes).max():
        raise LowmemError(f"The frames of {path} differ in spacing or orientation. {_ADVICE}")
    positions = np.array([each.ImagePositionPatient for each in of_each("PlanePositionSequence")], float)
    origin, step, slices = _slices(path, positions, np.cross(*axes[0]), measures[0])

    segments = {int(each.SegmentNumber): str(each.SegmentLabel) for each in header.SegmentSequence}
    shape, channels = shape_and_channels(path, (header.Columns, header.Rows, max(slices) + 1, len(segments)))
    owners = [list(segments).index(each.ReferencedSegmentNumber) for each in of_each("SegmentIdentificationSequence")]
    numbers = {channel * shape[2] + k: n for n, (channel, k) in enumerate(zip(owners, slices, strict=True))}
    if len(numbers) != len(frames):
        raise LowmemError(f"{path} has two frames of one segment at one position. {_ADVICE}")
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([*axes[0], step, origin])
    source = _Frames(Stream(path, stored_pixels(header).value_tell), len(frames) * shape[0] * shape[1], numbers)
    names = {(channel, 1): name for channel, name in enumerate(segments.values())}
    return Volume(path, Geometry(shape, LPS_TO_RAS @ matrix), np.dtype(np.uint8), source, channels, segment_names=names)


def _slices(
    path: Path, positions: np.ndarray, normal: np.ndarray, measures: pydicom.Dataset
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The first position, the step to the next, and each frame's slice, on the finest stated grid that fits."""
    normal = normal / np.linalg.norm(normal)
    heights = positions @ normal
    first, last, span = positions[heights.argmin()], positions[heights.argmax()], np.ptp(heights)
    stated = [float(measures.get(name) or 0) for name in ("SpacingBetweenSlices", "SliceThickness")]
    gaps = np.diff(np.unique(heights))
    for spacing in sorted(mm for mm in [*map(abs, stated), *np.sort(gaps[gaps > 0.01])[:1]] if mm > 0):
        count = round(span / spacing)
        step = (last - first) / count if count else normal * spacing
        slices = np.rint((heights - heights.min()) / (step @ normal)).astype(int)
        if np.linalg.norm(positions - first - np.outer(slices, step), axis=1).max() < NEARLY_EVEN * spacing:
            return first, step, slices.tolist()
    raise LowmemError(f"The frames of {path} lie on no even grid. {_ADVICE}")
