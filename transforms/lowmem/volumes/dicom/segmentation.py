"""Open a DICOM SEG file as a label, with a named channel for each segment, or one channel for a label map."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom

from lowmem.errors import LowmemError
from lowmem.volumes.dicom.headers import FrameTags
from lowmem.volumes.dicom.pixels import PixelData
from lowmem.volumes.dicom.slice_spacing import NEARLY_EVEN, rounding_mm
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.volume import Volume, VoxelSource, shape_and_channels

_ADVICE = "Load it in Slicer, and Submit it from there."


@dataclass(frozen=True)
class _SegmentVoxels(VoxelSource):
    """This source reads the frames as planes, and fills in the empty ones that a file leaves out."""

    pixels: PixelData
    frame_of: Mapping[int, int]  # each frame's index, by its plane's index among those of all channels
    threshold: float | None  # the least value that belongs to a segment, or None for a label map
    background: int  # the value that a label map stores for the background

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.pixels.path,)

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        empty = np.zeros(values, dtype)
        with closing(self.pixels.read(self.frame_of[plane] for plane in sorted(self.frame_of))) as frames:
            for plane in range(count):
                yield self._values(next(frames)).astype(dtype) if plane in self.frame_of else empty

    def _values(self, stored: np.ndarray) -> np.ndarray:
        return _swap_background(stored, self.background) if self.threshold is None else stored >= self.threshold


def _swap_background(values: np.ndarray, background: int) -> np.ndarray:
    """Swap a label map's `background` value with 0, so that a segment numbered 0 takes the background's value."""
    return np.where(values == background, 0, np.where(values == 0, background, values))


def read_segmentation(path: Path, header: pydicom.Dataset) -> Volume:
    pixels = PixelData.from_header(path, header)
    frames = [FrameTags(header, index) for index in range(pixels.frames)]
    axes = np.array([frame.axes() for frame in frames])
    positions = [frame.vector("ImagePositionPatient", 3) for frame in frames]
    if any(position is None for position in positions) or not all(frame.is_oriented for frame in frames):
        raise LowmemError(f"The frames of {path} do not state their position and orientation. {_ADVICE}")
    if not np.ptp(axes, axis=0).max() <= 1e-3 * np.abs(axes).max():
        raise LowmemError(f"The frames of {path} differ in spacing or orientation. {_ADVICE}")
    origin, step, slices = _fit_slices(path, np.array(positions), frames[0])

    segments = {int(item.SegmentNumber): str(item.SegmentLabel) for item in header.SegmentSequence}
    kind, background, notes = header.get("SegmentationType"), int(header.get("PixelPaddingValue") or 0), []
    if kind == "LABELMAP":
        threshold, channels, frame_channels = None, 1, [0] * len(frames)
        if "PixelPaddingValue" not in header and segments.get(0, "background").lower() != "background":
            background = max(segments) + 1  # 0 is a structure, and no value is the background
        values = _swap_background(np.array(list(segments)), background).tolist()
        names = {(0, value): name for value, name in zip(values, segments.values(), strict=True) if value}
    else:
        threshold, channels = 1.0, len(segments)
        frame_channels = [list(segments).index(frame.get("ReferencedSegmentNumber")) for frame in frames]
        names = {(channel, 1): name for channel, name in enumerate(segments.values())}
    if kind == "FRACTIONAL":
        threshold = int(header.get("MaximumFractionalValue") or 255) / 2
        notes.append(f"{path} is a fractional segmentation. A voxel belongs to a segment from one half upwards.")

    shape, _ = shape_and_channels(path, (*pixels.size, max(slices) + 1, channels))
    frame_of = {channel * shape[2] + k: n for n, (channel, k) in enumerate(zip(frame_channels, slices, strict=True))}
    if len(frame_of) != len(frames):
        raise LowmemError(f"{path} has two frames of one segment at one position. {_ADVICE}")
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([*axes[0], step, origin])
    dtype = np.dtype(np.uint16 if kind == "LABELMAP" else np.uint8)
    geometry, source = Geometry(shape, LPS_TO_RAS @ matrix), _SegmentVoxels(pixels, frame_of, threshold, background)
    return Volume(path, geometry, dtype, source, channels, segment_names=names, notes=tuple(notes))


def _fit_slices(path: Path, positions: np.ndarray, tags: FrameTags) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return the origin and step in LPS mm of the finest stated grid that fits, and each frame's slice on it."""
    normal = np.cross(*tags.axes())
    normal /= np.linalg.norm(normal)
    heights = positions @ normal
    first, last, span = positions[heights.argmin()], positions[heights.argmax()], np.ptp(heights)
    stated = [tags.number(name) or 0 for name in ("SpacingBetweenSlices", "SliceThickness")]
    gaps = np.diff(np.unique(heights))
    for spacing in sorted(mm for mm in [*map(abs, stated), *np.sort(gaps[gaps > 0.01])[:1]] if mm > 0):
        count = round(span / spacing)
        step = (last - first) / count if count else normal * spacing
        slices = np.rint((heights - heights.min()) / (step @ normal)).astype(int)
        error_mm = np.linalg.norm(positions - first - np.outer(slices, step), axis=1).max()
        if error_mm < max(NEARLY_EVEN * spacing, rounding_mm(spacing)):
            return first, step, slices.tolist()
    raise LowmemError(f"The frames of {path} lie on no even grid. {_ADVICE}")
