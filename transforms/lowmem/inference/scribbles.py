"""Bring the user's box and scribbles to a coarse grid for a graph cut, and its mask back to the scan."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.devices.placement import CPU
from lowmem.errors import LowmemError
from lowmem.inference.planning import MASK_SPILL_BYTES
from lowmem.inference.roi import grown
from lowmem.postprocessing.restore import Block, cut_into_cells, region_for, restore
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.grid import ModelGrid, checked_shape
from lowmem.preprocessing.resample import read_linear
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Box, slices, slices_within, tiles, whole
from lowmem.volumes.volume import Volume

BACKGROUND, FOREGROUND = 2, 3  # MONAI Label's tasks number the marks so.
REACH_MM = 50  # Without a box, the mask may reach this far from the scribbles.
_RIM_MM = 15  # This much around a box is marked as background.
_TILE, _PIECE = (128, 128, 128), (32, 32, 32)


@dataclass(frozen=True)
class ScribbleInput:
    """This is a scan with the scribbles on it. Arrays and boxes are in RAS order."""

    scan: Entry
    label: Entry  # The scribbles lie on the scan's grid.
    marks: dict[int, int]  # Each of the label's codes has its mark.
    grid: ModelGrid
    box: Box  # The mask may cover this box of the scan.
    is_users_box: bool

    @classmethod
    def of(
        cls, scan: Entry, label: Entry, marks: dict[int, int], box: Box | None, spacing_mm: tuple[float, ...]
    ) -> "ScribbleInput":
        checked_shape(scan.source, scan.geometry, spacing_mm)
        marks = {code: mark for code, mark in marks.items() if code in label.voxel_counts}
        if box is None and set(marks.values()) != {BACKGROUND, FOREGROUND}:
            raise LowmemError("Draw a box around the organ, or paint both foreground and background scribbles.")
        covered = box or grown(_bounds(label, marks), REACH_MM, scan.geometry)
        return cls(scan, label, marks, ModelGrid.over(scan.geometry, spacing_mm), covered, box is not None)

    @cached_property
    def region(self) -> Box:
        """The graph cut works on this box of the coarse grid."""
        return region_for(grown(self.box, _RIM_MM * self.is_users_box, self.scan.geometry), self.grid)

    def image(self) -> np.ndarray:
        return read_linear(self.scan, self.grid, self.region, CPU).numpy()

    def coarse_marks(self) -> np.ndarray:
        """Every scribbled voxel marks the nearest coarse one, so a stroke on a single slice is not lost."""
        region, inside = self.region, slices_within(region_for(self.box, self.grid), self.region)
        marks = np.full(tuple(map(len, region)), BACKGROUND * self.is_users_box, np.uint8)
        marks[inside] = 0
        nearest = [np.rint(self.grid.scan_to_model(axis)).astype(int) - span.start for axis, span in enumerate(region)]
        for mark, places in _scribbles(self.label, self.marks, self.box):
            marks[tuple(along[each] for along, each in zip(nearest, places, strict=True))] = mark
        if not (marks == FOREGROUND).any():  # The middle fifth of the box stands in.
            middle = (span[2 * len(span) // 5 : 3 * len(span) // 5 + 1] for span in self.box)
            marks[np.ix_(*(along[span] for along, span in zip(nearest, middle, strict=True)))] = FOREGROUND
        if not (marks == BACKGROUND).any():
            raise LowmemError("Nothing is marked as background. Paint background scribbles, or draw a smaller box.")
        return marks

    def is_cut_short(self, mask: np.ndarray) -> bool:
        """Tell whether the coarse `mask` runs into a side of the region that lies within the scan."""
        return any(
            mask.take(side, axis).any()
            for axis, (span, size) in enumerate(zip(self.region, self.grid.shape, strict=True))
            for side, is_inner in ((0, span.start > 0), (-1, span.stop < size))
            if is_inner
        )

    def write(self, mask: np.ndarray, file: Volume, path: Path, compress: bool = True) -> None:
        """Write the coarse `mask` to `path`, on the grid of the scan's `file`."""
        blocks = self._blocks(torch.from_numpy(mask).float())
        with closing(file_slabs(blocks, file.geometry, self.scan.folder.parent, MASK_SPILL_BYTES, self.box)) as slabs:
            write_volume(path, file.geometry, np.uint8, slabs, file.untilted, compress=compress)

    def _blocks(self, mask: torch.Tensor) -> Iterator[Block]:
        region, shape = self.region, tuple(mask.shape)
        for own in cut_into_cells(shape, _PIECE):
            piece, box = mask[slices(own)], tuple(outer[part] for outer, part in zip(region, slices(own), strict=True))
            block = restore(Cell(box, torch.stack([1 - piece, piece])), self.grid, _PIECE).cropped(self.box)
            if block.classes.size:
                yield block


def _scribbles(label: Entry, marks: dict[int, int], box: Box) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a mark and (3, N) voxels that have it, for one tile of `box` after another."""
    for tile in tiles(tuple(map(len, box)), _TILE) if marks else ():
        part = tuple(span[cut] for span, cut in zip(box, slices(tile), strict=True))
        codes = label.read(part)
        for code, mark in marks.items():
            if (found := codes == code).any():
                yield mark, (np.argwhere(found) + [span.start for span in part]).T


def _bounds(label: Entry, marks: dict[int, int]) -> Box:
    ends = [(at.min(axis=1), at.max(axis=1)) for _, at in _scribbles(label, marks, whole(label.geometry.shape))]
    return tuple(map(range, np.min(ends, axis=(0, 1)).tolist(), (np.max(ends, axis=(0, 1)) + 1).tolist()))
