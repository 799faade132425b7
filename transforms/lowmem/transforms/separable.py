"""Linear filters that act on each axis by itself, as one small matrix per axis."""

from collections.abc import Sequence

import numpy as np
import torch

# In voxels, for each axis: far above float32's precision, far below anything visible, and no two cancel.
_NUDGES = (1.0e-5, 1.414e-5, 1.732e-5)


def apply_matrices(voxels: torch.Tensor, matrices: Sequence[np.ndarray]) -> torch.Tensor:
    """Multiply each axis of a 3D tensor by its (output, input) matrix.

    At the size of a window, a dense product is faster than gathering the few voxels that count.
    """
    first, second, third = (torch.from_numpy(matrix).to(voxels.device) for matrix in matrices)
    voxels = (first @ voxels.flatten(1)).unflatten(1, voxels.shape[1:])
    return second @ voxels @ third.T


def interpolation_matrix(positions: np.ndarray, axis: int) -> tuple[range, np.ndarray]:
    """The voxels that linear interpolation at `positions` needs, and its matrix over them.

    The stock intensity recipe leaves a voxel alone if it is exactly zero. Halfway between 3 and -3,
    or a rounding error away from a 0, MONAI's float64 gives 1e-14 where float32 would give zero.
    Weights that are not exact binary fractions are therefore moved just enough for float32 to see it.
    """
    lower = np.floor(positions).astype(int)
    weights = positions - lower
    inexact = (weights * 1024) % 1 != 0
    weights = weights + inexact * np.where(weights < 0.5, _NUDGES[axis], -_NUDGES[axis])
    upper = lower + (weights > 0)
    needed = range(lower.min(), upper.max() + 1)
    matrix = np.zeros((len(positions), len(needed)), np.float32)
    rows = np.arange(len(positions))
    matrix[rows, upper - needed.start] = weights
    matrix[rows, lower - needed.start] = 1 - weights
    return needed, matrix


def filter_matrix(indices: np.ndarray, size: int, kernel: np.ndarray) -> tuple[range, np.ndarray]:
    """The voxels that `kernel` needs at `indices`, and its matrix over them. Beyond `size` lie zeros."""
    reach = len(kernel) // 2
    needed = range(max(indices.min() - reach, 0), min(indices.max() + reach + 1, size))
    taps = np.arange(needed.start, needed.stop) - indices[:, None] + reach
    matrix = np.where((taps >= 0) & (taps < len(kernel)), kernel.take(taps, mode="clip"), 0)
    return needed, matrix.astype(np.float32)
