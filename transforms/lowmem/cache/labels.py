"""Cache a label with all that its file holds, so that the entry outlives a change of the model's labels."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from lowmem.cache.arrays import BLOCK, CHUNK, chunk_shape, create_array, read_tiles, write_record
from lowmem.cache.entry import POINTS, Entry, voxels_name
from lowmem.cache.foreground import ForegroundIndex
from lowmem.errors import LowmemError
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, Geometry, corners_of, slices, tiles, with_span
from lowmem.volumes.volume import Part, Volume

_CODES = np.dtype(np.uint16)
LARGEST_LABEL_VALUE = 2**16 - 1
_MOST_VALUES = 1024  # in one channel
_MOST_COMBINATIONS = 2**14
_VOXELS_PER_READ = 2**22
_TIE = 1e-6  # so that voxels which lie exactly halfway all go the same way


def fill_label(volume: Volume, folder: Path) -> None:
    geometry = volume.geometry.in_ras_order()
    array = create_array(folder / voxels_name(), geometry.shape, chunk_shape(volume), _CODES)
    combinations = _Combinations(volume.path)

    def of_one_channel() -> Generator[tuple[Box, np.ndarray], None, None]:
        for _, box, values in _labelled_tiles(volume, folder):
            array[slices(box)] = values
            yield box, values

    def of_all_channels() -> Generator[tuple[Box, np.ndarray], None, None]:
        boxes: dict[Box, None] = {}
        for channel, box, values in _labelled_tiles(volume, folder):
            array[slices(box)] = combinations.add(array[slices(box)], channel, values)
            boxes[box] = None
        return ((box, array[slices(box)]) for box in boxes)

    with closing(of_one_channel() if volume.channels == 1 else of_all_channels()) as codes:
        _finish(folder, volume.path, geometry, codes, combinations.parts)


def fill_resampled(label: Entry, scan_to_label: np.ndarray, scan: Geometry, folder: Path) -> None:
    """Give each voxel of `scan` the code of the label's nearest voxel, or 0 where the label does not reach."""
    chunks = (CHUNK, CHUNK, BLOCK)
    array = create_array(folder / voxels_name(), scan.shape, chunks, _CODES)

    def resampled() -> Iterator[tuple[Box, np.ndarray]]:
        boxes = list(tiles(scan.shape, chunks))
        for box in with_progress(boxes, len(boxes), f"Resampling {label.source.name}"):
            codes = _nearest(label, scan_to_label, box)
            if codes.any():
                array[slices(box)] = codes
                yield box, codes

    _finish(folder, label.source, scan, resampled(), label.census.parts)


def _nearest(label: Entry, scan_to_label: np.ndarray, box: Box) -> np.ndarray:
    shape = tuple(map(len, box))
    corners = np.floor((scan_to_label @ corners_of(box))[:3] + 0.5 + _TIE).astype(np.int64)
    first, end = np.maximum(corners.min(axis=1), 0), np.minimum(corners.max(axis=1) + 1, label.geometry.shape)
    if (first >= end).any():
        return np.zeros(shape, _CODES)
    if math.prod((end - first).tolist()) > _VOXELS_PER_READ:  # the label is much finer, or turned
        axis = int(np.argmax(shape))
        halves = box[axis][: shape[axis] // 2], box[axis][shape[axis] // 2 :]
        return np.concatenate([_nearest(label, scan_to_label, with_span(box, axis, half)) for half in halves], axis)
    region = label.read(tuple(map(range, first, end)))
    if not region.any():
        return np.zeros(shape, _CODES)
    along, indices = np.ix_(*map(np.array, box)), []
    for row, start, size in zip(scan_to_label[:3], first, region.shape, strict=True):
        position = sum(step * each for step, each in zip(row[:3], along, strict=True) if step) + (row[3] + 0.5 + _TIE)
        indices.append(np.clip(np.floor(position) - start, -1, size).astype(int) + 1)
    return np.pad(region, 1)[tuple(indices)]  # whose rim of zeros stands for all that lies outside


class _Combinations:
    """A code for each set of parts that some voxel holds. Which of them wins is left to whoever knows the labels."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._codes: dict[int, int] = {}
        self.parts: dict[int, tuple[Part, ...]] = {}

    def add(self, codes: np.ndarray, channel: int, values: np.ndarray) -> np.ndarray:
        """`codes` with another channel's `values`."""
        held = values != 0
        pairs, places = np.unique(codes[held].astype(np.uint32) << 16 | values[held], return_inverse=True)
        codes[held] = np.array([self._code(channel, pair) for pair in pairs.tolist()], _CODES)[places]
        return codes

    def _code(self, channel: int, pair: int) -> int:
        code = self._codes.setdefault(channel << 32 | pair, len(self._codes) + 1)
        if code > _MOST_COMBINATIONS:
            raise LowmemError(f"{self._path} holds more values than a label can. Is it a scan?")
        self.parts[code] = (*self.parts.get(pair >> 16, ()), (channel, pair & 0xFFFF))
        return code


def _labelled_tiles(volume: Volume, folder: Path) -> Iterator[tuple[int, Box, np.ndarray]]:
    for channel, box, tile in read_tiles(volume, folder):
        if tile.any() or volume.intercept:
            yield channel, box, _whole_numbers(volume, tile)


def _whole_numbers(volume: Volume, tile: np.ndarray) -> np.ndarray:
    if tile.dtype == np.uint8 and (volume.slope, volume.intercept) == (1, 0):
        return np.array(tile, _CODES, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        exact = tile.astype(np.float64) * volume.slope + volume.intercept
        whole = np.rint(exact)
        # Writers that scale on saving leave values such as 0.9882.
        usable = (np.abs(exact - whole) < 0.1) & (whole >= 0) & (whole <= LARGEST_LABEL_VALUE)
    if not usable.all():
        raise LowmemError(
            f"{volume.path} holds the value {exact[~usable][0]:g}. A label must hold whole numbers from 0 to "
            f"{LARGEST_LABEL_VALUE}. Is it a scan, or was it resampled with interpolation?"
        )
    return np.array(whole, _CODES, order="C")


def _finish(
    folder: Path,
    source: Path,
    geometry: Geometry,
    codes: Iterable[tuple[Box, np.ndarray]],
    parts: Mapping[int, tuple[Part, ...]],
) -> None:
    index = ForegroundIndex()
    for box, tile in codes:
        index.add(box, tile)
        if len(index.counts) > _MOST_VALUES and not parts:
            raise LowmemError(
                f"{source} holds over {_MOST_VALUES} values, from {min(index.counts)} to {max(index.counts)}. "
                "It looks like a scan, not like a label."
            )
    points: dict[str, Any] = {str(code): sample for code, sample in index.points.items()}
    np.savez(folder / POINTS, **points)
    present = {code: parts[code] for code in index.counts if code in parts}
    write_record(folder, source, geometry, voxel_counts=index.counts, parts=present, roughness=index.roughness)
