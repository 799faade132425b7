"""Define the window plan, which says where the windows lie, in which order they come and how they are joined."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from lowmem.memory.spill import SpillBuffer
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import Box, Size

Index = tuple[int, ...]  # A window's number along R, A and S.


def window_starts(length: int, window: int, overlap: float) -> list[int]:
    """Place windows along an axis as MONAI does: in even steps, with the last moved back and a short axis padded."""
    if length <= window:
        return [-((window - length) // 2)]
    return [*range(0, length - window, max(int(window * (1 - overlap)), 1)), length - window]


def spread_starts(length: int, window: int, overlap: float) -> list[int]:
    """Place windows along an axis as nnU-Net does: the fewest that have this overlap, evenly spread."""
    if length <= window:
        return window_starts(length, window, overlap)
    last = length - window
    steps = min(math.ceil(last / (window * max(round(1 - overlap, 12), 1e-12))), last)
    return [round(last / steps * number) for number in range(steps + 1)]


def starts_around(span: range, length: int, window: int, overlap: float) -> list[int]:
    """Spread the fewest windows evenly over `span` of an axis. They stay within the axis, if that is long enough."""
    if length <= window:
        return window_starts(length, window, overlap)
    return [min(max(span.start + start, 0), length - window) for start in spread_starts(len(span), window, overlap)]


def axis_order(starts: Sequence[list[int]]) -> tuple[int, ...]:
    """Put the longest axis first, because the overlap that waits for the slowest axis spans the other two."""
    return tuple(sorted(range(3), key=lambda axis: (len(starts[axis]), axis), reverse=True))


class Aggregator(Protocol):
    """An aggregator joins the outputs of windows, which come in the plan's order, into cells."""

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        """Take a window's (channels, R, A, S) output and return its cell.

        It may overwrite the output. With a fresh one, this can be repeated until `finish`.
        """

    def finish(self, index: Index) -> None:
        """Free what only this window needed."""


@dataclass(frozen=True)
class WindowPlan(ABC):
    """A plan is arithmetic alone, so its memory can be worked out before any voxel is read."""

    keeps_order: ClassVar[bool] = True  # A Run's cells always come in the plan's order.

    region: Box  # The cells cover this part of the model's grid.
    window: Size
    starts: tuple[list[int], ...]  # The windows start at these voxels along each axis.
    axes: tuple[int, ...]  # The first of these axes advances slowest.

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def __iter__(self) -> Iterator[Index]:
        numbers = itertools.product(*(range(len(self.starts[axis])) for axis in self.axes))
        return (tuple(counts[self.axes.index(axis)] for axis in range(3)) for counts in numbers)

    def box(self, index: Index) -> Box:
        along = zip(self.starts, index, self.window, strict=True)
        return tuple(range(starts[n], starts[n] + size) for starts, n, size in along)

    @abstractmethod
    def within(self, region: Box) -> "WindowPlan":
        """Keep only the windows that `region` needs. They give it the logits that all windows would."""

    @abstractmethod
    def aggregator(self, device: torch.device, spill: SpillBuffer) -> Aggregator:
        """Make an aggregator on `device`. It keeps its state in `spill`, so that one on another device can go on."""

    @abstractmethod
    def aggregator_bytes(self, channels: int) -> int:
        """Return the memory that the aggregator takes for one window."""

    def spilled_bytes(self, channels: int, limit_bytes: float) -> tuple[int, int]:
        """Return the most that a spill buffer with this limit holds between two windows, and while one is added."""
        return 0, 0
