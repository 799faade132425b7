"""Blend overlapping windows without ever holding more than one of them whole.

A window's *cell* is its part up to where the next window starts, along each axis. No later window
touches it, so each window finishes exactly one cell. The rest of the window is cut off, one axis
after another, and shelved until the next window along that axis adds it to its own front.

Interpolating between two cells needs a plane of both. So every window gets an empty plane in
front, and what is cut off starts one plane early: the cell's last plane fills the next cell's first.
"""

import math
from dataclasses import dataclass, replace

import torch

from lowmem.inference.windows import Index, WindowPlan
from lowmem.memory.ledger import block_bytes
from lowmem.memory.shelf import Shelf
from lowmem.volumes.geometry import Box, Size, common_part, slices_within


@dataclass(frozen=True)
class Cell:
    """Finished logits, or a head's input, as (channels, R, A, S)."""

    box: Box  # on the model's grid; includes the last plane of the cells before it
    logits: torch.Tensor


class Blender:
    """Gives the logits of MONAI's sliding window. Windows must come in the plan's order.

    All that lasts from one window to the next is on the shelf. Until a window is `finish`ed it can
    be added again, also to another blender on another device.
    """

    def __init__(self, plan: WindowPlan, channels: int, weights: torch.Tensor, shelf: Shelf) -> None:
        self._plan = plan
        self._shelf = shelf
        self._weights = weights
        # The weighted sums of the channels, and last the sum of the weights.
        self._sums = weights.new_empty((channels + 1, *(size + 1 for size in plan.window)))

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        """Take a window's (channels, R, A, S) logits and return its cell, which the next call overwrites."""
        sums = self._sums
        for axis in range(3):
            sums.select(axis + 1, 0).zero_()
        torch.mul(logits.to(sums.device), self._weights, out=sums[:-1, 1:, 1:, 1:])
        sums[-1, 1:, 1:, 1:] = self._weights

        for cut in self._plan.cuts(index):
            dim = cut.axis + 1
            if cut.received:
                _add_to_front(sums, dim, self._shelf.get(cut.received))
            if cut.passed_on:
                self._shelf.put(cut.passed_on, sums.narrow(dim, cut.step, sums.shape[dim] - cut.step))
                sums = sums.narrow(dim, 0, cut.step + 1)

        sides = zip(self._plan.box(index), sums.shape[1:], strict=True)
        held = tuple(range(span.start - 1, span.start - 1 + size) for span, size in sides)
        box = common_part(held, self._plan.region)
        sums = sums[(slice(None), *slices_within(box, held))]
        return Cell(box, sums[:-1].div_(sums[-1]))

    def finish(self, index: Index) -> None:
        for cut in self._plan.cuts(index):
            self._shelf.drop(cut.received)


def _add_to_front(sums: torch.Tensor, dim: int, overlap: torch.Tensor) -> None:
    sums.narrow(dim, 0, overlap.shape[dim]).add_(overlap.to(sums.device))


def blender_bytes(window: Size, channels: int) -> int:
    """Its sums and weights. An overlap on its way to or from the shelf is never larger."""
    return 4 * ((channels + 1) * math.prod(size + 1 for size in window) + math.prod(window))


def shelved_bytes(plan: WindowPlan, channels: int, limit_bytes: float) -> tuple[int, int]:
    """The most that a shelf with this limit holds between two windows, and while one is added."""
    held: dict[Index | None, int] = {}
    now = between = most = 0
    # Along the slowest axis every band is like the one before it, but for the last.
    starts = tuple(each[-5:] if axis == plan.axes[0] else each for axis, each in enumerate(plan.starts))
    plan = replace(plan, starts=starts)
    for index in plan:
        cuts = list(plan.cuts(index))
        for cut in cuts:
            size = block_bytes(4 * (channels + 1) * cut.voxels)
            if cut.passed_on and now + size <= limit_bytes:
                held[cut.passed_on] = size
                now += size
        most = max(most, now)
        now -= sum(held.pop(cut.received, 0) for cut in cuts)
        between = max(between, now)
    return between, most


def host_shelf_bytes(plan: WindowPlan, channels: int) -> int:
    """What a shelf takes of RAM and disk together. A free slot only serves overlap of about its own size."""
    return math.ceil(1.5 * shelved_bytes(plan, channels, math.inf)[1])
