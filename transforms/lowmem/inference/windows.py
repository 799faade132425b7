"""Where the windows lie and in which order they come. Arithmetic only."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowmem.volumes.geometry import Box, Size

Index = tuple[int, ...]  # of a window, along R, A and S


def window_starts(length: int, window: int, overlap: float) -> list[int]:
    """As in MONAI: even steps, the last window moved back inside, and a short axis padded on both sides."""
    if length <= window:
        return [-((window - length) // 2)]
    return [*range(0, length - window, max(int(window * (1 - overlap)), 1)), length - window]


@dataclass(frozen=True)
class Cut:
    """What one window exchanges with its neighbours along one axis. `blending` explains the scheme."""

    axis: int
    received: Index | None  # the key of the overlap that the window before it left
    passed_on: Index | None  # the key of the overlap that it leaves
    step: int  # to the next window
    voxels: int  # that it leaves


@dataclass(frozen=True)
class WindowPlan:
    shape: Size  # of the model's grid
    window: Size
    starts: tuple[list[int], ...]
    axes: tuple[int, ...]  # from the one that changes slowest to the one that changes fastest

    @classmethod
    def over(cls, shape: Size, window: Size, overlap: float | Sequence[float]) -> "WindowPlan":
        overlaps = overlap if isinstance(overlap, Sequence) else [overlap] * 3
        starts = tuple(map(window_starts, shape, window, overlaps))
        # The overlap that waits for the slowest axis spans the other two, so those should be the short ones.
        axes = sorted(range(3), key=lambda axis: (len(starts[axis]), axis), reverse=True)
        return cls(shape, window, starts, tuple(axes))

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def __iter__(self) -> Iterator[Index]:
        for counts in itertools.product(*(range(len(self.starts[axis])) for axis in self.axes)):
            yield tuple(counts[self.axes.index(axis)] for axis in range(3))

    def cuts(self, index: Index) -> Iterator[Cut]:
        """From the fastest axis to the slowest."""
        sizes = [size + 1 for size in self.window]
        place: Index = ()  # the window's index along the axes that are already cut
        for axis in reversed(self.axes):
            starts, n = self.starts[axis], index[axis]
            step = starts[n + 1] - starts[n] if n + 1 < len(starts) else 0
            voxels = math.prod(sizes) // sizes[axis] * (sizes[axis] - step) if step else 0
            yield Cut(axis, (*place, n - 1) if n else None, (*place, n) if step else None, step, voxels)
            sizes[axis] = step + 1 if step else sizes[axis]
            place += (n,)

    def box(self, index: Index) -> Box:
        return tuple(
            range(starts[n], starts[n] + size) for starts, n, size in zip(self.starts, index, self.window, strict=True)
        )
