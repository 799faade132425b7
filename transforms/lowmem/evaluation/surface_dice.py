"""Compute surface Dice tile by tile. It is the share of both surfaces that lies within a tolerance of the other.

A surface is the voxels that have a face on another class or on the scan's border, as in MONAI's `compute_surface_dice`.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from lowmem.volumes.geometry import Box, Geometry, tiles

ReadBox = Callable[[Box], np.ndarray]
_TILE = (96, 96, 96)
MOST_TOLERANCE_VOXELS = 48  # a tile is read with at most this many voxels around it


def tolerance_voxels(geometry: Geometry, tolerance_mm: float) -> np.ndarray:
    """Return the tolerance in voxels along each axis."""
    return np.minimum(np.ceil(tolerance_mm / geometry.spacing_mm), geometry.shape).astype(int)


def surface_dice(
    truth: ReadBox, predicted: ReadBox, geometry: Geometry, tolerance_mm: float, ignored: ReadBox | None = None
) -> dict[int, float]:
    """Return the score of each class that either mask has. No surface lies in `ignored` voxels, or faces them."""
    reach, spacing = tolerance_voxels(geometry, tolerance_mm) + 1, geometry.spacing_mm
    bound_mm = tolerance_mm * (1 + 1e-6)
    near, total = np.zeros((2, 256), np.int64)
    for tile in tiles(geometry.shape, _TILE):
        start, stop = np.array([(span.start, span.stop) for span in tile]).T
        low, high = np.maximum(start - reach, 0), np.minimum(stop + reach, geometry.shape)
        # Where the box is cut out of the scan it gets a false surface, which lies beyond the tolerance.
        box = tuple(map(range, low, high))
        is_ignored = ignored(box) if ignored else np.zeros(high - low, bool)
        surfaces = [_surface(read(box), is_ignored) for read in (truth, predicted)]
        for (places, classes), (other_places, other_classes) in (surfaces, surfaces[::-1]):
            in_tile = ((places >= start - low) & (places < stop - low)).all(axis=1)
            for number in np.unique(classes[in_tile]):
                voxels, others = places[in_tile & (classes == number)], other_places[other_classes == number]
                total[number] += len(voxels)
                if len(others):
                    distances_mm, _ = KDTree(others * spacing).query(voxels * spacing, distance_upper_bound=bound_mm)
                    near[number] += np.isfinite(distances_mm).sum()
    return {number: float(near[number] / total[number]) for number in np.flatnonzero(total).tolist()}


def _surface(classes: np.ndarray, is_ignored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3) indices of the surface voxels, and their (N,) classes."""
    padded, is_labelled, inner = np.pad(classes, 1), ~np.pad(is_ignored, 1), (slice(1, -1),) * 3
    is_edge = np.zeros(classes.shape, bool)
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            beside = (*inner[:axis], side, *inner[axis + 1 :])
            is_edge |= (padded[beside] != classes) & is_labelled[beside]
    is_edge &= (classes > 0) & ~is_ignored
    return np.argwhere(is_edge), classes[is_edge]
