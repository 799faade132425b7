"""Turn logits that are in memory into a mask, a slab at a time."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform

from lowmem.errors import LowmemError
from lowmem.monai_api.masks import Mask, RestoredMask, with_meta
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import slices, spans

_SLAB_LOGITS = 2**23


class SlabArgmax(Transform):
    """Turn (classes, H, W, D) logits or probabilities into a (1, H, W, D) uint8 mask on the CPU.

    Args:
        restore: put the mask on the grid of the image's file. That gives what inverting the spatial transforms
            on the logits and then taking the argmax would, without the inverted logits ever existing. It undoes
            reorienting, flipping, resampling, cropping and padding, as the `MetaTensor`'s affine records them.
    """

    def __init__(self, restore: bool = False) -> None:
        self.restore = restore

    @torch.no_grad()
    def __call__(self, img: NdarrayOrTensor, reference: MetaTensor | None = None) -> torch.Tensor:
        """`reference` is an image on the same grid, for logits that have no metadata of their own."""
        source = img if reference is None else reference
        if img.ndim != 4 or img.shape[1:] != source.shape[1:]:
            raise LowmemError(
                f"SlabArgmax got logits of shape {tuple(img.shape)} for an image of {tuple(source.shape)}. "
                "They must be (classes, H, W, D), on the image's grid."
            )
        logits = img.as_tensor() if isinstance(img, MetaTensor) else torch.as_tensor(img)
        shape, thickness = tuple(logits.shape[1:]), max(_SLAB_LOGITS // logits[:, 0].numel(), 1)
        window = (thickness, *shape[1:])
        mask = RestoredMask(shape, window, source) if self.restore else Mask(shape, window)
        for span in spans(shape[0], thickness):
            box = (range(max(span.start - 1, 0), span.stop), *map(range, shape[1:]))
            mask.add(Cell(box, logits[(slice(None), *slices(box))].float()))
        return with_meta(torch.from_numpy(mask.classes)[None], source, self.restore)


class SlabArgmaxd(MapTransform):
    """Apply `SlabArgmax` to a dictionary. `ref_key` names the image whose metadata to use, if not the logits' own."""

    def __init__(
        self,
        keys: KeysCollection,
        restore: bool = False,
        ref_key: Hashable | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.argmax = SlabArgmax(restore)
        self.ref_key = ref_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        reference = None if self.ref_key is None else data[self.ref_key]
        return {**data, **{key: self.argmax(data[key], reference) for key in self.key_iterator(data)}}
