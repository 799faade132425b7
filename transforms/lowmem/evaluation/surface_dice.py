"""Surface Dice, tile by tile: the share of both surfaces that lies within a tolerance of the other.

A surface is the voxels that have a face on another class or on the scan's border, as in MONAI's `compute_surface_dice`.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from lowmem.volumes.geometry import Box, Geometry, tiles

Classes = Callable[[Box], np.ndarray]
_TILE = (96, 96, 96)
LONGEST_REACH = 48  # voxels. A tile is read with this much around it.


def reach_of(geometry: Geometry, tolerance_mm: float) -> np.ndarray:
    return np.minimum(np.ceil(tolerance_mm / geometry.spacing_mm), geometry.shape).astype(int)


def surface_dice(
    truth: Classes, found: Classes, geometry: Geometry, tolerance_mm: float, ignored: Classes | None = None
) -> dict[int, float]:
    """By class number, for those that either has. No surface lies in the voxels that are `ignored`, or faces them."""
    reach, spacing = reach_of(geometry, tolerance_mm) + 1, geometry.spacing_mm
    near, total = np.zeros((2, 256), np.int64)
    for tile in tiles(geometry.shape, _TILE):
        start, stop = np.array([(span.start, span.stop) for span in tile]).T
        low, high = np.maximum(start - reach, 0), np.minimum(stop + reach, geometry.shape)
        # Where the box is cut out of the scan it gets a false surface, which lies beyond the tolerance.
        box = tuple(map(range, low, high))
        is_ignored = ignored(box) if ignored else np.zeros(high - low, bool)
        surfaces = [_surface(read(box), is_ignored) for read in (truth, found)]
        for (places, classes), (other_places, other_classes) in (surfaces, surfaces[::-1]):
            is_own = ((places >= start - low) & (places < stop - low)).all(axis=1)
            for number in np.unique(classes[is_own]):
                own, others = places[is_own & (classes == number)], other_places[other_classes == number]
                total[number] += len(own)
                if len(others):
                    apart, _ = KDTree(others * spacing).query(
                        own * spacing, distance_upper_bound=tolerance_mm * (1 + 1e-6)
                    )
                    near[number] += np.isfinite(apart).sum()
    return {number: float(near[number] / total[number]) for number in np.flatnonzero(total).tolist()}


def _surface(classes: np.ndarray, is_ignored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 3) places, and their classes."""
    padded, counts, inner = np.pad(classes, 1), ~np.pad(is_ignored, 1), (slice(1, -1),) * 3
    is_edge = np.zeros(classes.shape, bool)
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            beside = (*inner[:axis], side, *inner[axis + 1 :])
            is_edge |= (padded[beside] != classes) & counts[beside]
    is_edge &= (classes > 0) & ~is_ignored
    return np.argwhere(is_edge), classes[is_edge]
