"""Where each value of a label lies, gathered tile by tile."""

import numpy as np

from lowmem.volumes.geometry import Box

POINTS_PER_VALUE = 1000


class ForegroundIndex:
    """Counts the voxels of each non-zero value and keeps a uniform sample of their positions."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self.points: dict[int, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def add(self, box: Box, values: np.ndarray) -> None:
        places = np.flatnonzero(values)
        found = values.ravel()[places]
        for value in np.flatnonzero(np.bincount(found)).tolist():
            new = places[found == value]
            seen = self.counts.get(value, 0)
            self.counts[value] = seen + len(new)
            size = min(POINTS_PER_VALUE, seen + len(new))
            # NumPy's hypergeometric stops at 10⁹; capping what was seen bends the odds by next to nothing.
            from_new = self._random.hypergeometric(len(new), min(seen, 10**9 - 1), size)
            chosen = self._random.choice(new, from_new, replace=False)
            added = np.stack(np.unravel_index(chosen, values.shape), axis=1) + [span.start for span in box]
            kept = self._random.permutation(self.points.get(value, added[:0]))[: size - from_new]
            self.points[value] = np.concatenate([kept, added]).astype(np.int32)
