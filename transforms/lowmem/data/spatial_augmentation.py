"""Rotate and scale a patch, reading no more of the scan than the patch then covers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from lowmem.data.cached_cases import CachedCase
from lowmem.data.patches import read_patch
from lowmem.volumes.geometry import Box, Size

WARPED_SHARE = 0.5  # The other patches keep the sharpness that Run will see.
_LARGEST_TURN = math.radians(15)  # This holds about each axis.
_LARGEST_ZOOM = 0.15  # This is a logarithm.
_LARGEST_STRETCH = 0.075  # Each axis is stretched by up to this on top of the zoom.
_THICK_SLICE_RATIO = 3


def largest_turns(size: Size, spacing_mm: Sequence[float]) -> np.ndarray:
    """Return the largest angle about each axis, in radians. Thick slices and flat patches keep to their plane."""
    spacing = np.array(spacing_mm)
    turns = np.zeros(3)
    for axis in range(3):
        steps, sides = np.delete(spacing, axis), np.delete(spacing * size, axis)
        if steps.max() < _THICK_SLICE_RATIO * steps.min():
            turns[axis] = _LARGEST_TURN * min(2 * sides.min() / sides.max(), 1)
    return turns


def draw_warp(size: Size, spacing_mm: Sequence[float], random: np.random.Generator) -> np.ndarray:
    """Draw a 3×3 matrix from the patch's voxels to the model grid's, both counted from the patch's centre."""
    turns, spacing = largest_turns(size, spacing_mm), np.array(spacing_mm)
    scales = np.exp(_LARGEST_ZOOM * random.uniform(-1, 1) + _LARGEST_STRETCH * random.uniform(-1, 1, 3))
    in_mm = Rotation.from_rotvec(turns * random.uniform(-1, 1, 3)).as_matrix() * scales
    return in_mm * spacing / spacing[:, None]


def largest_read(size: Size, spacing_mm: Sequence[float]) -> Size:
    """Return an upper bound on the box that `read_warped` reads."""
    (x, y, z), spacing = largest_turns(size, spacing_mm), np.array(spacing_mm)
    shares = np.array([[1, z + x * y / 2, y + x * z / 2], [0, 1, x + y * z / 2], [0, 0, 1]])
    sides_mm = np.maximum(shares, shares.T) @ (spacing * size) * math.exp(_LARGEST_ZOOM + _LARGEST_STRETCH)
    return tuple(math.ceil(side) + 3 for side in sides_mm / spacing)


def read_warped(case: CachedCase, box: Box, patch_to_model: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Read a patch as `read_patch` does, warped about the centre of `box`."""
    size, last = np.array([len(span) for span in box]), np.array(case.image.grid.shape) - 1
    centre = np.array([span.start for span in box]) + (size - 1) / 2
    reach = np.abs(patch_to_model) @ ((size - 1) / 2)
    low, high = np.clip([np.floor(centre - reach), np.ceil(centre + reach)], 0, last).astype(int)
    image, classes = read_patch(case, tuple(map(range, low, high + 1)))
    return warped(image, classes, tuple(size.tolist()), centre - (low + high) / 2, patch_to_model)


def warped(
    image: torch.Tensor, classes: torch.Tensor, size: Size, shift: np.ndarray, patch_to_model: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a patch of `size` whose centre lies `shift` voxels from that of `image`, whose edge is repeated."""
    # `grid_sample` wants places from -1 to 1 across the image, with the last axis first.
    half = np.array(image.shape[1:]) / 2
    steps = torch.from_numpy((patch_to_model / half[:, None])[::-1].T.astype(np.float32))
    first = torch.from_numpy((shift / half)[::-1].astype(np.float32))
    r, a, s = ((torch.arange(side) - (side - 1) / 2)[:, None] * step for side, step in zip(size, steps, strict=True))
    places = ((first + r[:, None] + a)[:, :, None] + s)[None]

    def sample(voxels: torch.Tensor, mode: str) -> torch.Tensor:
        return torch.nn.functional.grid_sample(voxels[None], places, mode, "border", align_corners=False)[0]

    return sample(image, "bilinear"), sample(classes.float(), "nearest").to(classes.dtype)
