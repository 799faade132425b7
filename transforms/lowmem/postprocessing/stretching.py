"""The stock app's other ways back to the scan: labels by their nearest voxel, and resized logits by area.

Boxes here have the model's order of axes.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lowmem.memory.fallback import OomFallback
from lowmem.memory.plan import Plan
from lowmem.networks.head import Head
from lowmem.postprocessing.components import largest_components
from lowmem.postprocessing.restore import Block, cells_of, classes_of, restore
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.separable import area_taps
from lowmem.sliding_window.blending import Cell
from lowmem.volumes.geometry import Box, Geometry, Size, slices, tiles

BLOCK_SIDE = 128  # of the scan's voxels that are restored at once


@dataclass(frozen=True)
class Nearest:
    """Which of the network's voxels each voxel of the scan takes."""

    box: Box  # of the scan, that the network has seen
    sources: tuple[np.ndarray, ...]  # along each axis, for the voxels of `box`

    @classmethod
    def of(cls, grid: ModelGrid, crop: Box, shape: Size, is_exact: bool = False) -> "Nearest":
        """For a network that has seen `crop` of the grid at the size `shape`. `is_exact` is as in `Resized`."""
        box, sources = [], []
        for axis, (span, size) in enumerate(zip(crop, shape, strict=True)):
            on_grid = grid.nearest_along(axis) if is_exact else _nearest(grid.shape[axis], grid.scan_shape[axis])
            start, stop = np.searchsorted(on_grid, [span.start, span.stop]).tolist()
            box.append(range(start, stop))
            sources.append(_nearest(size, len(span))[on_grid[start:stop] - span.start])
        return cls(tuple(box), tuple(sources))

    def region_for(self, box: Box, shape: Size) -> Box:
        """Of an uncropped grid of `shape`: what the scan's `box` takes, and a plane around it."""
        along = zip(self.sources, box, shape, strict=True)
        return tuple(range(max(own[span[0]] - 1, 0), min(own[span[-1]] + 2, size)) for own, span, size in along)

    def stretch(self, block: Block) -> Iterator[Block]:
        """From a block on the network's grid."""
        along = zip(self.sources, block.box, strict=True)
        taking = [range(*np.searchsorted(own, [span.start, span.stop]).tolist()) for own, span in along]
        for tile in tiles([len(span) for span in taking], [BLOCK_SIDE] * 3):
            part, classes = slices(tuple(map(range.__getitem__, taking, slices(tile)))), block.classes
            for axis, cut in enumerate(part):
                classes = classes.take(self.sources[axis][cut] - block.box[axis].start, axis)
            yield Block(tuple(map(range.__getitem__, self.box, part)), classes)


def _nearest(size: int, new_size: int) -> np.ndarray:
    return torch.nn.functional.interpolate(torch.arange(float(size))[None, None], new_size)[0, 0].long().numpy()


def labels_of(cell: Cell, head: Head | None, region: Box, window: Size) -> Block:
    """On the network's grid. Over the cells of `region`, each voxel comes once."""
    cell = cell.without_repeats(region)
    if not all(cell.box):
        return Block(cell.box, np.zeros([len(span) for span in cell.box], np.uint8))
    return Block(cell.box, classes_of(cell, window, head).to(torch.uint8).cpu().numpy())


def largest_of(blocks: Iterable[Block], shape: Size, region: Box, scratch: Path) -> Generator[Block, None, None]:
    """Each label's largest component, from blocks that cover `region` of a grid of `shape`."""
    filled, done = (block for block in blocks if block.classes.size), 0
    with (
        closing(file_slabs(filled, Geometry(shape, np.eye(4)), scratch, 0, region)) as slabs,
        closing(largest_components(slabs, scratch)) as kept,
    ):
        for slab in kept:
            yield Block((range(shape[0]), range(shape[1]), range(done, done := done + slab.shape[2])), slab)


@dataclass(frozen=True)
class ResizedLogits:
    """The logits of a whole scan that was resized to one window.

    Enlarging by area takes one voxel or the mean of two, which is interpolation. Shrinking is done beforehand.
    """

    logits: torch.Tensor  # in RAM
    head: Head | None
    scan_shape: Size

    @classmethod
    def of(cls, cell: Cell, head: Head | None, scan_shape: Size) -> "ResizedLogits":
        shape, logits = tuple(map(min, cell.logits.shape[1:], scan_shape)), cell.logits
        if shape != logits.shape[1:]:
            logits = torch.nn.functional.adaptive_avg_pool3d(logits, (shape[0], shape[1], shape[2]))
        return cls(logits.cpu(), head and head.to(torch.device("cpu")), scan_shape)

    @property
    def shape(self) -> Size:
        return tuple(self.logits.shape[1:])

    def scan_to_model(self, axis: int) -> np.ndarray:
        taps = area_taps(range(self.shape[axis]), self.scan_shape[axis])
        return (taps.indices * taps.weights).sum(axis=1)

    def blocks(self, fallback: OomFallback) -> Iterator[Block]:
        piece = tuple(max(BLOCK_SIDE * own // size, 1) for own, size in zip(self.shape, self.scan_shape, strict=True))
        for box in cells_of(self.shape, piece):
            yield fallback.attempt("while restoring the mask", partial(self._restore, box))

    @torch.no_grad()
    def _restore(self, box: Box, plan: Plan) -> Block:
        device = plan.placement.work
        cell = Cell(box, self.logits[(slice(None), *slices(box))].to(device))
        return restore(cell, self, self.shape, self.head and self.head.to(device))
