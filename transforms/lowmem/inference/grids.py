"""Define the grid, which says where a network's voxels lie, how the scan gets there, and how labels come back.

`ModelGrid` in `preprocessing` has only the coordinates. Boxes, clicks and blocks here have the model's axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from lowmem.cache.memo import Memo
from lowmem.devices.placement import CPU
from lowmem.memory.plan import Plan
from lowmem.postprocessing.components import largest_components
from lowmem.postprocessing.decoders import Activation, Decoder
from lowmem.postprocessing.nearest import BLOCK_SIDE, NearestVoxels
from lowmem.postprocessing.restore import Block, cut_into_cells, decode_block, restore, restored_box
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.clicks import Clicks
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.separable import area_taps
from lowmem.sliding_window.blending import BlendedWindows
from lowmem.sliding_window.cells import Cell
from lowmem.sliding_window.loop import SlidingWindow, WindowSource
from lowmem.sliding_window.tiling import TiledWindows
from lowmem.sliding_window.window_plans import Index
from lowmem.volumes.geometry import Box, Geometry, Size, slices, with_span

Blocks = Generator[Block, None, None]


@dataclass(frozen=True)
class Grid(ABC):
    """The `source` is the way from the scan to the network, and `blocks` is the way back."""

    source: WindowSource

    @abstractmethod
    def blocks(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        """Run `loop` on the source, and yield labels on the scan's grid."""


@dataclass(frozen=True)
class SpacingGrid(Grid):
    """This grid has the model's spacing. Logits go back by linear interpolation, and are decoded on the scan."""

    model_grid: ModelGrid
    activation: Activation | None = None  # If there is one, its results are interpolated in place of the logits.

    def blocks(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        window = self.source.plan.window
        return loop.run(
            self.source,
            lambda cell: restore(cell, self.model_grid, window, decoder, self.activation),
            defer_downloads=True,
        )


@dataclass(frozen=True)
class SlicewiseGrid(SpacingGrid):
    """The grid has the scan's own slices along its first axis, so each cell is one slice and goes back by itself."""

    def blocks(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        grid, window = self.model_grid, self.source.plan.window
        one_slice = replace(grid, scan_shape=(1, *grid.scan_shape[1:]), shape=(1, *grid.shape[1:]))

        def restore_slice(cell: Cell) -> Block:
            first = replace(cell, box=with_span(cell.box, 0, range(1)))
            block = restore(first, one_slice, window, decoder, self.activation)
            return Block(with_span(block.box, 0, cell.box[0]), block.classes)

        return loop.run(self.source, restore_slice, defer_downloads=True)


@dataclass(frozen=True)
class MemoisedGrid(Grid):
    """This is a `SpacingGrid` of tiled windows, each of which is run again only if its clicks have changed."""

    model_grid: ModelGrid
    windows: TiledWindows
    clicks: Clicks  # These lie on `model_grid`.
    memo: Memo

    def blocks(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        missing = []
        for index in self.windows:
            if (classes := self.memo.load(self._key(index))) is None:
                missing.append(index)
            else:
                yield Block(restored_box(self.windows.cell_box(index), self.model_grid), classes)
        rest = SpacingGrid(replace(self.source, plan=replace(self.windows, chosen=missing)), self.model_grid)
        with closing(rest.blocks(loop, decoder)) as blocks:
            for index, block in zip(missing, blocks, strict=True):
                self.memo.save(self._key(index), block.classes)
                yield block

    def _key(self, index: Index) -> str:
        return f"{self.windows.cell_box(index)} {self.clicks.within(self.windows.box(index)).distinct()}"


@dataclass(frozen=True)
class NearestGrid(Grid):
    """Logits are decoded on this grid, which has `shape`, and the labels go back by nearest neighbour."""

    shape: Size
    nearest: NearestVoxels
    largest_cc: bool  # Only each label's largest component on this grid is kept.
    label: int = 1  # A network that tells one object from the rest has its object numbered so.

    def blocks(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        with ExitStack() as stack:
            blocks = stack.enter_context(closing(self._decoded(loop, decoder)))
            if self.largest_cc:
                blocks = stack.enter_context(closing(self._largest_components(blocks, loop)))
            for block in blocks:
                numbered = block if self.label == 1 else Block(block.box, block.classes * np.uint8(self.label))
                yield from self.nearest.to_scan(numbered)

    def _decoded(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        """Nothing is interpolated, so blended cells need not share planes, and others drop those that they share."""
        plan = self.source.plan
        if is_blended := isinstance(plan, BlendedWindows):
            plan = replace(plan, shares_planes=False)

        def decode(cell: Cell) -> Block:
            return decode_block(cell if is_blended else cell.without_repeats(plan.region), plan.window, decoder)

        return loop.run(replace(self.source, plan=plan), decode, defer_downloads=True)

    def _largest_components(self, blocks: Iterator[Block], loop: SlidingWindow) -> Blocks:
        filled, geometry, done = (block for block in blocks if block.classes.size), Geometry(self.shape, np.eye(4)), 0
        with (
            closing(file_slabs(filled, geometry, loop.scratch, 0, self.source.plan.region)) as slabs,
            closing(largest_components(slabs, loop.scratch)) as kept,
        ):
            for slab in kept:
                yield Block((*map(range, self.shape[:2]), range(done, done := done + slab.shape[2])), slab)


@dataclass(frozen=True)
class ResizedGrid(Grid):
    """The whole scan is resized to one window, and the logits go back by torch's `area` mode.

    Enlarging by area takes one voxel or the mean of two, which is interpolation. Shrinking is done beforehand.
    """

    scan_shape: Size

    @property
    def shape(self) -> Size:
        """The logits have this shape once they are nowhere finer than the scan."""
        return tuple(map(min, self.source.plan.window, self.scan_shape))

    def scan_to_model(self, axis: int) -> np.ndarray:
        taps = area_taps(range(self.shape[axis]), self.scan_shape[axis])
        return (taps.indices * taps.weights).sum(axis=1)

    def blocks(self, loop: SlidingWindow, decoder: Decoder) -> Blocks:
        (in_ram,) = loop.run(self.source, self._shrink)
        piece = tuple(max(BLOCK_SIDE * own // size, 1) for own, size in zip(self.shape, self.scan_shape, strict=True))
        for box in cut_into_cells(self.shape, piece):
            yield loop.fallback.attempt("while restoring the mask", partial(self._restore, in_ram, box, decoder))

    def _shrink(self, cell: Cell) -> Cell:
        values, (first, second, third) = cell.values, self.shape
        if self.shape != values.shape[1:]:
            values = torch.nn.functional.adaptive_avg_pool3d(values, (first, second, third))
        return Cell(cell.box, values.cpu(), cell.head and cell.head.to(CPU))

    @torch.no_grad()
    def _restore(self, whole: Cell, box: Box, decoder: Decoder, plan: Plan) -> Block:
        device = plan.placement.work
        cell = Cell(box, whole.values[(slice(None), *slices(box))].to(device), whole.head and whole.head.to(device))
        return restore(cell, self, self.shape, decoder)
