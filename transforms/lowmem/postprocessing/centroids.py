"""Find the centre of each label while the mask passes on its way to the file."""

from collections.abc import Iterable, Iterator

import numpy as np

from lowmem.postprocessing.runs import run_bounds
from lowmem.volumes.geometry import Size

_CLASSES = 256


class Centroids:
    def __init__(self) -> None:
        self._sums = np.zeros((4, _CLASSES))  # Each class has its sums of I, J and K, and its count.
        self._slices = 0

    def watching(self, slabs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Pass consecutive (I, J, thickness) uint8 slabs through."""
        for slab in slabs:
            for index, plane in enumerate(slab.T if slab.max() else (), start=self._slices):
                self._add(plane, index)
            self._slices += slab.shape[2]
            yield slab

    def by_class(self, fewest_voxels: int = 1) -> dict[int, Size]:
        """Return the mean (I, J, K) of each class with enough voxels, rounded down as in the stock app."""
        *places, counts = self._sums.astype(np.int64)
        present = [number for number in np.flatnonzero(counts >= fewest_voxels).tolist() if number]
        return {number: tuple(int(sums[number] // counts[number]) for sums in places) for number in present}

    def _add(self, plane: np.ndarray, index: int) -> None:
        flat, columns = plane.ravel(), plane.shape[1]
        bounds = run_bounds(flat, columns)
        starts, lengths = bounds[:-1], np.diff(bounds).astype(float)
        classes, rows = flat[starts].astype(np.intp), starts // columns
        counts = np.bincount(classes, lengths, _CLASSES)
        self._sums[0] += np.bincount(classes, lengths * (starts - rows * columns + (lengths - 1) / 2), _CLASSES)
        self._sums[1] += np.bincount(classes, lengths * rows, _CLASSES)
        self._sums[2] += counts * index
        self._sums[3] += counts
