"""Blend overlapping windows as MONAI's sliding window does, without ever holding more than one of them whole.

A window's cell is its part up to where the next window starts, along each axis. No later window touches it, so each
window finishes exactly one cell. The rest of the window is cut off, one axis after another, and waits in a spill
buffer until the next window along that axis adds it to its own front.

Interpolating between two cells needs a plane of both. So every window gets an empty plane in front, and what is cut
off starts one plane early: the cell's last plane fills the next cell's first.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from lowmem.memory.spill import SpillBuffer
from lowmem.memory.tensor_counter import block_bytes
from lowmem.sliding_window.cells import Cell, view_of
from lowmem.sliding_window.window_plans import Aggregator, Index, WindowPlan, axis_order, window_starts
from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Box, Size, intersection, slices_within, spans, whole, with_span

_WHOLE_BYTES, _GROUP_BYTES = 160 * MIB, 8 * MIB  # Sums that are larger than the first go in groups of the second.

ImportanceMap = Callable[[Size], torch.Tensor]  # It gives the (R, A, S) weights of the voxels of a window of that size.


def nnunet_gaussian(window: Size) -> torch.Tensor:
    """Return nnU-Net's weights. It keeps them in fp16, which flattens them towards the corners."""
    first, second, third = (torch.exp(-32 * ((torch.arange(size) - size // 2) / size) ** 2) for size in window)
    weights = (10 * first[:, None, None] * second[:, None] * third).half().float()
    return weights.clamp_(min=2**-24)  # This is the least that fp16 can hold.


@dataclass(frozen=True)
class _Cut:
    """A cut says what one window exchanges with its neighbours along one axis."""

    axis: int
    received: Index | None  # The window before it left its overlap under this key.
    passed_on: Index | None  # It leaves its own overlap under this key.
    step: int  # The next window starts this many voxels later.
    voxels: int  # The overlap that it leaves has this many voxels.


@dataclass(frozen=True)
class BlendedWindows(WindowPlan):
    """Each voxel gets the weighted mean of all the windows that hold it."""

    importance_map: ImportanceMap = torch.ones
    is_flat: bool = False  # The windows are slices along the first axis, between which nothing is interpolated.

    @classmethod
    def over(
        cls,
        shape: Size,
        window: Size,
        overlap: float | Sequence[float],
        importance_map: ImportanceMap = torch.ones,
        place: Callable[[int, int, float], list[int]] = window_starts,
    ) -> "BlendedWindows":
        overlaps = overlap if isinstance(overlap, Sequence) else [overlap] * 3
        starts = tuple(map(place, shape, window, overlaps))
        return cls(whole(shape), window, starts, axis_order(starts), importance_map)

    @property
    def front_planes(self) -> tuple[int, ...]:
        """A window gets this many empty planes in front, along each axis."""
        return int(not self.is_flat), 1, 1

    def within(self, region: Box) -> "BlendedWindows":
        along = zip(self.starts, self.window, region, strict=True)
        starts = tuple([at for at in starts if span.start - size < at < span.stop] for starts, size, span in along)
        return replace(self, region=region, starts=starts, axes=axis_order(starts))

    def around(self, region: Box, overlap: float) -> "BlendedWindows":
        """Cover `region` with the fewest windows, inside the grid where it is large enough. They lie unlike MONAI's."""
        starts = []
        for span, length, size in zip(region, map(len, self.region), self.window, strict=True):
            centred = [span.start + start for start in window_starts(len(span), size, overlap)]
            inside = [min(max(start, 0), length - size) for start in centred]
            starts.append(inside if length > size else window_starts(length, size, overlap))
        return replace(self, region=region, starts=tuple(starts), axes=axis_order(starts))

    def aggregator(self, device: torch.device, spill: SpillBuffer) -> Aggregator:
        return Blender(self, self.importance_map(self.window).to(device), spill)

    def aggregator_bytes(self, channels: int) -> int:
        """Count the weights and one window's parts. An overlap on its way from the spill buffer is never larger."""
        sides = (size + 2 * front for size, front in zip(self.window, self.front_planes, strict=True))
        return 4 * ((channels + 1) * math.prod(sides) + math.prod(self.window))

    def spilled_bytes(self, channels: int, limit_bytes: float) -> tuple[int, int]:
        held: dict[tuple[Index | None, range], int] = {}
        groups = _channel_groups(channels + 1, self.window)
        now = between = most = 0
        # Along the slowest axis every band of windows is like the one before it, but for the last.
        starts = tuple(along[-5:] if axis == self.axes[0] else along for axis, along in enumerate(self.starts))
        for index in (last_bands := replace(self, starts=starts)):
            cuts = list(_cuts(last_bands, index))
            for group, cut in itertools.product(groups, cuts):
                size = block_bytes(4 * len(group) * cut.voxels)
                if cut.passed_on and now + size <= limit_bytes:
                    held[cut.passed_on, group] = size
                    now += size
            most = max(most, now)
            now -= sum(held.pop((cut.received, group), 0) for cut in cuts for group in groups)
            between = max(between, now)
        return between, most


def _cuts(plan: BlendedWindows, index: Index) -> Iterator[_Cut]:
    """Yield a window's cuts, from the axis that advances fastest to the slowest."""
    sizes = [size + front for size, front in zip(plan.window, plan.front_planes, strict=True)]
    place: Index = ()  # This is the window's index along the axes that are already cut.
    for axis in reversed(plan.axes):
        starts, n = plan.starts[axis], index[axis]
        step = starts[n + 1] - starts[n] if n + 1 < len(starts) else 0
        voxels = math.prod(sizes) // sizes[axis] * (sizes[axis] - step) if step else 0
        if plan.front_planes[axis]:
            yield _Cut(axis, (*place, n - 1) if n else None, (*place, n) if step else None, step, voxels)
            sizes[axis] = step + 1 if step else sizes[axis]
        place += (n,)


def _channel_groups(depth: int, window: Size) -> list[range]:
    """Split the channels of a large window's sums, so that each group is blended while it is in the CPU's cache."""
    channel_bytes = 4 * math.prod(window)
    return spans(depth, depth if depth * channel_bytes <= _WHOLE_BYTES else max(_GROUP_BYTES // channel_bytes, 1))


class Blender:
    """A blender keeps sums of (channels + 1, R, A, S): the weighted logits, and last the weights themselves."""

    def __init__(self, plan: BlendedWindows, weights: torch.Tensor, spill: SpillBuffer) -> None:
        self.plan, self.weights, self.spill = plan, weights, spill
        self._groups: list[range] = []

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        device, cuts, depth = self.weights.device, list(_cuts(self.plan, index)), len(logits) + 1
        logits, window = logits.to(device), self.plan.box(index)
        fronts = zip(window, self.plan.front_planes, strict=True)
        rest = tuple(range(span.start - front, span.stop) for span, front in fronts)
        corner, cut_off = [span.start for span in rest], {}
        for number, cut in enumerate(cuts):
            if cut.passed_on:
                span = rest[cut.axis]
                cut_off[number] = with_span(rest, cut.axis, span[cut.step :])
                rest = with_span(rest, cut.axis, span[: cut.step + 1])
        rest = intersection(rest, self.plan.region)
        cell, self._groups = self.weights.new_empty((depth, *map(len, rest))), _channel_groups(depth, self.plan.window)
        for group in self._groups:
            with ExitStack() as stack:
                # Blending is bound by the speed of memory, so each part is summed up in the place where it will wait.
                parts = [(len(cuts), rest, cell[group.start : group.stop])]
                for number, box in cut_off.items():
                    key, shape = (cuts[number].passed_on, group), (len(group), *map(len, box))
                    parts.append(
                        (number, box, stack.enter_context(self.spill.filling(key, shape, torch.float32, device)))
                    )
                for _, box, sums in parts:
                    self._weigh(logits[group.start : group.stop], window, sums, box)
                for number, cut in enumerate(cuts):
                    if cut.received:
                        later = [(box, sums) for cut_off_at, box, sums in parts if cut_off_at >= number]
                        _add_overlap(self.spill.get((cut.received, group)).to(device), corner, later)
        return Cell(rest, cell[:-1].div_(cell[-1]))

    def finish(self, index: Index) -> None:
        for cut, group in itertools.product(_cuts(self.plan, index), self._groups):
            self.spill.drop((cut.received, group))

    def _weigh(self, logits: torch.Tensor, window: Box, sums: torch.Tensor, box: Box) -> None:
        """Fill `sums`, which cover `box`, with the weighted logits and perhaps the weights, and empty planes with 0."""
        for axis, (span, own) in enumerate(zip(box, window, strict=True)):
            if span and span.start < own.start:
                sums.select(axis + 1, 0).zero_()
        inside = intersection(box, window)
        weights, sums = self.weights[slices_within(inside, window)], view_of(sums, box, inside)
        torch.mul(view_of(logits, window, inside), weights, out=sums[: len(logits)])
        sums[len(logits) :] = weights


def _add_overlap(overlap: torch.Tensor, corner: list[int], parts: list[tuple[Box, torch.Tensor]]) -> None:
    covered = tuple(range(start, start + size) for start, size in zip(corner, overlap.shape[1:], strict=True))
    for box, sums in parts:
        if all(shared := intersection(box, covered)):
            view_of(sums, box, shared).add_(view_of(overlap, covered, shared))
