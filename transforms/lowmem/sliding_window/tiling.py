"""Join windows without blending: each voxel takes the output of the window in which it lies most centrally."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowmem.memory.spill import SpillBuffer
from lowmem.sliding_window.cells import Cell, view_of
from lowmem.sliding_window.window_plans import Aggregator, Index, WindowPlan, axis_order, window_starts
from lowmem.volumes.geometry import Box, Size, whole


@dataclass(frozen=True)
class TiledWindows(WindowPlan):
    """Each window's cell reaches to the middle of its overlaps, and depends on no other window."""

    keeps_order = False  # Cells that an earlier Run has stored come first.

    cells: tuple[list[range], ...]  # These are the planes of the cells along each axis. Neighbours share one.
    chosen: Sequence[Index] | None = None  # If this is given, only these windows are run.

    @classmethod
    def over(cls, shape: Size, window: Size, overlap: float) -> "TiledWindows":
        starts = tuple(window_starts(*along, max(overlap, 1e-6)) for along in zip(shape, window, strict=True))
        cells = []
        for along, size, length in zip(starts, window, shape, strict=True):
            middles = [(before + size - 1 + start) // 2 for before, start in itertools.pairwise(along)]
            cells.append([range(first, last + 1) for first, last in itertools.pairwise([0, *middles, length - 1])])
        return cls(whole(shape), window, starts, axis_order(starts), tuple(cells))

    def __len__(self) -> int:
        return super().__len__() if self.chosen is None else len(self.chosen)

    def __iter__(self) -> Iterator[Index]:
        return super().__iter__() if self.chosen is None else iter(self.chosen)

    def cell_box(self, index: Index) -> Box:
        return tuple(along[n] for along, n in zip(self.cells, index, strict=True))

    def within(self, region: Box) -> "TiledWindows":
        starts, cells = [], []
        for all_starts, all_cells, span in zip(self.starts, self.cells, region, strict=True):
            first = sum(cell[-1] <= span.start for cell in all_cells[:-1])
            stop = 1 + sum(cell.start < span[-1] for cell in all_cells[1:])
            starts.append(all_starts[first:stop])
            cells.append(all_cells[first:stop])
        covered = tuple(range(along[0].start, along[-1].stop) for along in cells)
        return TiledWindows(covered, self.window, tuple(starts), axis_order(starts), tuple(cells))

    def aggregator(self, device: torch.device, spill: SpillBuffer) -> Aggregator:
        return _Cropper(self, device)

    def aggregator_bytes(self, channels: int) -> int:
        return 4 * channels * math.prod(self.window)


@dataclass(frozen=True)
class _Cropper:
    plan: TiledWindows
    device: torch.device

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        box = self.plan.cell_box(index)
        return Cell(box, view_of(logits, self.plan.box(index), box).to(self.device, torch.float32))

    def finish(self, index: Index) -> None:
        """Nothing waits for a later window."""
