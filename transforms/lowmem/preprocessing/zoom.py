"""Crop and zoom a scan as TotalSegmentator does before it hands the scan to nnU-Net. All is in RAS order here."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.memo import TileMemo
from lowmem.errors import LowmemError
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box, Size, box_within, whole

# A tile has at most this many voxels a side, and is made from at most about that many of the scan's.
_TILE_SIDE, _SCAN_SIDE = 64, 144
ZOOM_BYTES = 12 * (_SCAN_SIDE + 2) ** 3 // 2 + 48 * _TILE_SIDE**3
_LEAST_RANGE = 16  # Whole numbers cannot stand for a scan whose values span less.


def zoom_factors(spacing_mm: np.ndarray, zoom_mm: Sequence[float]) -> np.ndarray:
    """An axis whose zoom is 0 keeps its spacing. That is rounded to float32, as in a NIfTI header."""
    own = spacing_mm.astype(np.float32).astype(float)
    return own / np.where(np.array(zoom_mm) > 0, zoom_mm, own)


def zoomed_shape(shape: Size, spacing_mm: np.ndarray, zoom_mm: Sequence[float]) -> Size:
    return tuple(int(side) for side in np.maximum(np.rint(zoom_factors(spacing_mm, zoom_mm) * shape), 1))


def notes_on_zoom(scan: Entry, settings: ModelSettings) -> list[str]:
    """Say so if the scan keeps the fractions that `zoom` would drop. Refuse such a scan if it should be a CT."""
    low, high = min(scan.ranges, key=lambda ends: ends[1] - ends[0])
    if not any(settings.zoom) or not 0 < high - low < _LEAST_RANGE:
        return []
    values = f"The values of {scan.source} lie between {low:.3g} and {high:.3g}"
    if settings.modality == "CT":
        raise LowmemError(f"{values}, and the model takes a CT in HU. Use the scan as it was before it was scaled.")
    return [f"{values}. TotalSegmentator would cut them to whole numbers, which is not done here, so the masks differ."]


@dataclass(frozen=True)
class Zoomed:
    """These are the voxels of `crop`, zoomed to `shape` as SciPy does with order 1: the corner voxels coincide."""

    scan: Entry
    crop: Box
    shape: Size
    zoom_mm: tuple[float, ...]
    truncates_crop: bool
    truncates_zoom: bool
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def of(cls, scan: Entry, zoom_mm: Sequence[float], crop: Box | None) -> "Zoomed":
        """TotalSegmentator casts to int32 after a crop, and after a zoom unless the scan has that spacing already."""
        box, spacing = crop or whole(scan.geometry.shape), scan.geometry.spacing_mm
        shape = zoomed_shape(tuple(map(len, box)), spacing, zoom_mm)
        is_zoomed = bool((zoom_factors(spacing, zoom_mm) != 1).any())
        is_wide = all(high - low >= _LEAST_RANGE for low, high in scan.ranges)
        return cls(scan, box, shape, tuple(zoom_mm), is_wide and crop is not None, is_wide and is_zoomed)

    @property
    def key(self) -> str:
        return f"{self.crop} zoomed to {self.shape}, {self.truncates_crop} {self.truncates_zoom}"

    @property
    def steps(self) -> np.ndarray:
        """One zoomed voxel spans this many of the scan's along each axis."""
        return np.array(list(map(_step, map(len, self.crop), self.shape)))

    def nearest_along(self, axis: int) -> np.ndarray:
        """Return the zoomed voxel that a zoom of order 0 gives each voxel of `crop` along `axis`."""
        size = len(self.crop[axis])
        return np.floor(np.arange(size) * _step(self.shape[axis], size) + 0.5).astype(int)

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        """Return float32 values. They are kept in the cache, since every part of a model reads each several times."""
        if self.shape == tuple(map(len, self.crop)):
            values = self._scaled(self.scan.read(box_within(box, self.crop), channel))
            return (np.trunc(values, out=values) if self.truncates_zoom else values).astype(np.float32)
        tile = tuple(int(side) for side in np.clip(_SCAN_SIDE / np.maximum(self.steps, 1), 1, _TILE_SIDE))
        # Only the latest crop is kept, since each choice of structures has another.
        is_whole = tuple(map(len, self.crop)) == self.scan.geometry.shape
        memo = TileMemo(self.scan, f"zoom to {self.zoom_mm}, whole: {is_whole}", self.key)
        return memo.read(str(channel), box, self.shape, tile, partial(self._tile, channel), np.float32)

    def _scaled(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(float)
        if (self.scan.slope, self.scan.intercept) != (1, 0):
            values *= self.scan.slope
            values += self.scan.intercept
        return np.trunc(values, out=values) if self.truncates_crop else values

    def _tile(self, channel: int, box: Box) -> np.ndarray:
        """Multiply and add in SciPy's order and precision, since the last bit decides what a flat region is cut to."""
        sides = [
            linear_neighbours(np.arange(span.start, span.stop) * step, len(crop))
            for span, step, crop in zip(box, self.steps, self.crop, strict=True)
        ]
        needed = tuple(range(indices[0, 0], indices[1, -1] + 1) for indices, _ in sides)
        corners = [self.scan.read(box_within(needed, self.crop), channel)]
        for axis, (indices, _) in enumerate(sides):
            corners = [part.take(side - indices[0, 0], axis) for part in corners for side in indices]
        total = np.zeros([len(span) for span in box])
        for corner, weights in zip(corners, itertools.product(*(weights for _, weights in sides)), strict=True):
            values = self._scaled(corner)
            for along in np.ix_(*weights):
                values *= along
            total += values
        if not self.truncates_zoom:
            return total.astype(np.float32)
        np.trunc(total, out=total)
        return total.astype(np.int16 if max(-total.min(), total.max()) < 2**15 else np.float32)


def linear_neighbours(positions: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, N) voxels on both sides of N `positions` and their weights, as SciPy's mode `nearest` has them."""
    lower = np.floor(positions)
    first = 1 - (positions - lower)
    return np.clip([lower, lower + 1], 0, size - 1).astype(int), np.stack([first, 1 - first])


def _step(size: int, new_size: int) -> float:
    return (size - 1) / (new_size - 1) if new_size > 1 else 1.0
