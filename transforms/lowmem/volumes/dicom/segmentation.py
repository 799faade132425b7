"""Open a DICOM SEG file as a label, with a named channel for each segment, or one channel for a label map."""

import functools
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from lowmem.errors import LowmemError
from lowmem.utils.disk import file_version
from lowmem.volumes.dicom.headers import FrameTags
from lowmem.volumes.dicom.label_files import LabelFile, segment_names
from lowmem.volumes.dicom.pixels import PIXEL_DATA, PixelData
from lowmem.volumes.dicom.scan_slices import ScanSlices, notes_on_origin
from lowmem.volumes.dicom.sequences import Item, long_sequence, numbers
from lowmem.volumes.dicom.slice_spacing import NEARLY_EVEN, rounding_mm
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.masks import Mask, MaskSource, cropped_mask
from lowmem.volumes.volume import Volume, shape_and_channels

_ADVICE = "Load it in Slicer, and Submit it from there."
_ON_PIXEL = 0.15  # how far a frame's pixels may lie from the scan's, in pixels
# A frame's own groups may state these, and they must then be about the same for all frames.
_LAYOUT = {
    "ImageOrientationPatient": "PlaneOrientationSequence",
    **dict.fromkeys(("PixelSpacing", "SpacingBetweenSlices", "SliceThickness"), "PixelMeasuresSequence"),
}


@dataclass(frozen=True)
class _Frames:
    """This is what a file says of its frames, in a few numbers for each."""

    pixels: PixelData
    names: Mapping[int, str]  # by the segment's number
    segments: Sequence[int | None]  # the number of each frame's segment
    positions: np.ndarray  # (N, 3) in LPS mm
    axes: np.ndarray  # (2, 3) steps to the next column and row, in LPS mm
    spacing: float  # between slices, or 0 if it is not stated
    thickness: float
    kind: str
    threshold: float  # the least value that belongs to a segment
    background: int  # the value that a label map stores for the background


class _Placement(NamedTuple):
    """A placement says where the frames lie on a grid."""

    geometry: Geometry
    planes: Sequence[range]  # that show each frame
    turn: np.ndarray  # the (2, 2) whole steps along I and J to a frame's next column and row
    corners: np.ndarray  # the (N, 2) least I and J of each frame


@dataclass(frozen=True)
class _SegmentMasks(MaskSource):
    frames: _Frames
    placement: _Placement
    frames_in: Mapping[int, Sequence[tuple[int, int]]]  # the channel and the index of each frame, by plane
    values: Collection[int] | None  # those of a label map that count, or None for all

    def masks(self, channel: int | None = None) -> Generator[list[Mask], None, None]:
        wanted = [[f for f in self.frames_in.get(k, ()) if channel in (None, f[0])] for k in range(self.shape[2])]
        with closing(self.frames.pixels.read(index for plane in wanted for _, index in plane)) as stored:
            for plane in wanted:
                yield [mask for own, index in plane for mask in self._masks_of(own, index, next(stored))]

    def _masks_of(self, channel: int, index: int, stored: np.ndarray) -> list[Mask]:
        turn, (left, top) = self.placement.turn, self.placement.corners[index].tolist()
        frame = stored.reshape(self.frames.pixels.size[::-1])
        frame = (frame if turn[0, 0] else frame.T)[:: turn[1].sum(), :: turn[0].sum()]
        if self.frames.kind == "LABELMAP":
            frame = _swap_background(frame.astype(np.int64), self.frames.background)
            present = [value for value in np.unique(frame).tolist() if self.values is None or value in self.values]
            masks = [cropped_mask(channel, frame == value, value) for value in present if value]
        else:
            masks = [cropped_mask(channel, frame >= self.frames.threshold)]
        return [m._replace(rows=_moved(m.rows, top), columns=_moved(m.columns, left)) for m in masks if m]


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _swap_background(values: np.ndarray, background: int) -> np.ndarray:
    """Swap a label map's `background` value with 0, so that a segment numbered 0 takes the background's value."""
    return np.where(values == background, 0, np.where(values == 0, background, values))


def read_segmentation(label: LabelFile, scan: Volume | None = None, only: Collection[str] | None = None) -> Volume:
    """Open the segments that `only` names, or all. Frames that lie on the pixels of `scan` are put on its grid."""
    path = label.path
    frames, notes = _read_frames(path, file_version(path)), notes_on_origin(label, scan)
    segments = {number: name for number, name in frames.names.items() if only is None or name in only}
    slices = ScanSlices.of(scan, label) if scan else None
    on_scan = _on_scan(frames, slices) if slices else None
    placement, values = on_scan or _on_own_grid(path, frames), None
    if frames.kind == "LABELMAP":
        swapped = _swap_background(np.array(list(segments)), frames.background).tolist()
        names = {(0, value): name for value, name in zip(swapped, segments.values(), strict=True) if value}
        channels, channel_of, values = 1, dict.fromkeys(frames.segments, 0), None if only is None else set(swapped)
    else:
        names = {(channel, 1): name for channel, name in enumerate(segments.values())}
        channels, channel_of = len(segments), {number: channel for channel, number in enumerate(segments)}
    if label.is_from_ohif:
        notes.append(
            f"{path} ({label.summary}) has the tags of a segmentation from OHIF. The OHIF that comes with MONAI Label "
            "can write the slices mirrored or out of order, and nothing in the file shows it. Check in Slicer that it "
            "lies on the anatomy, and Submit or export it from there."
        )
    if frames.kind == "FRACTIONAL":
        notes.append(f"{path} is a fractional segmentation. A voxel belongs to a segment from one half upwards.")

    frames_in: dict[int, list[tuple[int, int]]] = {}
    for channel, index in sorted((channel_of[n], index) for index, n in enumerate(frames.segments) if n in channel_of):
        for plane in placement.planes[index]:
            if (earlier := frames_in.setdefault(plane, [])) and earlier[-1][0] == channel:
                raise LowmemError(f"{path} has two frames of one segment at one position. {_ADVICE}")
            earlier.append((channel, index))
    shape, _ = shape_and_channels(path, placement.geometry.shape)
    return Volume(
        path,
        placement.geometry,
        np.dtype(np.uint16 if frames.kind == "LABELMAP" else np.uint8),
        _SegmentMasks(shape, (path,) * channels, frames, placement, frames_in, values),
        channels,
        segment_names=names,
        untilted=scan.untilted if scan and on_scan else None,
        notes=tuple(notes),
        selection=f"segments {list(segments)} on {slices.key if slices and on_scan else 'their own grid'}",
    )


@functools.lru_cache(maxsize=8)  # a label is opened three times on its way into the cache
def _read_frames(path: Path, _: object) -> _Frames:
    with long_sequence(path) as file:
        header = file.header
        shared, segments, positions, layouts = FrameTags(header, 0), [], [], dict[tuple[bytes, ...], None]()
        shared_segment = shared.get("ReferencedSegmentNumber")
        shared_position = shared.vector("ImagePositionPatient", 3)
        has_groups = PIXEL_DATA not in header  # A file of one frame may state all in its shared groups.
        for groups in file if has_groups else [Item()]:
            number = file.unsigned(groups, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
            segments.append(shared_segment if number is None else number)
            position = numbers(file.value(groups, "PlanePositionSequence", "ImagePositionPatient"))
            positions.append(position.reshape(3) if len(position) else shared_position)
            layouts[tuple(file.value(groups, group, keyword) for keyword, group in _LAYOUT.items())] = None
        if has_groups:
            header.update(file.read_on())
        header.NumberOfFrames = header.get("NumberOfFrames") or len(segments)
        pixels, names = PixelData.from_header(path, header), segment_names(header)
        if pixels.frames != len(segments):
            raise ValueError(f"it states {pixels.frames} frames, and describes {len(segments)}")
        tags = [_with_own_values(shared, layout) for layout in layouts]
        if any(position is None for position in positions) or not all(each.is_oriented for each in tags):
            raise LowmemError(f"The frames of {path} do not state their position and orientation. {_ADVICE}")
        if not np.abs(np.array(positions)).max() < 1e6:
            raise ValueError("a frame's ImagePositionPatient is no position")
        axes = np.array([each.axes() for each in tags])
        if not np.ptp(axes, axis=0).max() <= 1e-3 * np.abs(axes).max():
            raise LowmemError(f"The frames of {path} differ in spacing or orientation. {_ADVICE}")
        kind, background = str(header.get("SegmentationType")), int(header.get("PixelPaddingValue") or 0)
        if kind != "LABELMAP" and not names.keys() >= set(segments):
            raise ValueError("a frame belongs to none of its segments")
        if "PixelPaddingValue" not in header and names.get(0, "background").lower() != "background":
            background = max(names) + 1  # 0 is a structure, and no value is the background
        threshold = int(header.get("MaximumFractionalValue") or 255) / 2 if kind == "FRACTIONAL" else 1
        spacing, thickness = (abs(tags[0].number(name) or 0) for name in ("SpacingBetweenSlices", "SliceThickness"))
    return _Frames(
        pixels, names, segments, np.array(positions), axes[0], spacing, thickness, kind, threshold, background
    )


def _with_own_values(shared: FrameTags, layout: Sequence[bytes]) -> FrameTags:
    tags = Dataset()
    for keyword, value in zip(_LAYOUT, layout, strict=True):
        setattr(tags, keyword, numbers(value).tolist() or shared.get(keyword))
    return FrameTags(tags, 0)


def _on_scan(frames: _Frames, slices: ScanSlices) -> _Placement | None:
    """Place the frames on the scan's slices, even if they are cropped or flipped, or return None if they do not fit."""
    to_voxels, size = slices.lps_to_voxels, np.array(frames.pixels.size)
    steps, origins = to_voxels[:3, :3] @ frames.axes.T, frames.positions @ to_voxels[:3, :3].T + to_voxels[:3, 3]
    whole_steps, heights = np.rint(steps).astype(int), origins[:, 2]
    turn, firsts = whole_steps[:2], np.rint(origins[:, :2]).astype(int)
    if whole_steps[2].any() or not np.array_equal(turn @ turn.T, np.eye(2)):
        return None
    error = max((np.abs(steps - whole_steps) @ size).max(), np.abs(origins[:, :2] - firsts).max())
    lasts = firsts + turn @ (size - 1)
    corners, is_within = np.minimum(firsts, lasts), (np.maximum(firsts, lasts) < slices.geometry.shape[:2]).all()
    if error > _ON_PIXEL or corners.min() < 0 or not is_within or not slices.lie_on_slices(heights):
        return None
    # Frames that are twice as thick as the slices, or half as thick, lie on slices too.
    gaps, slice_gaps = np.diff(np.unique(heights.round(2))), np.diff(slices.heights)
    stated = (frames.spacing or (0 if slices.is_referenced else frames.thickness)) / slices.geometry.spacing_mm[2]
    is_thicker = min(stated, gaps.min(initial=np.inf)) > 1.5 * slice_gaps.max(initial=1)
    is_thinner = len(np.unique(slices.nearest(heights))) <= np.count_nonzero(gaps > 0.15)
    return None if is_thicker or is_thinner else _Placement(slices.geometry, slices.planes(heights), turn, corners)


def _on_own_grid(path: Path, frames: _Frames) -> _Placement:
    """Place the frames on the finest grid that they state and fit."""
    positions, normal = frames.positions, np.cross(*frames.axes)
    normal /= np.linalg.norm(normal)
    heights = positions @ normal
    first, last, span = positions[heights.argmin()], positions[heights.argmax()], np.ptp(heights)
    gaps = np.diff(np.unique(heights))
    for spacing in sorted(mm for mm in [frames.spacing, frames.thickness, *np.sort(gaps[gaps > 0.01])[:1]] if mm > 0):
        count = round(span / spacing)
        step = (last - first) / count if count else normal * spacing
        slices = np.rint((heights - heights.min()) / (step @ normal)).astype(int)
        error_mm = np.linalg.norm(positions - first - np.outer(slices, step), axis=1).max()
        if error_mm < max(NEARLY_EVEN * spacing, rounding_mm(spacing)):
            matrix = np.eye(4)
            matrix[:3] = np.column_stack([*frames.axes, step, first])
            geometry = Geometry((*frames.pixels.size, int(slices.max()) + 1), LPS_TO_RAS @ matrix)
            planes = [range(k, k + 1) for k in slices.tolist()]
            return _Placement(geometry, planes, np.eye(2, dtype=int), np.zeros((len(planes), 2), int))
    raise LowmemError(f"The frames of {path} lie on no even grid. {_ADVICE}")
