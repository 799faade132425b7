"""Lay nnU-Net's grid over a scan. It resizes: the outer faces of the two grids coincide, and not their first voxels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.orientation import Orientation
from lowmem.preprocessing.zoom import zoom_factors
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Geometry, Size

_ANISOTROPY = 3
_FLOAT32_ERROR = 1.2e-7


@dataclass(frozen=True, eq=False)
class NnunetGrid(ModelGrid):
    """Along a coarse axis, values go by nearest neighbour. It may be another axis on the way back."""

    coarse_axis: int | None = None
    coarse_axis_back: int | None = None

    @classmethod
    def between(cls, scan_shape: Size, scan_mm: Sequence[float], model_mm: Sequence[float]) -> "NnunetGrid":
        shape = resized_shape(scan_shape, scan_mm, model_mm)
        there, back = _coarse_axis(scan_mm, model_mm), _coarse_axis(model_mm, scan_mm)
        steps = np.divide(scan_shape, shape)
        positions = tuple(_positions(scan_shape[axis], shape[axis], axis == there) for axis in range(3))
        return cls(scan_shape, shape, steps, steps / 2 - 0.5, positions, there, back)

    @property
    def changes_nothing(self) -> bool:
        return self.shape == self.scan_shape

    def scan_to_model(self, axis: int) -> np.ndarray:
        positions = _positions(self.shape[axis], self.scan_shape[axis], axis == self.coarse_axis_back)
        return np.clip(positions, 0, self.shape[axis] - 1)


def resized_shape(scan_shape: Size, scan_mm: Sequence[float], model_mm: Sequence[float]) -> Size:
    return tuple(max(round(old / new * size), 1) for size, old, new in zip(scan_shape, scan_mm, model_mm, strict=True))


def spacing_before_resizing(file: Geometry, settings: ModelSettings) -> tuple[float, ...]:
    """Return the spacing that nnU-Net would read, along the model's axes. Its last bit decides ties in the shape."""
    scan = file.in_ras_order()
    if any(settings.zoom):  # TotalSegmentator writes the zoomed scan to a NIfTI file.
        spacing = (scan.spacing_mm / zoom_factors(scan.spacing_mm, settings.zoom)).astype(np.float32)
    else:
        has_directions = set(settings.axes) <= set("raslpi")
        spacing = _header_spacing(scan, has_directions and not Orientation.of(file, "file").changes_nothing)
    return tuple(float(spacing[axis]) for axis, _ in Orientation.of(file, settings.axes).axes)


def _header_spacing(scan: Geometry, is_reoriented: bool) -> np.ndarray:
    """A NIfTI header has the spacing in float32 beside its matrix. If the scan is oblique, they differ by rounding.

    NiBabel works the spacing out from the matrix once it has reoriented a scan.
    """
    matrix, spacing = scan.voxel_to_world[:3, :3], scan.spacing_mm
    single = spacing.astype(np.float32).astype(float)
    if (matrix.astype(np.float32) != matrix).any():  # It comes from a quaternion, or from a format with doubles.
        return np.where(np.abs(spacing - single) < 1e-12 * spacing, single, spacing)
    if is_reoriented or np.count_nonzero(matrix) == 3:
        return single
    short = np.round(spacing, 6)
    return np.where(np.abs(spacing - short) < _FLOAT32_ERROR * spacing, short.astype(np.float32), single)


def _positions(size: int, new_size: int, is_nearest: bool) -> np.ndarray:
    """Return where the new voxels lie among the old. The outermost can lie up to half a voxel past those."""
    positions = size / new_size * (np.arange(new_size) + 0.5) - 0.5
    return np.clip(np.floor(positions + 0.5), 0, size - 1) if is_nearest else positions


def _coarse_axis(*spacings: Sequence[float]) -> int | None:
    """Take the first spacing that is anisotropic, and return its coarsest axis unless two are that coarse."""
    for spacing in spacings:
        if max(spacing) / min(spacing) > _ANISOTROPY:
            coarsest = [axis for axis, mm in enumerate(spacing) if mm == max(spacing)]
            return coarsest[0] if len(coarsest) == 1 else None
    return None
