"""Compute surface Dice tile by tile. It is the share of both surfaces that lies within a tolerance of the other.

A surface is the voxels that have a face on another class or on the scan's border, as in MONAI's `compute_surface_dice`.
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.spatial import KDTree

from lowmem.volumes.geometry import Box, Geometry, tiles

# It gives, for each set of classes that do not overlap, the true classes, the predicted ones and the ignored voxels.
ReadLayers = Callable[[Box], Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]]
_TILE = (96, 96, 96)
MOST_TOLERANCE_VOXELS = 48  # a tile is read with at most this many voxels around it


def tolerance_voxels(geometry: Geometry, tolerance_mm: float) -> np.ndarray:
    """Return the tolerance in voxels along each axis."""
    return np.minimum(np.ceil(tolerance_mm / geometry.spacing_mm), geometry.shape).astype(int)


def surface_dice(layers: ReadLayers, geometry: Geometry, tolerance_mm: float) -> dict[int, float]:
    """Return the score of each class that either mask has. No surface lies in ignored voxels, or faces them."""
    reach, spacing = tolerance_voxels(geometry, tolerance_mm) + 1, geometry.spacing_mm
    bound_mm = tolerance_mm * (1 + 1e-6)
    near, total = np.zeros((2, 256), np.int64)
    for tile in tiles(geometry.shape, _TILE):
        start, stop = np.array([(span.start, span.stop) for span in tile]).T
        low, high = np.maximum(start - reach, 0), np.minimum(stop + reach, geometry.shape)
        # Where the box is cut out of the scan it gets a false surface, which lies beyond the tolerance.
        for *masks, is_ignored in layers(tuple(map(range, low, high))):
            surfaces = [_surface(mask, is_ignored) for mask in masks]
            for (places, classes), (other_places, other_classes) in (surfaces, surfaces[::-1]):
                in_tile = ((places >= start - low) & (places < stop - low)).all(axis=1)
                for number in np.unique(classes[in_tile]):
                    voxels, others = places[in_tile & (classes == number)], other_places[other_classes == number]
                    total[number] += len(voxels)
                    near[number] += _count_near(voxels * spacing, others * spacing, bound_mm)
    return {number: float(near[number] / total[number]) for number in np.flatnonzero(total).tolist()}


def _count_near(points_mm: np.ndarray, others_mm: np.ndarray, bound_mm: float) -> int:
    if not len(others_mm):
        return 0
    distances_mm, _ = KDTree(others_mm).query(points_mm, distance_upper_bound=bound_mm)
    return int(np.isfinite(distances_mm).sum())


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
