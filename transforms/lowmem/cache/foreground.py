"""Count and sample the foreground voxels of a label, tile by tile, so that training can centre patches on them."""

import numpy as np

from lowmem.volumes.geometry import Box

POINTS_PER_VALUE = 1000


class ForegroundIndex:
    """The index counts the voxels of each non-zero value, and keeps a uniform sample of their (N, 3) positions."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self.points: dict[int, np.ndarray] = {}
        self._random = np.random.default_rng(0)
        self._changes = 0

    @property
    def roughness(self) -> float:
        """Return the share of labelled voxels that differ from the next one."""
        return self._changes / max(sum(self.counts.values()), 1)

    def add(self, box: Box, values: np.ndarray) -> None:
        indices = np.flatnonzero(values)
        found = values.ravel()[indices]
        self._changes += int(np.count_nonzero(found[1:] != found[:-1]))
        counts, order = np.bincount(found), np.argsort(found, kind="stable")
        ends = np.cumsum(counts)
        for value in np.flatnonzero(counts).tolist():
            new = indices[order[ends[value] - counts[value] : ends[value]]]
            seen = self.counts.get(value, 0)
            self.counts[value] = seen + len(new)
            size = min(POINTS_PER_VALUE, seen + len(new))
            # NumPy's hypergeometric stops at 10⁹; capping what was seen bends the odds by next to nothing.
            from_new = self._random.hypergeometric(len(new), min(seen, 10**9 - 1), size)
            chosen = self._random.choice(new, from_new, replace=False)
            added = np.stack(np.unravel_index(chosen, values.shape), axis=1) + [span.start for span in box]
            kept = self._random.permutation(self.points.get(value, added[:0]))[: size - from_new]
            self.points[value] = np.concatenate([kept, added]).astype(np.int32)
