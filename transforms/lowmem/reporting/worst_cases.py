"""Draw the worst held-out cases, from the blocks of classes that validation makes anyway."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from statistics import fmean

import numpy as np

from lowmem.data.cached_cases import CachedCase
from lowmem.devices.process_group import ProcessGroup
from lowmem.postprocessing.label_masks import flattened
from lowmem.postprocessing.restore import Block
from lowmem.reporting.history import Overlay
from lowmem.reporting.overlays import Planes, central_voxel, draw_planes, labels_in
from lowmem.settings.schema import ModelSettings

_SHOWN = 3


@dataclass(frozen=True)
class _CasePlanes:
    case: CachedCase
    focus: str  # the label in which the planes meet
    point: np.ndarray
    predicted: Planes


@dataclass
class WorstCases:
    """This keeps three planes of each of the worst cases in a validation.

    Planes are placed before the mask is known, so they go through the case's worst label of last time, or its smallest.
    """

    settings: ModelSettings
    _worst_labels: dict[str, str] = field(default_factory=dict)
    _current: _CasePlanes | None = None
    _worst: list[tuple[float, _CasePlanes]] = field(default_factory=list)

    def capture_planes(self, case: CachedCase, blocks: Iterable[Block]) -> Iterator[Block]:
        """Pass on the predicted `blocks` of a case, and keep the pixels that lie on its planes."""
        names, counts, self._current = ["", *self.settings.labels], case.label.voxel_counts, None
        if codes := [code for code, number in case.class_of.items() if number]:
            known = [code for code in codes if names[case.class_of[code]] == self._worst_labels.get(case.name)]
            code = max(known, key=counts.__getitem__) if known else min(codes, key=counts.__getitem__)
            point = central_voxel(case.label.points(code))
            self._current = _CasePlanes(case, names[case.class_of[code]], point, Planes(case.label.geometry, point))
        sizes = {number: sum(counts[code] for code in case.codes_of(number)) for number in case.present}
        largest_first = sorted(range(1, len(names)), key=lambda number: -sizes.get(number, 0))
        for block in blocks:
            if self._current:
                self._current.predicted.add(block.box, flattened(block.classes, largest_first))
            yield block

    def add_scores(self, dice: Mapping[str, float]) -> None:
        """Take the Dice per label of the case that was captured last, and keep the case if it is among the worst."""
        if self._current and dice:
            self._worst_labels[self._current.case.name] = min(dice, key=dice.__getitem__)
            self._worst = heapq.nsmallest(_SHOWN, [*self._worst, (fmean(dice.values()), self._current)], itemgetter(0))

    def overlays(self, group: ProcessGroup) -> list[Overlay]:
        """Return pictures of the worst cases of all ranks, the worst first, and start afresh."""
        drawn, self._worst = [(dice, self._overlay(planes)) for dice, planes in self._worst], []
        gathered = [item for items in group.gather(drawn) for item in items]
        return [overlay for _, overlay in heapq.nsmallest(_SHOWN, gathered, itemgetter(0))]

    def _overlay(self, planes: _CasePlanes) -> Overlay:
        truth = [planes.case.to_classes(view) for view in Planes.read(planes.case.label, planes.point).views()]
        predicted = planes.predicted.views()
        png = draw_planes(planes.case.image.scan, planes.point, predicted, truth)
        shown = labels_in([*predicted, *truth], list(self.settings.labels))
        return Overlay(case=planes.case.name, focus=planes.focus, png=png, class_numbers=shown)
