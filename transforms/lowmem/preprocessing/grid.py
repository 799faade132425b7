"""Lay the model's grid over a scan: the scan's own axes in the model's order, at the model's spacing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from lowmem.errors import LowmemError
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Geometry, Size
from lowmem.volumes.limits import LONGEST_SIDE, MOST_VOXELS

_LEAST_TILT, _LEAST_TURN = 1e-2, 2e-3  # radians
AFFINE_TOL = 1e-3  # MONAI takes two matrices for equal if they differ by no more than this.


def oriented_scan(file: Geometry, settings: ModelSettings) -> tuple[Geometry, tuple[float, ...]]:
    """Return the scan with its axes in the model's order, and the spacing of the model's grid along them."""
    scan = Orientation.of(file, settings.axes).geometry(file.in_ras_order())
    return scan, model_spacing(scan.spacing_mm.tolist(), settings)


def model_spacing(scan_mm: Sequence[float], settings: ModelSettings) -> tuple[float, ...]:
    """Return the setting `spacing`, but the scan's own along the axes that the model does not resample."""
    keeps_slices = settings.axes == "slices" or (settings.resampling == "nnunet" and settings.roi_size[0] == 1)
    kept, share = 3 if settings.resize or settings.resampling == "none" else keeps_slices, settings.spacing_tolerance
    return tuple(
        own if axis < kept or (share and abs(own - wanted) <= share * wanted + AFFINE_TOL) else wanted
        for axis, (own, wanted) in enumerate(zip(scan_mm, settings.spacing, strict=True))
    )


def checked_shape(path: Path, scan: Geometry, spacing_mm: Sequence[float]) -> Size:
    """Return the shape of the model's grid to within a voxel, or refuse one that is past the limits."""
    with np.errstate(over="ignore"):
        sides = np.rint((np.array(scan.shape) - 1) * scan.spacing_mm / spacing_mm + 1)
    if sides.max() > LONGEST_SIDE or sides.prod() > MOST_VOXELS:
        raise LowmemError(
            f"{path} has {scan}. At the model's spacing that is {'x'.join(f'{side:.6g}' for side in sides)} voxels, "
            f"which is past the limit of {LONGEST_SIDE:,} along an axis and {MOST_VOXELS:,} in all. "
            "Check the spacing and the units in its header, and the setting 'spacing'."
        )
    return tuple(map(int, sides))


@dataclass(frozen=True, eq=False)
class ModelGrid:
    """This is the grid that MONAI's `Spacing` gives. Coordinates are in voxels."""

    scan_shape: Size
    shape: Size
    steps: np.ndarray  # One model voxel spans this many scan voxels along each axis.
    origin: np.ndarray  # The first model voxel lies at these scan coordinates.
    model_to_scan: tuple[np.ndarray, ...]  # Along each axis, every model voxel has its scan coordinate.
    way_back: np.ndarray | None = field(default=None, kw_only=True)  # MONAI's inverse has this matrix.

    @classmethod
    def over(cls, scan: Geometry, spacing_mm: Sequence[float]) -> "ModelGrid":
        """Make the grid for `spacing_mm`, which is given along the axes of `scan`."""
        from monai.data.utils import compute_shape_offset, zoom_affine  # nnU-Net's models start without MONAI

        spacing = np.where(np.abs(scan.spacing_mm - spacing_mm) <= AFFINE_TOL, scan.spacing_mm, spacing_mm)
        scan_axes = _squared(scan)
        model_axes = zoom_affine(scan_axes, spacing, diagonal=False)
        # This makes the first voxels of the grids coincide or, for most oblique scans, their centres.
        sizes, model_axes[:3, 3] = compute_shape_offset(scan.shape, scan_axes, model_axes)
        shape = tuple(int(size) for size in sizes)
        model_to_scan = np.linalg.solve(scan_axes, model_axes)
        steps, origin = np.diag(model_to_scan)[:3], model_to_scan[:3, 3]

        if shape == scan.shape and np.allclose(model_to_scan, np.eye(4), atol=AFFINE_TOL):
            return cls(shape, shape, np.ones(3), np.zeros(3), tuple(np.arange(size, dtype=float) for size in shape))
        positions = _sample_positions(scan.shape, shape, model_to_scan)
        way_back = np.linalg.solve(scan_axes @ model_to_scan, scan_axes)
        return cls(scan.shape, shape, steps, origin, positions, way_back=way_back)

    @property
    def model_to_scan_matrix(self) -> np.ndarray:
        matrix = np.diag([*self.steps, 1.0])
        matrix[:3, 3] = self.origin
        return matrix

    def scan_to_model(self, axis: int) -> np.ndarray:
        """Return the model coordinate of every scan voxel along `axis`."""
        positions = (np.arange(self.scan_shape[axis]) - self.origin[axis]) / self.steps[axis]
        return np.clip(positions, 0, self.shape[axis] - 1)

    def nearest_along(self, axis: int, dtype: torch.dtype | None = None) -> np.ndarray:
        """Return the model voxel that is nearest to each scan voxel along `axis`.

        With a `dtype`, a voxel halfway between two takes the one that MONAI's inverse `Spacing` rounds to in that type.
        """
        if dtype and self.way_back is not None:
            return np.rint(_sample_positions(self.shape, self.scan_shape, self.way_back, dtype)[axis]).astype(int)
        return np.rint(self.scan_to_model(axis)).astype(int)

    def nearest_to(self, voxels: np.ndarray) -> np.ndarray:
        """Return the nearest model voxels for (N, 3) voxels of the scan."""
        return np.stack([self.nearest_along(axis)[along] for axis, along in enumerate(voxels.T)], axis=1)


def _squared(scan: Geometry) -> np.ndarray:
    """Return the scan's matrix with its axes at right angles, so that each can be resampled by itself.

    MONAI lays its grid in another way over an oblique scan. Rounding errors must not make a scan count as one.
    """
    matrix, directions, shear = scan.voxel_to_world.copy(), scan.directions, scan.shear
    if shear > _LEAST_TILT:  # The gantry was tilted, and the voxels stay on their tilted axes.
        return np.diag([*scan.spacing_mm, 1.0])
    if np.abs(directions - np.rint(directions)).max() < max(_LEAST_TURN, 2 * shear):
        matrix[:3, :3] = np.rint(directions) * scan.spacing_mm
    elif shear > 1e-6:
        left, _, right = np.linalg.svd(directions)
        matrix[:3, :3] = left @ right * scan.spacing_mm
    return matrix


def _sample_positions(
    scan_shape: Size, shape: Size, model_to_scan: np.ndarray, dtype: torch.dtype = torch.float64
) -> tuple[np.ndarray, ...]:
    """Return `origin + index * step` with MONAI's own rounding errors. `interpolation_taps` says why."""
    from monai.networks.utils import to_norm_affine

    theta = to_norm_affine(torch.from_numpy(model_to_scan)[None].to(dtype), scan_shape, shape)[0]
    positions = []
    for axis, size in enumerate(shape):
        along = torch.zeros((1, 3, 4), dtype=dtype)
        along[0, 0, 0], along[0, 0, 3] = theta[axis, axis], theta[axis, 3]
        normalised = torch.nn.functional.affine_grid(along, [1, 1, 4, 4, size], align_corners=False)[0, 0, 0, :, 0]
        positions.append(np.clip(((normalised.numpy() + 1) * scan_shape[axis] - 1) / 2, 0, scan_shape[axis] - 1))
    return tuple(positions)
