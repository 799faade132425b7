"""Resample a volume that is in memory, a slab at a time."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform
from monai.utils import TraceKeys, ensure_tuple_rep

from lowmem.devices.placement import CPU
from lowmem.errors import LowmemError
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.resample import read_linear, read_nearest
from lowmem.settings.layers import parse_arguments
from lowmem.volumes.geometry import Box, Geometry, slices, spans

_MODES = ("bilinear", "trilinear", "nearest")
_PADDING_MODES = ("border", "zeros", "reflection")
# MONAI's Spacing has these arguments too, but they would give another grid, or none yet.
_ONLY_OFF = ("diagonal", "scale_extent", "recompute_affine", "min_pixdim", "max_pixdim", "lazy")
_SLAB_VOXELS = 2**22


@dataclass(frozen=True)
class _Channel:
    """One (H, W, D) channel of a tensor stands in for a cache entry."""

    voxels: torch.Tensor
    slope: float = 1.0
    intercept: float = 0.0

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        return self.voxels[slices(box)].cpu().numpy()


class SlabSpacing(InvertibleTransform):
    """Resample as MONAI's `Spacing` does, in the memory of the result and one slab.

    It takes a (C, H, W, D) `MetaTensor`, and gives float32, or for `nearest` the input's type. Sheared axes are kept.
    The arguments are those of `Spacing`, but `mode` (`bilinear` or `nearest`) comes second, and `dtype` has no effect.
    `diagonal`, `scale_extent`, `recompute_affine`, `min_pixdim`, `max_pixdim` and `lazy` are refused unless off.
    """

    def __init__(
        self,
        pixdim: float | Sequence[float],
        mode: str = "bilinear",
        padding_mode: str = "border",
        *,
        align_corners: bool | None = False,
        dtype: Any = None,
        **others: Any,
    ) -> None:
        for name, value, choices in (("mode", mode, _MODES), ("padding_mode", padding_mode, _PADDING_MODES)):
            if value not in choices:
                raise ValueError(f"{name} cannot be {value!r}: choose from {', '.join(choices)}.")
        for name, value in others.items():
            if name not in _ONLY_OFF:
                raise TypeError(f"SlabSpacing has no argument {name!r}.")
            if value is not None and value is not False:
                raise ValueError(f"SlabSpacing cannot do {name}={value!r}. Leave it out, or use MONAI's Spacing.")
        is_text = np.asarray(pixdim).dtype.kind in "UO"
        sides = list(parse_arguments(spacing=pixdim).spacing) if is_text else np.ravel(pixdim).tolist()
        sides = (sides + sides[-1:] * 2)[:3]  # As in MONAI, the last repeats, and 0 or less keeps the image's spacing.
        self.pixdim = tuple(0.0 if mm <= 0 else parse_arguments(spacing=mm).spacing[0] for mm in sides)
        self.mode, self.padding_mode = (str(getattr(value, "value", value)) for value in (mode, padding_mode))
        self.align_corners = bool(align_corners)

    def __call__(self, img: NdarrayOrTensor, output_spatial_shape: Sequence[int] | None = None) -> MetaTensor:
        if not isinstance(img, MetaTensor) or img.ndim != 4:
            raise LowmemError(
                f"SlabSpacing got a {type(img).__name__} of shape {tuple(img.shape)}. It needs a (C, H, W, D) "
                "MetaTensor, as from LoadImage(ensure_channel_first=True), whose affine gives the spacing."
            )
        scan = Geometry(tuple(img.shape[1:]), img.affine.cpu().numpy())
        grid = ModelGrid.over(scan, [mm or kept for mm, kept in zip(self.pixdim, scan.spacing_mm, strict=True)])
        if output_spatial_shape is not None and (shape := tuple(output_spatial_shape)) != grid.shape:
            positions = tuple(grid.origin[axis] + grid.steps[axis] * np.arange(size) for axis, size in enumerate(shape))
            grid = replace(grid, shape=shape, model_to_scan=positions)
        record = {"mode": self.mode, "steps": grid.steps.tolist(), "origin": grid.origin.tolist()}
        return self.push_transform(self._resample(img, grid, self.mode), orig_size=scan.shape, extra_info=record)

    def inverse(self, data: MetaTensor) -> MetaTensor:
        data = MetaTensor(data.as_tensor()).copy_meta_from(data)
        applied = self.pop_transform(data)
        record, shape = applied[TraceKeys.EXTRA_INFO], tuple(map(int, applied[TraceKeys.ORIG_SIZE]))
        steps, origin = (np.array([float(value) for value in record[name]]) for name in ("steps", "origin"))
        positions = tuple((np.arange(size) - origin[axis]) / steps[axis] for axis, size in enumerate(shape))
        grid = ModelGrid(tuple(data.shape[1:]), shape, 1 / steps, -origin / steps, positions)
        return self._resample(data, grid, record["mode"])

    def _resample(self, image: MetaTensor, grid: ModelGrid, mode: str) -> MetaTensor:
        """Sample `image` on `grid`, whose positions may lie outside it."""
        positions, weights = zip(*(self._padded(grid, axis, mode) for axis in range(3)), strict=True)
        orders = [np.argsort(along, kind="stable") for along in positions]  # The readers need rising positions.
        grid = replace(grid, model_to_scan=tuple(map(np.sort, positions)))
        result = torch.empty((len(image), *grid.shape), dtype=image.dtype if mode == "nearest" else torch.float32)
        for target, channel in zip(result, map(_Channel, image.as_tensor().detach()), strict=True):
            for span in spans(len(target), max(_SLAB_VOXELS // target[0].numel(), 1)):
                box = (span, *map(range, grid.shape[1:]))
                slab = read_nearest(channel, grid, box) if mode == "nearest" else read_linear(channel, grid, box, CPU)
                target[span.start : span.stop] = torch.as_tensor(slab)
        for axis, (order, weight) in enumerate(zip(orders, weights, strict=True), start=1):
            planes, moved = np.moveaxis(result.numpy(), axis, -1), np.flatnonzero(order != np.arange(len(order)))
            planes[..., order[moved]] = planes[..., moved]
            planes[..., weight < 1] *= weight[weight < 1].astype(planes.dtype)
        resampled = MetaTensor(result.to(image.device)).copy_meta_from(image)
        resampled.affine = torch.from_numpy(image.affine.cpu().numpy() @ grid.model_to_scan_matrix)
        return resampled

    def _padded(self, grid: ModelGrid, axis: int, mode: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the position inside the image to read for each plane along `axis`, and the weight of that plane."""
        last, exact = grid.scan_shape[axis] - 1, grid.origin[axis] + grid.steps[axis] * np.arange(grid.shape[axis])
        positions, weights = grid.model_to_scan[axis], np.ones(len(exact))
        outside = np.maximum(-exact, exact - last)  # in voxels from the centre of the image's outermost one
        if self.padding_mode == "zeros":
            weights = np.clip(1 - outside, 0, 1)
            if mode == "nearest":
                weights = ((np.rint(exact) >= 0) & (np.rint(exact) <= last)).astype(float)
        elif self.padding_mode == "reflection" and last:
            rim = 0 if self.align_corners else 0.5
            width = last + 2 * rim
            positions = np.where(outside > 0, width - abs((exact + rim) % (2 * width) - width) - rim, positions)
        return np.clip(positions, 0, last), weights


class SlabSpacingd(MapTransform, InvertibleTransform):
    """Apply `SlabSpacing` to `keys`. `mode`, `padding_mode` and `align_corners` may be given for each key."""

    def __init__(
        self,
        keys: KeysCollection,
        pixdim: float | Sequence[float],
        mode: str | Sequence[str] = "bilinear",
        allow_missing_keys: bool = False,
        *,
        padding_mode: str | Sequence[str] = "border",
        align_corners: bool | Sequence[bool | None] | None = False,
        ensure_same_shape: bool = True,
        **others: Any,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        by_key = zip(*(ensure_tuple_rep(x, len(self.keys)) for x in (mode, padding_mode, align_corners)), strict=True)
        self.spacings = [SlabSpacing(pixdim, *modes, align_corners=aligned, **others) for *modes, aligned in by_key]
        self.ensure_same_shape = ensure_same_shape

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result, first = dict(data), None
        for key, spacing in self.key_iterator(data, self.spacings):
            # A rounding error in a label's header must not give it another shape than its scan.
            is_like_first = first is not None and self.ensure_same_shape and _are_alike(data[first], data[key])
            result[key] = spacing(data[key], result[first].shape[1:] if is_like_first else None)
            first = key if first is None else first
        return result

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: spacing.inverse(data[key]) for key, spacing in self.key_iterator(data, self.spacings)}}


def _are_alike(first: MetaTensor, other: Any) -> bool:
    is_same_shape = isinstance(other, MetaTensor) and first.shape[1:] == other.shape[1:]
    return is_same_shape and np.allclose(first.pixdim, other.pixdim, atol=1e-3)
