"""Blend overlapping windows without ever holding more than one of them whole.

A window's *cell* is its part up to where the next window starts, along each axis. No later window
touches it, so each window finishes exactly one cell. The rest of the window is cut off, one axis
after another, and shelved until the next window along that axis adds it to its own front.

Interpolating between two cells needs a plane of both. So every window gets an empty plane in
front, and what is cut off starts one plane early: the cell's last plane fills the next cell's first.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from lowmem.memory.spill import SpillBuffer
from lowmem.memory.tensor_counter import block_bytes
from lowmem.sliding_window.window_plans import Index, WindowPlan
from lowmem.volumes.geometry import Box, Size, common_part, slices_within, with_span


@dataclass(frozen=True)
class Cell:
    """Finished logits, or a head's input, as (channels, R, A, S)."""

    box: Box  # on the model's grid; includes the last plane of the cells before it
    logits: torch.Tensor

    def without_repeats(self, region: Box) -> "Cell":
        """Without its last planes, where they come again in the next cells of `region`."""
        own = tuple(span[:-1] if span.stop < outer.stop else span for span, outer in zip(self.box, region, strict=True))
        return Cell(own, _part(self.logits, self.box, own))


class Cutter:
    """In a `Blender`'s place, for a plan whose windows each own their cell."""

    def __init__(self, plan: WindowPlan, device: torch.device) -> None:
        self._plan = plan
        self._device = device

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        own = self._plan.own(index)
        return Cell(own, _part(logits, self._plan.box(index), own).to(self._device, torch.float32))

    def finish(self, index: Index) -> None:
        """Nothing waits for a later window."""


class Blender:
    """Gives the logits of MONAI's sliding window. Windows must come in the plan's order.

    All that lasts from one window to the next is on the shelf. Until a window is `finish`ed it can
    be added again, also to another blender on another device.
    """

    def __init__(self, plan: WindowPlan, weights: torch.Tensor, spill: SpillBuffer) -> None:
        self._plan = plan
        self._spill = spill
        self._weights = weights

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        """Take a window's (channels, R, A, S) logits and return its cell."""
        device, cuts = self._weights.device, list(self._plan.cuts(index))
        logits, window = logits.to(device), self._plan.box(index)
        rest = tuple(range(span.start - 1, span.stop) for span in window)
        corner = [span.start for span in rest]
        with ExitStack() as stack:
            # Blending is bound by the speed of memory, so each part is summed up in the place where it will wait.
            parts: list[tuple[int, Box, torch.Tensor]] = []
            for number, cut in enumerate(cuts):
                if cut.passed_on:
                    span = rest[cut.axis]
                    box, rest = (with_span(rest, cut.axis, part) for part in (span[cut.step :], span[: cut.step + 1]))
                    place = self._spill.filling(cut.passed_on, _shape(logits, box), torch.float32, device)
                    parts.append((number, box, stack.enter_context(place)))
            rest = common_part(rest, self._plan.region)
            cell = self._weights.new_empty(_shape(logits, rest))
            parts.append((len(cuts), rest, cell))

            for _, box, sums in parts:
                self._weigh(logits, window, sums, box)
            for number, cut in enumerate(cuts):
                if cut.received:
                    later = [(box, sums) for cut_off_at, box, sums in parts if cut_off_at >= number]
                    _add_overlap(self._spill.get(cut.received).to(device), corner, later)
        return Cell(rest, cell[:-1].div_(cell[-1]))

    def _weigh(self, logits: torch.Tensor, window: Box, sums: torch.Tensor, box: Box) -> None:
        for axis, (span, own) in enumerate(zip(box, window, strict=True)):
            if span and span.start < own.start:
                sums.select(axis + 1, 0).zero_()
        inside = common_part(box, window)
        weights, sums = self._weights[slices_within(inside, window)], _part(sums, box, inside)
        torch.mul(_part(logits, window, inside), weights, out=sums[:-1])
        sums[-1] = weights

    def finish(self, index: Index) -> None:
        for cut in self._plan.cuts(index):
            self._spill.drop(cut.received)


def _shape(logits: torch.Tensor, box: Box) -> Size:
    """The weighted sums of the channels, and last the sum of the weights."""
    return (len(logits) + 1, *map(len, box))


def _part(values: torch.Tensor, box: Box, part: Box) -> torch.Tensor:
    return values[(slice(None), *slices_within(part, box))]


def _add_overlap(overlap: torch.Tensor, corner: list[int], parts: list[tuple[Box, torch.Tensor]]) -> None:
    covered = tuple(range(start, start + size) for start, size in zip(corner, overlap.shape[1:], strict=True))
    for box, sums in parts:
        if all(shared := common_part(box, covered)):
            _part(sums, box, shared).add_(_part(overlap, covered, shared))


def blender_bytes(window: Size, channels: int) -> int:
    """Its weights, and the parts of one window. An overlap on its way from the shelf is never larger."""
    return 4 * ((channels + 1) * math.prod(size + 2 for size in window) + math.prod(window))


def spilled_bytes(plan: WindowPlan, channels: int, limit_bytes: float) -> tuple[int, int]:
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


def host_spill_bytes(plan: WindowPlan, channels: int) -> int:
    """What a shelf takes of RAM and disk together. A free slot only serves overlap of about its own size."""
    return math.ceil(1.5 * spilled_bytes(plan, channels, math.inf)[1])
