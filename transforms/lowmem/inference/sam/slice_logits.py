"""Keep the logits of the slices that SAM 2 has seen, and turn them into the blocks of a mask."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from lowmem.inference.sam.view import View
from lowmem.memory.spill import SpillBuffer
from lowmem.networks.sam import ABSENT
from lowmem.postprocessing.restore import Block
from lowmem.preprocessing.clicks import Clicks
from lowmem.volumes.geometry import Box, intersection

_SURE_LOGIT = 4.0  # Logits are cut off here before they are mixed, or the surer slice would decide all between them.


class SliceLogits:
    """The slices between two that are at most `step` apart are interpolated. Nothing outside `box` is in the mask."""

    def __init__(self, view: View, spill: SpillBuffer, step: int = 1, box: Box | None = None) -> None:
        self.view, self.step = view, step
        self.box = box or (range(view.geometry.shape[0]), *view.shown)
        self._spill = spill
        self._seen: dict[int, bool] = {}  # Each slice that is kept says whether it has the object.

    def put(self, index: int, logits: torch.Tensor) -> np.ndarray:
        """Keep the logits of a slice in place of any earlier ones, and return their mask."""
        self._spill.put(index, logits)
        self._seen[index] = bool((mask := self.view.mask(logits)).any())
        return mask

    def put_nothing(self, index: int) -> None:
        """Note that a slice lacks the object, so that the mask narrows towards it."""
        self.put(index, torch.full((self.view.size // 4,) * 2, ABSENT))

    def has_object(self, index: int) -> bool:
        return self._seen.get(index, False)

    @property
    def is_empty(self) -> bool:
        return not any(
            block.classes.any() for index in self._seen for block in self._block(index, self._spill.get(index))
        )

    def missed(self, clicks: Clicks) -> Clicks:
        """Return the clicks with which the mask disagrees."""

        def found(voxel: list[int]) -> int:
            at = tuple(range(each, each + 1) for each in voxel)
            blocks = self._block(voxel[0], self._spill.get(voxel[0])) if voxel[0] in self._seen else ()
            return sum(int(block.cropped(at).classes.sum()) for block in blocks)

        return clicks[np.array([found(voxel) for voxel in clicks.voxels.tolist()], int) != clicks.classes]

    def blocks(self) -> Iterator[Block]:
        """Yield a block in RAS order for each slice that may have a part of the object."""
        orientation = self.view.scan.orientation
        for index, logits in self._all_slices():
            for block in self._block(index, logits):
                yield Block(orientation.box_to_ras(block.box), orientation.to_ras(block.classes))

    def _all_slices(self) -> Iterator[tuple[int, torch.Tensor]]:
        for index in self._seen:
            yield index, self._spill.get(index)
        for low, high in itertools.pairwise(sorted(self._seen)):
            if 1 < high - low <= self.step:
                ends = [self._spill.get(index).clamp(-_SURE_LOGIT, _SURE_LOGIT) for index in (low, high)]
                yield from ((at, ends[0].lerp(ends[1], (at - low) / (high - low))) for at in range(low + 1, high))

    def _block(self, index: int, logits: torch.Tensor) -> list[Block]:
        shown = (range(index, index + 1), *self.view.shown)
        if not all(inside := intersection(shown, self.box)):
            return []
        return [Block(shown, self.view.mask(logits)[None].astype(np.uint8)).cropped(inside)]
