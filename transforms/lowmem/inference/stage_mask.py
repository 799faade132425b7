"""Take from the mask of a pipeline's stage what the next stage needs: a box, centres, or clicks in each slice."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from lowmem.postprocessing.bounds import Bounds
from lowmem.postprocessing.centroids import Centroids
from lowmem.preprocessing.orientation import Orientation
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import Box, whole

FEWEST_FOR_A_CENTRE = 1000  # A label with fewer voxels counts as a speck.
_FEWEST_IN_A_SLICE = 10
_VOXELS_A_CLICK, _MOST_MORE_CLICKS = 1000, 10


class StageMask:
    """The mask's file is read a slice at a time. Its values stand for `names`, and all results are in RAS order."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.names = names
        self._mask = open_volume(path)
        self._orientation = Orientation.of(self._mask.geometry, "file")

    def bounds(self) -> Box | None:
        """Return the bounding box of all labels, or None if the mask is empty."""
        bounds = Bounds(shape := self._mask.geometry.shape)
        for number, plane in enumerate(self._slices()):
            bounds.add((*whole(shape[:2]), range(number, number + 1)), plane[..., None])
        box = bounds.box()
        return box and self._orientation.box_to_ras(box)

    def centres(self) -> dict[str, np.ndarray]:
        """Return the centre of each label that is no mere speck."""
        centroids = Centroids()
        for _ in centroids.watching(plane[..., None] for plane in self._slices()):
            pass
        found = centroids.by_class(FEWEST_FOR_A_CENTRE)
        return {self.names[n - 1]: self._orientation.points_to_ras(np.array(centre)) for n, centre in found.items()}

    def seeds(self) -> np.ndarray:
        """Return (N, 3) clicks: the deepest voxel of each slice's largest part, and a few more the larger it is."""
        seeds, random = [], np.random.default_rng(0)
        for number, plane in enumerate(self._slices()):
            if not plane.any():
                continue
            parts, _ = ndimage.label(plane)
            largest = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
            if len(inside := np.argwhere(largest)) >= _FEWEST_IN_A_SLICE:
                deepest = inside[ndimage.distance_transform_cdt(largest)[largest].argmax()]
                more = random.choice(inside, min(len(inside) // _VOXELS_A_CLICK, _MOST_MORE_CLICKS))
                seeds += [[*voxel, number] for voxel in (deepest, *more)]
        return self._orientation.points_to_ras(np.array(seeds, int).reshape(-1, 3))

    def _slices(self) -> Iterator[np.ndarray]:
        return (slab[..., 0] for _, _, slab in self._mask.read_slabs([1] * self._mask.geometry.shape[2]))
