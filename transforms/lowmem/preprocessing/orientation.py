"""Put a scan's axes in the model's order. The cache is in RAS order, and so are most models."""

from dataclasses import dataclass

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.volumes.geometry import Box, Geometry, Size

_RAS = ((0, False), (1, False), (2, False))
_DIRECTIONS = {letter: (axis, letter in "lpi") for axis, pair in enumerate(("rl", "ap", "si")) for letter in pair}


@dataclass(frozen=True)
class Orientation:
    """An orientation maps between RAS order and another order and direction of the same voxels."""

    ras_shape: Size
    axes: tuple[tuple[int, bool], ...] = _RAS  # Each axis has its RAS axis, and whether it is flipped.

    @classmethod
    def of(cls, file: Geometry, axes: str) -> "Orientation":
        """Follow the setting `axes`, whose letters name the file's axes, or else the direction of each axis."""
        letters = {"file": "ijk", "slices": "kij"}.get(axes, axes)
        named = dict(zip("ijk", file.ras_axes, strict=True)) if "j" in letters else _DIRECTIONS
        return cls(file.in_ras_order().shape, tuple(named[letter] for letter in letters))

    @property
    def changes_nothing(self) -> bool:
        return self.axes == _RAS

    @property
    def _order(self) -> list[int]:
        return [axis for axis, _ in self.axes]

    @property
    def _flips(self) -> tuple[slice, ...]:
        return tuple(slice(None, None, -1 if is_flipped else 1) for _, is_flipped in self.axes)

    def geometry(self, in_ras: Geometry) -> Geometry:
        if self.changes_nothing:
            return in_ras
        origin, *ends = self.points_to_ras(np.array([[0, 0, 0], *np.eye(3, dtype=int)]))
        to_ras = np.eye(4)
        to_ras[:3, :3], to_ras[:3, 3] = (ends - origin).T, origin
        return Geometry(tuple(self.ras_shape[axis] for axis in self._order), in_ras.voxel_to_world @ to_ras)

    def points_from_ras(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 3) voxel indices from RAS order to this one."""
        return self._mirrored(points[..., self._order])

    def points_to_ras(self, points: np.ndarray) -> np.ndarray:
        return self._mirrored(points)[..., np.argsort(self._order)]

    def box_from_ras(self, box: Box) -> Box:
        return self._mirrored_box(tuple(box[axis] for axis in self._order))

    def box_to_ras(self, box: Box) -> Box:
        mirrored = self._mirrored_box(box)
        return tuple(mirrored[self._order.index(axis)] for axis in range(3))

    def from_ras(self, voxels: np.ndarray) -> np.ndarray:
        return voxels if self.changes_nothing else voxels.transpose(self._order)[self._flips].copy()

    def to_ras(self, voxels: np.ndarray) -> np.ndarray:
        return voxels if self.changes_nothing else voxels[self._flips].transpose(np.argsort(self._order)).copy()

    def _mirrored(self, points: np.ndarray) -> np.ndarray:
        last = np.array(self.ras_shape)[self._order] - 1
        return np.where([is_flipped for _, is_flipped in self.axes], last - points, points)

    def _mirrored_box(self, box: Box) -> Box:
        return tuple(
            range(self.ras_shape[axis] - span.stop, self.ras_shape[axis] - span.start) if is_flipped else span
            for span, (axis, is_flipped) in zip(box, self.axes, strict=True)
        )


@dataclass(frozen=True)
class Reoriented:
    """This view reads the voxels of a cache entry in the model's order."""

    entry: Entry
    orientation: Orientation

    @property
    def slope(self) -> float:
        return self.entry.slope

    @property
    def intercept(self) -> float:
        return self.entry.intercept

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        return self.orientation.from_ras(self.entry.read(self.orientation.box_to_ras(box), channel))
