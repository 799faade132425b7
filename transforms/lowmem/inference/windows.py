"""Where the windows lie and in which order they come. Arithmetic only."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lowmem.volumes.geometry import Box, Size

Index = tuple[int, ...]  # of a window, along R, A and S


def window_starts(length: int, window: int, overlap: float) -> list[int]:
    """As in MONAI: even steps, the last window moved back inside, and a short axis padded on both sides."""
    if length <= window:
        return [-((window - length) // 2)]
    return [*range(0, length - window, max(int(window * (1 - overlap)), 1)), length - window]


@dataclass(frozen=True)
class WindowPlan:
    shape: Size  # of the model's grid
    window: Size
    starts: tuple[list[int], ...]
    axes: tuple[int, ...]  # from the one that changes slowest to the one that changes fastest

    @classmethod
    def over(cls, shape: Size, window: Size, overlap: float) -> "WindowPlan":
        starts = tuple(window_starts(length, size, overlap) for length, size in zip(shape, window, strict=True))
        # The overlap that waits for the slowest axis spans the other two, so those should be the short ones.
        axes = sorted(range(3), key=lambda axis: (len(starts[axis]), axis), reverse=True)
        return cls(shape, window, starts, tuple(axes))

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def __iter__(self) -> Iterator[Index]:
        for counts in itertools.product(*(range(len(self.starts[axis])) for axis in self.axes)):
            yield tuple(counts[self.axes.index(axis)] for axis in range(3))

    def box(self, index: Index) -> Box:
        return tuple(
            range(starts[n], starts[n] + size) for starts, n, size in zip(self.starts, index, self.window, strict=True)
        )
