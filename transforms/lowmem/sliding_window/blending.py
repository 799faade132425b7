"""Blend overlapping windows as MONAI's sliding window does, without ever holding more than one of them whole.

A window's cell is its part up to where the next window starts, along each axis. No later window touches it, so each
window finishes exactly one cell. The rest of the window is cut off, one axis after another, and waits in a spill
buffer until the next window along that axis adds it to its own front.

Interpolating between two cells needs a plane of both. So every window gets an empty plane in front, and what is cut
off starts one plane early: the cell's last plane fills the next cell's first.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lowmem.devices.transfers import upload
from lowmem.memory.spill import SpillBuffer
from lowmem.memory.tensor_counter import block_bytes
from lowmem.sliding_window.cells import Cell, view_of
from lowmem.sliding_window.window_plans import Aggregator, Index, WindowPlan, axis_order, window_starts
from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Box, Size, intersection, slices_within, whole, with_span

_WHOLE_BYTES, _SLAB_BYTES = 160 * MIB, 8 * MIB  # A window that is larger than the first goes in slabs of the second.

ImportanceMap = Callable[[Size], torch.Tensor]  # It gives the (R, A, S) weights of the voxels of a window of that size.


def nnunet_gaussian(window: Size) -> torch.Tensor:
    """Return nnU-Net's weights. It keeps them in fp16, which flattens them towards the corners."""
    first, second, third = (torch.exp(-32 * ((torch.arange(size) - size // 2) / size) ** 2) for size in window)
    weights = (10 * first[:, None, None] * second[:, None] * third).half().float()
    return weights.clamp_(min=2**-24)  # This is the least that fp16 can hold.


class _Key(NamedTuple):
    """An overlap waits in the spill buffer under this key."""

    place: Index  # The window that has left it has this index along the axes that it had cut by then.
    slab: int = 0


@dataclass(frozen=True)
class _Parts:
    """These are the boxes of a window's cell, and of the overlaps that it exchanges with its neighbours."""

    cell: Box
    received: list[tuple[_Key, Box]]
    passed_on: list[tuple[_Key, Box]]

    def within(self, planes: range, slab: int) -> "_Parts":
        """Keep what lies in these planes along the first axis, which make up `slab`."""

        def inside(box: Box) -> Box:
            return intersection(box, with_span(box, 0, planes))

        def pieces(overlaps: list[tuple[_Key, Box]]) -> list[tuple[_Key, Box]]:
            return [(_Key(key.place, slab), piece) for key, box in overlaps if all(piece := inside(box))]

        return _Parts(inside(self.cell), pieces(self.received), pieces(self.passed_on))


@dataclass(frozen=True)
class BlendedWindows(WindowPlan):
    """Each voxel gets the weighted mean of all the windows that hold it."""

    importance_map: ImportanceMap = torch.ones
    is_flat: bool = False  # The windows are slices along the first axis, between which nothing is interpolated.
    shares_planes: bool = True  # Without this, cells do not overlap, and may be made in the place of the logits.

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
        return (int(not self.is_flat), 1, 1) if self.shares_planes else (0, 0, 0)

    def within(self, region: Box) -> "BlendedWindows":
        along = zip(self.starts, self.window, region, strict=True)
        starts = tuple([at for at in starts if span.start - size < at < span.stop] for starts, size, span in along)
        return replace(self, region=region, starts=starts, axes=axis_order(starts))

    def aggregator(self, device: torch.device, spill: SpillBuffer) -> Aggregator:
        return Blender(self, self.importance_map(self.window).to(device), spill)

    def aggregator_bytes(self, channels: int) -> int:
        """Count the weights and one window's parts. An overlap on its way from the spill buffer is never larger."""
        sides = (size + 2 * front for size, front in zip(self.window, self.front_planes, strict=True))
        return 4 * (channels * math.prod(sides) + 2 * math.prod(self.window))

    def spilled_bytes(self, channels: int, limit_bytes: float) -> tuple[int, int]:
        held: dict[_Key, int] = {}
        now = between = most = 0
        # Along the slowest axis every band of windows is like the one before it, but for the last.
        starts = tuple(along[-5:] if axis == self.axes[0] else along for axis, along in enumerate(self.starts))
        for index in (last_bands := replace(self, starts=starts)):
            slabs = list(_slabs(last_bands, index, channels))
            for key, box in (overlap for slab in slabs for overlap in slab.passed_on):
                if now + (size := block_bytes(4 * channels * math.prod(map(len, box)))) <= limit_bytes:
                    held[key] = size
                    now += size
            most = max(most, now)
            now -= sum(held.pop(key, 0) for slab in slabs for key, _ in slab.received)
            between = max(between, now)
        return between, most


def _cut(plan: BlendedWindows, index: Index) -> _Parts:
    """Cut a window along one axis after another, from the one that advances fastest to the slowest."""
    fronts, received, passed_on = plan.front_planes, [], []
    rest = tuple(range(span.start - front, span.stop) for span, front in zip(plan.box(index), fronts, strict=True))
    place: Index = ()  # This is the window's index along the axes that are already cut.
    for axis in reversed(plan.axes):
        starts, n, span = plan.starts[axis], index[axis], rest[axis]
        if n:
            shared = range(span.start, starts[n - 1] + plan.window[axis])
            received.append((_Key((*place, n - 1)), with_span(rest, axis, shared)))
        if n + 1 < len(starts):
            passed_on.append((_Key((*place, n)), with_span(rest, axis, range(starts[n + 1] - fronts[axis], span.stop))))
            rest = with_span(rest, axis, range(span.start, starts[n + 1]))
        place += (n,)
    return _Parts(intersection(rest, plan.region), received, passed_on)


def _slabs(plan: BlendedWindows, index: Index, channels: int) -> Iterator[_Parts]:
    """Split a large window along its first axis, so that each slab is blended while it is in the CPU's cache.

    The slabs lie at fixed planes of the grid, so a window gets its overlap in the pieces in which that was left.
    """
    parts, span, plane_bytes = _cut(plan, index), plan.box(index)[0], 4 * channels * math.prod(plan.window[1:])
    if plane_bytes * len(span) <= _WHOLE_BYTES:
        yield parts.within(range(span.start - 1, span.stop), 0)
        return
    thickness = max(_SLAB_BYTES // plane_bytes, 1)
    for start in range((span.start - 1) // thickness * thickness, span.stop, thickness):
        yield parts.within(range(start, start + thickness), start)


class Blender:
    """A blender divides each window's weights by those of all windows beforehand, so its sums are the means."""

    def __init__(self, plan: BlendedWindows, importance: torch.Tensor, spill: SpillBuffer) -> None:
        self.plan, self.importance, self.spill = plan, importance, spill
        self._channels = 0
        self._has_channels_last = False

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        device, window, box = self.importance.device, self.plan.box(index), _cut(self.plan, index).cell
        logits, weights, self._channels = logits.to(device), self._weights(index), len(logits)
        if is_dense := all(logits.stride()):  # An output that is the same everywhere may be an expanded view.
            self._has_channels_last = logits.stride(0) < logits.stride(-1)
        # On a CPU, getting fresh memory for the cell would take as long as the blending.
        if logits.is_cpu and logits.dtype == torch.float32 and is_dense and not self.plan.shares_planes:
            cell = view_of(logits, window, box)
        else:
            cell = _channels_first(weights.new_empty(self._stored_shape(box)))
        for slab in _slabs(self.plan, index, len(logits)):
            with ExitStack() as stack:
                # Blending is bound by the speed of memory, so each part is summed up in the place where it will wait.
                parts = [(len(index), slab.cell, view_of(cell, box, slab.cell))] if all(slab.cell) else []
                for key, part in slab.passed_on:
                    place = self.spill.filling(key, self._stored_shape(part), torch.float32, device)
                    parts.append((len(key.place), part, _channels_first(stack.enter_context(place))))
                for _, part, sums in parts:
                    _weigh(logits, weights, window, sums, part)
                for key, part in slab.received:
                    # What was cut off earlier has a plane in common with it, which must get it only once.
                    later = [(box, sums) for cuts, box, sums in parts if cuts >= len(key.place)]
                    _add_overlap(_channels_first(upload(self.spill.get(key), device)), part, later)
        return Cell(box, cell)

    def finish(self, index: Index) -> None:
        for slab in _slabs(self.plan, index, self._channels):
            for key, _ in slab.received:
                self.spill.drop(key)

    def _weights(self, index: Index) -> torch.Tensor:
        """Return the window's share of each of its voxels. The windows form a grid, so they are summed axis by axis."""
        total = self.importance
        for axis, (starts, n, size) in enumerate(zip(self.plan.starts, index, self.plan.window, strict=True)):
            single, total = total, total.clone()
            for shift in (start - starts[n] for start in starts if 0 < abs(start - starts[n]) < size):
                shared = size - abs(shift)
                total.narrow(axis, max(shift, 0), shared).add_(single.narrow(axis, max(-shift, 0), shared))
        return torch.div(self.importance, total, out=total)

    def _stored_shape(self, box: Box) -> tuple[int, ...]:
        """Sums have the layout of the network's output. Their shape shows it, since a fallback may change it."""
        first, last = (1, self._channels) if self._has_channels_last else (self._channels, 1)
        return first, *map(len, box), last


def _channels_first(stored: torch.Tensor) -> torch.Tensor:
    """View (channels, R, A, S, 1) or (1, R, A, S, channels) sums as (channels, R, A, S)."""
    return stored.movedim(-1, 1).flatten(0, 1)


def _weigh(logits: torch.Tensor, weights: torch.Tensor, window: Box, sums: torch.Tensor, box: Box) -> None:
    """Fill `sums`, which cover `box`, with the weighted logits, and the planes in front of the window with 0."""
    if all(inside := intersection(box, window)):
        own = weights[slices_within(inside, window)]
        torch.mul(view_of(logits, window, inside), own, out=view_of(sums, box, inside))
    for axis, (span, within) in enumerate(zip(box, window, strict=True)):
        if span.start < within.start:
            sums.select(axis + 1, 0).zero_()


def _add_overlap(overlap: torch.Tensor, covered: Box, parts: list[tuple[Box, torch.Tensor]]) -> None:
    for box, sums in parts:
        if all(shared := intersection(box, covered)):
            view_of(sums, box, shared).add_(view_of(overlap, covered, shared))
