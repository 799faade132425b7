"""Bring labels back to the scan's grid by nearest neighbour, as some of the stock app's models do.

Boxes here have the model's order of axes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lowmem.postprocessing.restore import Block
from lowmem.preprocessing.grid import ModelGrid
from lowmem.volumes.geometry import Box, Size, box_within, slices, slices_within, tiles

BLOCK_SIDE = 128  # A cube with this many of the scan's voxels a side is restored at once.


@dataclass(frozen=True)
class NearestVoxels:
    """This table says which of the network's voxels each voxel of the scan takes."""

    box: Box  # The network has seen this box of the scan.
    sources: tuple[np.ndarray, ...]  # Along each axis, these are the network's voxels for the voxels of `box`.

    @classmethod
    def of(
        cls, grid: ModelGrid, crop: Box, shape: Size, is_exact: bool = False, dtype: torch.dtype | None = None
    ) -> "NearestVoxels":
        """Make the table for a network that has seen `crop` of the grid at `shape`. `Resized` explains `is_exact`."""
        box, sources = [], []
        for axis, (span, size) in enumerate(zip(crop, shape, strict=True)):
            on_grid = grid.nearest_along(axis, dtype) if is_exact else _nearest(grid.shape[axis], grid.scan_shape[axis])
            start, stop = np.searchsorted(on_grid, [span.start, span.stop]).tolist()
            box.append(range(start, stop))
            sources.append(_nearest(size, len(span))[on_grid[start:stop] - span.start])
        return cls(tuple(box), tuple(sources))

    def region_for(self, box: Box, shape: Size) -> Box:
        """Return what `box` of the scan takes from an uncropped grid of `shape`, with a plane around it."""
        along = zip(self.sources, box, shape, strict=True)
        return tuple(range(max(own[span[0]] - 1, 0), min(own[span[-1]] + 2, size)) for own, span, size in along)

    def sources_of(self, box: Box) -> Box:
        """Return the box of the network's voxels from which `box`, which lies within this table's, is taken."""
        along = zip(self.sources, slices_within(box, self.box), strict=True)
        return tuple(range(own[cut][0], own[cut][-1] + 1) for own, cut in along)

    def to_scan(self, block: Block) -> Iterator[Block]:
        """Turn a block on the network's grid into blocks on the scan's."""
        along = zip(self.sources, block.box, strict=True)
        taking = [range(*np.searchsorted(own, [span.start, span.stop]).tolist()) for own, span in along]
        for tile in tiles([len(span) for span in taking], [BLOCK_SIDE] * 3):
            part = box_within(tile, tuple(taking))
            box = box_within(part, self.box)
            classes = block.classes[slices_within(needed := self.sources_of(box), block.box)]
            for axis in (2, 1, 0):  # The last axis goes voxel by voxel, so it comes while there are fewest.
                classes = classes.take(self.sources[axis][slices(part)[axis]] - needed[axis].start, axis)
            yield Block(box, classes)


def background_around(inner: Box, box: Box) -> Iterator[Block]:
    """Yield blocks of background that cover `box`, all but for `inner`, which lies within it and may be empty."""
    for axis, (span, outer) in enumerate(zip(inner, box, strict=True)):
        for side in (range(outer.start, span.start), range(span.stop, outer.stop)):
            beside = (*inner[:axis], side, *box[axis + 1 :])
            for tile in tiles([len(each) for each in beside], [BLOCK_SIDE] * 3):
                yield Block(box_within(tile, beside), np.zeros([len(each) for each in tile], np.uint8))


def _nearest(size: int, new_size: int) -> np.ndarray:
    return torch.nn.functional.interpolate(torch.arange(float(size))[None, None], new_size)[0, 0].long().numpy()
