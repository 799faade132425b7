"""Where voxels lie in the world.

Two axis orders occur. *File* order (I, J, K) is the one on disk, with K the slowest. *RAS* order is
the same axes permuted and flipped to point nearest to right, anterior and superior. Everything
past the readers and writers is in RAS order.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel import orientations

Size = tuple[int, ...]
Box = tuple[range, ...]  # zero-based voxel indices along each axis


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def spans(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


def tiles(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Box]:
    """Boxes of at most `tile` voxels that cover `shape` once."""
    return itertools.product(*(spans(length, step) for length, step in zip(shape, tile, strict=True)))


@dataclass(frozen=True, eq=False)
class Geometry:
    """A voxel grid: its shape, and the 4×4 matrix from voxel indices to RAS world millimetres."""

    shape: Size
    voxel_to_world: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.sqrt(np.square(self.voxel_to_world[:3, :3]).sum(axis=0))

    @cached_property
    def _orientation(self) -> np.ndarray:
        return orientations.io_orientation(self.voxel_to_world)

    @property
    def slab_axis(self) -> int:
        """The RAS axis along which the file's slices are stacked."""
        return int(self._orientation[2, 0])

    @property
    def slabs_descend(self) -> bool:
        """Whether the file's first slice is the last one along `slab_axis`."""
        return bool(self._orientation[2, 1] < 0)

    def in_ras_order(self) -> "Geometry":
        ras_to_file = orientations.inv_ornt_aff(self._orientation, self.shape)
        shape = tuple(self.shape[axis] for axis in np.argsort(self._orientation[:, 0]))
        return Geometry(shape, self.voxel_to_world @ ras_to_file)

    def file_to_ras(self, voxels: np.ndarray) -> np.ndarray:
        """A view in RAS order of an (I, J, K) array."""
        return orientations.apply_orientation(voxels, self._orientation)

    def coincides_with(self, other: "Geometry") -> bool:
        """Whether equal indices lie within a tenth of a voxel of each other, all over both grids."""
        if self.shape != other.shape:
            return False
        corners = np.array(list(itertools.product(*((0, n - 1) for n in self.shape), [1]))).T
        moved = np.linalg.solve(self.voxel_to_world, other.voxel_to_world @ corners)
        return bool(np.abs(moved - corners).max() < 0.1)

    def __str__(self) -> str:
        spacing = "x".join(f"{mm:.4g}" for mm in self.spacing_mm)
        origin = ", ".join(f"{mm:.1f}" for mm in self.voxel_to_world[:3, 3])
        return f"{'x'.join(map(str, self.shape))} voxels of {spacing} mm from ({origin})"
