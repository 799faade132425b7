"""Read one slice of a cached scan or mask, turned as radiologists view it."""

import math
from dataclasses import dataclass

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.errors import LowmemError
from lowmem.preprocessing.orientation import Orientation, Reoriented
from lowmem.volumes.geometry import Geometry, tiles

# A plane's letters give the directions of its slices, its rows and its columns. The patient's left is on the right.
PLANES = {"axial": "spl", "coronal": "ail", "sagittal": "rip"}
LONGEST_SIDE = 2048  # pixels. A longer side has only every few voxels, so that a slice's memory has a ceiling.
_TILE = 512
_OPPOSITE = dict(zip("rlapsi", "lrpais", strict=True))


@dataclass(frozen=True)
class Plane:
    """A plane of a grid in RAS order says how the voxels of its slices become pixels."""

    name: str
    grid: Geometry

    def __post_init__(self) -> None:
        if self.name not in PLANES:
            raise LowmemError(f"There is no plane {self.name!r}. Choose from {', '.join(PLANES)}.")

    @property
    def orientation(self) -> Orientation:
        return Orientation.of(self.grid, PLANES[self.name])

    @property
    def axes(self) -> tuple[int, ...]:
        """Return the RAS axes of the slices, the rows and the columns. Rows and columns run against theirs."""
        return tuple(axis for axis, _ in self.orientation.axes)

    @property
    def steps(self) -> tuple[int, ...]:
        """Return how many voxels lie between two rows, and between two columns."""
        return tuple(math.ceil(self.grid.shape[axis] / LONGEST_SIDE) for axis in self.axes[1:])

    @property
    def sides(self) -> dict[str, str]:
        """Return the side of the patient at each edge of the picture."""
        down, across = tuple(PLANES[self.name][1:])
        letters = {"top": _OPPOSITE[down], "bottom": down, "left": _OPPOSITE[across], "right": across}
        return {edge: letter.upper() for edge, letter in letters.items()}

    def read(self, entry: Entry, index: int, channel: int = 0) -> np.ndarray:
        """Return the (rows, columns) stored values of a slice, which is counted along its RAS axis."""
        count, *shape = (self.grid.shape[axis] for axis in self.axes)
        if not 0 <= index < count:
            raise LowmemError(f"There is no {self.name} slice {index}. They are numbered from 0 to {count - 1}.")
        if not 0 <= channel < entry.channels:
            raise LowmemError(f"There is no channel {channel}. They are numbered from 0 to {entry.channels - 1}.")
        turned, (down, across) = Reoriented(entry, self.orientation), self.steps
        bands: dict[range, list[np.ndarray]] = {}
        for rows, columns in tiles(shape, [_TILE - _TILE % step for step in (down, across)]):
            tile = turned.read((range(index, index + 1), rows, columns), channel)
            bands.setdefault(rows, []).append(np.ascontiguousarray(tile[0, ::down, ::across]))
        return np.block(list(bands.values()))
