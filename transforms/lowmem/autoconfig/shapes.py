"""Work out the spacing, the patch size and the U-Net for a patch of so many voxels. Nothing here reads a scan."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowmem.autoconfig.fingerprint import Fingerprint
from lowmem.volumes.geometry import Size

# A patch that shows less than either cannot tell the left kidney from the right, and Run takes many patches.
_ENOUGH_SHARE, _ENOUGH_SIDE_MM = 1 / 8, 208
_VOXELS_ACROSS = (2.5, 8)  # the voxels that stay across the thinnest label, in the smallest and largest patches
_SMALLEST_SIDE = 4  # the fewest voxels along a side of a patch, and of the network's coarsest level
_FEWEST_LEVELS, _MOST_LEVELS = 3, 6
_MOST_WIDENING = 10


def spacing_for(data: Fingerprint, voxels: int) -> tuple[float, ...]:
    """Return the scans' spacing in mm, made coarser until a patch shows enough, but not so that a label is lost."""
    floor, enough = data.spacing_mm.min(), min(_ENOUGH_SHARE * data.sides_mm.prod(), _ENOUGH_SIDE_MM**3)
    coarsest = data.thinnest_mm / np.clip(voxels ** (1 / 3) / 12, *_VOXELS_ACROSS)
    while voxels * np.maximum(data.spacing_mm, floor).prod() < enough and 1.02 * floor <= coarsest:
        floor *= 1.02
    return tuple(float(f"{mm:.4g}" if mm >= floor else f"{floor:.2g}") for mm in data.spacing_mm)


def patch_for(data: Fingerprint, spacing_mm: Sequence[float], voxels: int, multiple: int | None = None) -> Size:
    """Return a patch as near to a cube in mm as the median scan allows. Without `multiple`, it suits `u_net_for`."""
    size = np.maximum(data.sides_mm / spacing_mm, _SMALLEST_SIDE)
    while size.prod() > voxels:
        size[np.argmax(size * spacing_mm * (size > _SMALLEST_SIDE))] *= 0.99
    multiples = multiple or np.prod(_strides(np.rint(size), spacing_mm, exact=False), axis=0)
    return tuple(int(side) for side in np.maximum(np.rint(size / multiples), 1) * multiples)


def u_net_for(size: Size, spacing_mm: Sequence[float], filters: int, classes: int) -> dict[str, Any]:
    """Configure a DynUNet, which is nnU-Net's network. It stays within thick slices until its voxels are near cubes."""
    strides = _strides(np.array(size, float), spacing_mm, exact=True)
    spacings = np.cumprod(strides, axis=0) * spacing_mm
    kernels = np.where(spacings < 2 * spacings.min(axis=1, keepdims=True), 3, 1)
    kernels[-1] = 3
    fewest = min(8 * math.ceil(classes / 8), 32)  # a last layer that is narrower than the classes is slow to learn them
    return {
        "_target_": "DynUNet",
        "kernel_size": kernels.tolist(),
        "strides": strides.tolist(),
        "upsample_kernel_size": strides[1:].tolist(),
        "filters": [max(filters * min(2**level, _MOST_WIDENING), fewest) for level in range(len(strides))],
    }


def _strides(size: np.ndarray, spacing_mm: Sequence[float], exact: bool) -> np.ndarray:
    """Return (levels, 3) strides. The finest axes are halved first. If `exact`, an odd side is never halved."""
    strides, spacing = [np.ones(3, int)], np.array(spacing_mm, float)
    while len(strides) < _MOST_LEVELS:
        can_halve = (size >= 2 * _SMALLEST_SIDE) & ((size % 2 == 0) | (not exact))
        if not can_halve.any() and len(strides) >= _FEWEST_LEVELS:
            break
        strides.append(1 + (can_halve & (spacing < 2 * spacing[can_halve].min(initial=math.inf))))
        size, spacing = size / strides[-1], spacing * strides[-1]
    return np.array(strides)
