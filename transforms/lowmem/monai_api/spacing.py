"""Resample a volume that is in memory, a slab at a time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform
from monai.utils import TraceKeys, ensure_tuple_rep

from lowmem.devices.placement import CPU
from lowmem.errors import LowmemError
from lowmem.monai_api.arguments import parsed
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.resample import read_linear, read_nearest
from lowmem.volumes.geometry import Box, Geometry, slices, spans

_MODES = ("bilinear", "trilinear", "nearest")
_SLAB_VOXELS = 2**22


@dataclass(frozen=True)
class _Channel:
    voxels: torch.Tensor
    slope: float = 1.0
    intercept: float = 0.0

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        return self.voxels[slices(box)].cpu().numpy()


class SlabSpacing(InvertibleTransform):
    """MONAI's `Spacing` with its defaults, in the memory of the result and one slab.

    It takes a (C, H, W, D) `MetaTensor`, and gives float32, or for `nearest` the input's type. Sheared axes are kept.

    Args:
        pixdim: millimetres per voxel along the image's own axes.
        mode: `bilinear` or `nearest`.
    """

    def __init__(self, pixdim: float | Sequence[float], mode: str = "bilinear") -> None:
        if mode not in _MODES:
            raise ValueError(f"mode cannot be {mode!r}: choose from {', '.join(_MODES)}.")
        self.pixdim = parsed(spacing=np.asarray(pixdim).tolist()).spacing
        self.mode = str(getattr(mode, "value", mode))

    def __call__(self, img: NdarrayOrTensor) -> MetaTensor:
        if not isinstance(img, MetaTensor) or img.ndim != 4:
            raise LowmemError(
                f"SlabSpacing got a {type(img).__name__} of shape {tuple(img.shape)}. It needs a (C, H, W, D) "
                "MetaTensor, as from LoadImage(ensure_channel_first=True), whose affine gives the spacing."
            )
        grid = ModelGrid.over(Geometry(tuple(img.shape[1:]), img.affine.cpu().numpy()), self.pixdim)
        result = _resampled(img, grid, self.mode)
        record = {"mode": self.mode, "steps": grid.steps.tolist(), "origin": grid.origin.tolist()}
        return self.push_transform(result, orig_size=grid.scan_shape, extra_info=record)

    def inverse(self, data: MetaTensor) -> MetaTensor:
        data = MetaTensor(data.as_tensor()).copy_meta_from(data)
        applied = self.pop_transform(data)
        record = applied[TraceKeys.EXTRA_INFO]
        steps, origin = (np.array([float(value) for value in record[name]]) for name in ("steps", "origin"))
        forward = ModelGrid(tuple(map(int, applied[TraceKeys.ORIG_SIZE])), tuple(data.shape[1:]), steps, origin, ())
        positions = tuple(map(forward.scan_to_model, range(3)))
        return _resampled(
            data, ModelGrid(forward.shape, forward.scan_shape, 1 / steps, -origin / steps, positions), record["mode"]
        )


class SlabSpacingd(MapTransform, InvertibleTransform):
    """`SlabSpacing` for dictionaries. `mode` may be one for each key."""

    def __init__(
        self,
        keys: KeysCollection,
        pixdim: float | Sequence[float],
        mode: str | Sequence[str] = "bilinear",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.spacings = [SlabSpacing(pixdim, each) for each in ensure_tuple_rep(mode, len(self.keys))]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: spacing(data[key]) for key, spacing in self.key_iterator(data, self.spacings)}}

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: spacing.inverse(data[key]) for key, spacing in self.key_iterator(data, self.spacings)}}


def _resampled(image: MetaTensor, grid: ModelGrid, mode: str) -> MetaTensor:
    result = torch.empty((len(image), *grid.shape), dtype=image.dtype if mode == "nearest" else torch.float32)
    for target, channel in zip(result, map(_Channel, image.as_tensor().detach()), strict=True):
        for span in spans(len(target), max(_SLAB_VOXELS // target[0].numel(), 1)):
            box = (span, *map(range, grid.shape[1:]))
            slab = read_nearest(channel, grid, box) if mode == "nearest" else read_linear(channel, grid, box, CPU)
            target[span.start : span.stop] = torch.as_tensor(slab)
    resampled = MetaTensor(result.to(image.device)).copy_meta_from(image)
    resampled.affine = torch.from_numpy(image.affine.cpu().numpy() @ grid.model_to_scan_matrix)
    return resampled
