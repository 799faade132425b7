"""Where the windows lie and in which order they come. Arithmetic only."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lowmem.volumes.geometry import Box, Size, whole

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
    region: Box  # of the model's grid, that the windows' cells cover
    window: Size
    starts: tuple[list[int], ...]
    axes: tuple[int, ...]  # from the one that changes slowest to the one that changes fastest
    owned: tuple[list[range], ...] | None = None  # if nothing is blended: the planes of each window's cell
    chosen: Sequence[Index] | None = None  # of such windows, which need no neighbours, only these

    @classmethod
    def over(cls, shape: Size, window: Size, overlap: float | Sequence[float]) -> "WindowPlan":
        overlaps = overlap if isinstance(overlap, Sequence) else [overlap] * 3
        return cls._of(whole(shape), window, tuple(map(window_starts, shape, window, overlaps)))

    @classmethod
    def tiling(cls, shape: Size, window: Size, overlap: float) -> "WindowPlan":
        """Each window's cell reaches to the middle of its overlaps. Neighbours share the plane there."""
        plan, owned = cls.over(shape, window, max(overlap, 1e-6)), []
        for starts, size, length in zip(plan.starts, window, shape, strict=True):
            middles = [(before + size - 1 + start) // 2 for before, start in itertools.pairwise(starts)]
            owned.append([range(first, last + 1) for first, last in itertools.pairwise([0, *middles, length - 1])])
        return replace(plan, owned=tuple(owned))

    @classmethod
    def around(cls, region: Box, shape: Size, window: Size, overlap: float) -> "WindowPlan":
        """The fewest windows for `region`, inside the grid where that is large enough. They lie unlike MONAI's."""
        starts = []
        for span, length, size in zip(region, shape, window, strict=True):
            own = [span.start + start for start in window_starts(len(span), size, overlap)]
            inside = [min(max(start, 0), length - size) for start in own]
            starts.append(inside if length > size else window_starts(length, size, overlap))
        return cls._of(region, window, tuple(starts))

    def within(self, region: Box) -> "WindowPlan":
        """Only the windows that touch `region`. They give it the logits that all would."""
        if self.owned:
            return self._owning(region, self.owned)
        along = zip(self.starts, self.window, region, strict=True)
        starts = tuple([each for each in own if span.start - size < each < span.stop] for own, size, span in along)
        return self._of(region, self.window, starts)

    def _owning(self, region: Box, owned: tuple[list[range], ...]) -> "WindowPlan":
        cuts = [
            slice(sum(own[-1] <= span.start for own in cells[:-1]), 1 + sum(own.start < span[-1] for own in cells[1:]))
            for cells, span in zip(owned, region, strict=True)
        ]
        starts = tuple(each[cut] for each, cut in zip(self.starts, cuts, strict=True))
        owned = tuple(each[cut] for each, cut in zip(owned, cuts, strict=True))
        covered = tuple(range(cells[0].start, cells[-1].stop) for cells in owned)
        return replace(self._of(covered, self.window, starts), owned=owned)

    @classmethod
    def _of(cls, region: Box, window: Size, starts: tuple[list[int], ...]) -> "WindowPlan":
        # The overlap that waits for the slowest axis spans the other two, so those should be the short ones.
        axes = sorted(range(3), key=lambda axis: (len(starts[axis]), axis), reverse=True)
        return cls(region, window, starts, tuple(axes))

    def __len__(self) -> int:
        return math.prod(map(len, self.starts)) if self.chosen is None else len(self.chosen)

    def __iter__(self) -> Iterator[Index]:
        if self.chosen is not None:
            return iter(self.chosen)
        every = itertools.product(*(range(len(self.starts[axis])) for axis in self.axes))
        return (tuple(counts[self.axes.index(axis)] for axis in range(3)) for counts in every)

    def own(self, index: Index) -> Box:
        assert self.owned
        return tuple(cells[n] for cells, n in zip(self.owned, index, strict=True))

    def cuts(self, index: Index) -> Iterator[Cut]:
        """From the fastest axis to the slowest."""
        sizes = [size + 1 for size in self.window]
        place: Index = ()  # the window's index along the axes that are already cut
        for axis in () if self.owned else reversed(self.axes):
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
