"""Bring labels back to the scan's grid by nearest neighbour, as some of the stock app's models do.

Boxes here have the model's order of axes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lowmem.postprocessing.restore import Block
from lowmem.preprocessing.grid import ModelGrid
from lowmem.volumes.geometry import Box, Size, slices, tiles

BLOCK_SIDE = 128  # A cube with this many of the scan's voxels a side is restored at once.


@dataclass(frozen=True)
class NearestVoxels:
    """This table says which of the network's voxels each voxel of the scan takes."""

    box: Box  # The network has seen this box of the scan.
    sources: tuple[np.ndarray, ...]  # Along each axis, these are the network's voxels for the voxels of `box`.

    @classmethod
    def of(cls, grid: ModelGrid, crop: Box, shape: Size, is_exact: bool = False) -> "NearestVoxels":
        """Make the table for a network that has seen `crop` of the grid at `shape`. `Resized` explains `is_exact`."""
        box, sources = [], []
        for axis, (span, size) in enumerate(zip(crop, shape, strict=True)):
            on_grid = grid.nearest_along(axis) if is_exact else _nearest(grid.shape[axis], grid.scan_shape[axis])
            start, stop = np.searchsorted(on_grid, [span.start, span.stop]).tolist()
            box.append(range(start, stop))
            sources.append(_nearest(size, len(span))[on_grid[start:stop] - span.start])
        return cls(tuple(box), tuple(sources))

    def region_for(self, box: Box, shape: Size) -> Box:
        """Return what `box` of the scan takes from an uncropped grid of `shape`, with a plane around it."""
        along = zip(self.sources, box, shape, strict=True)
        return tuple(range(max(own[span[0]] - 1, 0), min(own[span[-1]] + 2, size)) for own, span, size in along)

    def to_scan(self, block: Block) -> Iterator[Block]:
        """Turn a block on the network's grid into blocks on the scan's."""
        along = zip(self.sources, block.box, strict=True)
        taking = [range(*np.searchsorted(own, [span.start, span.stop]).tolist()) for own, span in along]
        for tile in tiles([len(span) for span in taking], [BLOCK_SIDE] * 3):
            part, classes = slices(tuple(map(range.__getitem__, taking, slices(tile)))), block.classes
            for axis, cut in enumerate(part):
                classes = classes.take(self.sources[axis][cut] - block.box[axis].start, axis)
            yield Block(tuple(map(range.__getitem__, self.box, part)), classes)


def _nearest(size: int, new_size: int) -> np.ndarray:
    return torch.nn.functional.interpolate(torch.arange(float(size))[None, None], new_size)[0, 0].long().numpy()
