"""Follow an object from the slices that have a prompt to the others. Each slice attends to a bounded few before it."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from lowmem.inference.sam.choice import choose_mask, score_in_box
from lowmem.inference.sam.predictor import SamPredictor
from lowmem.inference.sam.prompts import SlicePrompts
from lowmem.inference.sam.slice_logits import SliceLogits
from lowmem.networks.sam import RECENT_FRAMES, Choice, Frame, MemoryBank, for_a_video, for_an_image
from lowmem.preprocessing.clicks import NO_CLICKS
from lowmem.utils.progress import counting, with_progress

_NO_POINTS = torch.zeros((0, 3))
# Where an organ ends, SAM 2 goes on into a neighbour, but its quality falls below this. A box says where that is.
_LEAST_QUALITY = 0.7


class CutOffError(Exception):
    """The object reaches the edge of the crop, so the work has to start again with a wider one."""


class Propagation:
    """A propagation fills `found` with one object. With `may_widen`, it raises `CutOffError` if the crop cuts that."""

    def __init__(self, predictor: SamPredictor, prompts: SlicePrompts, found: SliceLogits, may_widen: bool) -> None:
        self._predictor, self._prompts, self._found, self._view = predictor, prompts, found, found.view
        self._may_widen = may_widen
        self.is_cut_off = False
        # These slices are the frames of the video, which are numbered from 0. The others are interpolated.
        depth = found.box[0]
        needed = {depth[0], depth[-1], *prompts.clicked_slices, *(prompts.box[0][:1] if prompts.box else ())}
        self._slices = [index for index in depth if index % found.step == 0 or index in needed]
        self._prompted: dict[int, Frame] = {}
        self._recent: dict[int, Frame] = {}

    def in_slices(self, indices: Sequence[int], choose: Choice = for_an_image) -> None:
        """Segment each of these slices from its own prompt alone."""
        for index in with_progress(indices, len(indices), "Slices"):
            self._keep(index, self._from_prompt(index, choose))

    def forward(self) -> None:
        """Do as the stock app does: take each prompted slice by itself, and go on from the first to the last slice."""
        box = self._prompts.box
        if box and self._prompts.has_depth:
            self.in_slices(box[0], for_a_video)
            return
        for index in (prompted := sorted({*self._prompts.clicked_slices, *(box[0] if box else ())})):
            self._add_prompted(index, self._from_prompt(index))
        others = [index for index in self._slices if index > prompted[0] and index not in prompted]
        for index in with_progress(others, len(others), "Slices"):
            self._add_recent(index, self._from_memory(index, 1))

    def both_ways(self) -> None:
        """Go outwards from one slice. A clicked slice on the way is corrected, and so are those half the way back."""
        start, depth = self._start(), self._found.box[0]
        self._add_prompted(start, self._from_prompt(start))
        clicked = [index for index in self._prompts.clicked_slices if index in depth]
        # Only a box says where the object ends, and a correction takes some slices twice.
        is_known = self._prompts.has_depth and set(clicked) <= {start}
        with counting("Slices", len(set(self._slices) - {start}) if is_known else None) as advance:
            for direction, end in ((1, depth.stop), (-1, depth.start - 1)):
                stops = [start, *(index for index in clicked[::direction] if (index - start) * direction > 0)]
                for last, index in itertools.pairwise(stops):
                    self._follow(last, index, advance)
                    self._correct(index, direction)
                    self._follow(index, last, advance, yields_from=(index + last) / 2)
                self._follow(stops[-1], end, advance)

    def _start(self) -> int:
        """Return the slice of the first click or of a flat box, or else the slice of the box with the best mask."""
        if not (box := self._prompts.box):
            return int(self._prompts.inside[0, 0])
        ends = len(box[0]) // 6  # There, the object is small, and its neighbours fill the box.
        middle = box[0][ends : len(box[0]) - ends]
        candidates = [index for index in middle if index % self._found.step == 0]
        if len(candidates) < 2:
            return (candidates or middle)[0]

        def score(index: int) -> float:
            frame = self._predictor.decode(self._view, index, self._view.points(NO_CLICKS, box))
            return score_in_box(self._view, index, frame, box[1:])

        return max(with_progress(candidates, len(candidates), "Looking through the box"), key=score)

    def _follow(self, start: int, stop: int, advance: Callable[[int], None], yields_from: float | None = None) -> None:
        """Go from the prompted slice `start` towards `stop`, until the object ends.

        From `yields_from` on, a slice in which the object has been found already ends the way too.
        """
        direction, self._recent = 1 if stop > start else -1, {}
        if not self._found.has_object(start):
            return
        indices = [index for index in self._slices[::direction] if min(start, stop) < index < max(start, stop)]
        before = self._view.mask(self._prompted[self._number(start)].logits)
        for index in indices:
            is_found = self._found.has_object(index)
            if is_found and yields_from is not None and (index - yields_from) * direction >= 0:
                return
            frame = self._from_memory(index, direction)
            if not ((self._view.mask(frame.logits) & before).any() and self._is_sure(frame.quality)):
                if not is_found:
                    self._found.put_nothing(index)
                return
            before = self._add_recent(index, frame)
            advance(1)

    def _correct(self, index: int, direction: int) -> None:
        """Change the mask that propagation gives a clicked slice by its clicks. Those outside never add to it."""
        clicks = self._prompts.clicks_in(index)
        if not (clicks.classes.any() or self._found.has_object(self._slices[self._number(index) - direction])):
            self._found.put_nothing(index)
            return
        earlier, points = self._from_memory(index, direction), self._view.points(clicks, None)
        bank, choose = self._bank(index, direction), partial(choose_mask, None)
        frame = self._predictor.decode(self._view, index, points, bank, None if earlier.is_empty else earlier, choose)
        is_gone = earlier.is_empty or not self._is_sure((earlier.quality + frame.quality) / 2)
        if is_gone and not clicks.classes.any():
            self._found.put_nothing(index)
            return
        # Where the clicks and the memory disagree, the decoder leaves a chequered pattern.
        smooth = functional.avg_pool2d(frame.logits[None], 3, 1, 1, count_include_pad=False)[0]
        self._add_prompted(index, replace(frame, logits=smooth))

    def _is_sure(self, quality: float) -> bool:
        return self._prompts.has_depth or quality >= _LEAST_QUALITY

    def _from_prompt(self, index: int, choose: Choice = for_a_video) -> Frame:
        """Segment a slice by its prompt alone. `choose` is SAM 2's own rule, which suits only a box by itself."""
        view, clicks = self._view, self._prompts.clicks_in(index)
        box = self._prompts.box if self._prompts.box and index in self._prompts.box[0] else None
        if len(clicks) and not view.is_stock:
            choose = partial(choose_mask, None if box else view.image(index))
        return self._predictor.decode(view, index, view.points(clicks, box), choose=choose)

    def _from_memory(self, index: int, direction: int) -> Frame:
        return self._predictor.decode(self._view, index, _NO_POINTS, self._bank(index, direction))

    def _add_prompted(self, index: int, frame: Frame) -> None:
        self._keep(index, frame)
        self._prompted[self._number(index)] = self._predictor.remember(self._view, index, frame, is_prompted=True)

    def _add_recent(self, index: int, frame: Frame) -> np.ndarray:
        mask = self._keep(index, frame)
        self._recent[self._number(index)] = self._predictor.remember(self._view, index, frame, is_prompted=False)
        if len(self._recent) > RECENT_FRAMES:
            del self._recent[next(iter(self._recent))]
        return mask

    def _keep(self, index: int, frame: Frame) -> np.ndarray:
        if self._view.cuts(mask := self._found.put(index, frame.logits)) and not self._prompts.has_depth:
            if self._may_widen:
                raise CutOffError
            self.is_cut_off = True
        return mask

    def _number(self, index: int) -> int:
        return bisect.bisect_left(self._slices, index)

    def _bank(self, index: int, direction: int) -> MemoryBank:
        return MemoryBank(self._number(index), self._prompted, self._recent, direction < 0, len(self._slices))
