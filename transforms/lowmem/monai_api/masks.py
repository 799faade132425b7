"""Gather cells of logits into a mask, on their own grid or on that of the file that they came from."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.utils import MetaKeys, TraceKeys

from lowmem.errors import LowmemError
from lowmem.postprocessing.restore import decode, restore
from lowmem.preprocessing.grid import ModelGrid
from lowmem.settings.values import MOST_LABELS
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import Geometry, Size, slices

_TOLERANCE = 0.01  # voxels
# After these transforms, all of the scan is still in view.
_KEEPS_THE_VIEW = re.compile(
    r"(Orientation|(Slab)?Spacing|SpatialResample|Resize|Flip|Rotate90|(Spatial|Border|Divisible)?Pad)d?"
)


def in_3d(shape: Iterable[int]) -> Size:
    return (*map(int, shape), 1, 1)[:3]


class Mask:
    """This mask lies on the cells' own grid."""

    def __init__(self, shape: Size, window: Size) -> None:
        self.classes = np.zeros(shape, np.uint8)
        self._window = window

    def add(self, cell: Cell) -> None:
        if not 2 <= (count := cell.classes) <= MOST_LABELS + 1:
            raise LowmemError(f"A mask needs logits of 2 to {MOST_LABELS + 1} classes, and these have {count}.")
        self._add(cell)

    def _add(self, cell: Cell) -> None:
        self.classes[slices(cell.box)] = decode(cell, self._window).cpu().numpy()


class RestoredMask(Mask):
    """This mask lies on the grid that `LoadImage` noted in `image`. What was cropped away is background."""

    def __init__(self, shape: Size, window: Size, image: Any) -> None:
        meta = getattr(image, "meta", {})
        if not all(key in meta for key in (MetaKeys.ORIGINAL_AFFINE, MetaKeys.SPATIAL_SHAPE)):
            raise LowmemError(
                "Restoring needs a MetaTensor with the 'original_affine' and 'spatial_shape' of LoadImage."
            )
        file_shape = in_3d(meta[MetaKeys.SPATIAL_SHAPE])
        super().__init__(file_shape, window)
        now, original = (
            to_affine_nd(3, torch.as_tensor(meta[key]).cpu().numpy())
            for key in (MetaKeys.AFFINE, MetaKeys.ORIGINAL_AFFINE)
        )
        # With the cells' grid for its world, the file's "RAS order" is the order of the cells' axes.
        file = Geometry(file_shape, np.linalg.solve(now, original))
        aligned = file.in_ras_order()
        scales, shifts = np.diag(aligned.voxel_to_world)[:3], aligned.voxel_to_world[:3, 3]
        if (np.abs(aligned.voxel_to_world[:3, :3] - np.diag(scales)) @ aligned.shape).max() > _TOLERANCE:
            raise LowmemError(
                "The image was rotated or sheared against its file, which cannot be undone slab by slab. "
                "Use SlabSpacing in place of Spacing, or invert the logits with MONAI's Invertd."
            )
        # Resampling can leave the rim of an oblique scan uncovered. MONAI's inverse repeats the edge there.
        names = [str(step.get(TraceKeys.CLASS_NAME)) for step in image.applied_operations]
        reach = np.inf if names and all(map(_KEEPS_THE_VIEW.fullmatch, names)) else 0.5 + _TOLERANCE
        starts = np.clip(np.ceil((-reach - shifts) / scales), 0, aligned.shape).astype(int)
        lasts = np.floor((np.array(shape) - 1 + reach - shifts) / scales)
        stops = np.clip(lasts + 1, starts, aligned.shape).astype(int)
        self._covered = file.file_to_ras(self.classes)[tuple(map(slice, starts, stops))]
        self._grid = ModelGrid(self._covered.shape, shape, 1 / scales, -shifts / scales - starts, ())

    def _add(self, cell: Cell) -> None:
        block = restore(cell, self._grid, self._window)
        self._covered[slices(block.box)] = block.classes


def with_meta(result: torch.Tensor, source: Any, restored: bool) -> torch.Tensor:
    """Return `result` as a `MetaTensor`, if `source` is one."""
    if not isinstance(source, MetaTensor):
        return result
    tracked = MetaTensor(result).copy_meta_from(source)
    if restored:
        tracked.meta[MetaKeys.AFFINE] = torch.as_tensor(source.meta[MetaKeys.ORIGINAL_AFFINE]).double().clone()
        tracked.applied_operations = [[] for _ in range(len(result))] if source.is_batch else []
    return tracked
