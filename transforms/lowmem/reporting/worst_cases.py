"""Pictures of the worst held-out cases, cut from the blocks that validation makes anyway."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from lowmem.data.cached_cases import CachedCase
from lowmem.devices.process_group import ProcessGroup
from lowmem.postprocessing.restore import Block
from lowmem.reporting.history import Overlay
from lowmem.reporting.overlays import Planes, draw, middle_of
from lowmem.settings.schema import TrainSettings

_SHOWN = 3


@dataclass(frozen=True)
class _Cut:
    case: CachedCase
    focus: str
    point: np.ndarray
    found: Planes


@dataclass
class WorstCases:
    """Planes are placed before the mask is known: through the case's worst label of last time, or its smallest."""

    settings: TrainSettings
    _worst_labels: dict[str, str] = field(default_factory=dict)
    _current: _Cut | None = None
    _worst: list[tuple[float, _Cut]] = field(default_factory=list)

    def watching(self, case: CachedCase, blocks: Iterable[Block]) -> Iterator[Block]:
        names, counts, self._current = ["", *self.settings.labels], case.label.voxel_counts, None
        if codes := [code for code, number in case.class_of.items() if number]:
            known = [code for code in codes if names[case.class_of[code]] == self._worst_labels.get(case.name)]
            code = max(known, key=counts.__getitem__) if known else min(codes, key=counts.__getitem__)
            point = middle_of(case.label.points(code))
            self._current = _Cut(case, names[case.class_of[code]], point, Planes(case.label.geometry, point))
        for block in blocks:
            if self._current:
                self._current.found.add(block.box, block.classes)
            yield block

    def scored(self, dice: Mapping[str, float]) -> None:
        """Of the case that was watched last."""
        if self._current and dice:
            self._worst_labels[self._current.case.name] = min(dice, key=dice.__getitem__)
            self._worst = sorted([*self._worst, (fmean(dice.values()), self._current)], key=lambda item: item[0])[
                :_SHOWN
            ]

    def overlays(self, group: ProcessGroup) -> list[Overlay]:
        """The worst first, of all ranks. The next validation starts afresh."""
        own, self._worst = [(dice, self._overlay(cut)) for dice, cut in self._worst], []
        everyones = sorted((item for items in group.gather(own) for item in items), key=lambda item: item[0])
        return [overlay for _, overlay in everyones[:_SHOWN]]

    def _overlay(self, cut: _Cut) -> Overlay:
        truth = [cut.case.to_classes(view) for view in Planes.of(cut.case.label, cut.point).views()]
        png = draw(cut.case.image.scan, cut.point, list(self.settings.labels), cut.found.views(), truth)
        return Overlay(case=cut.case.name, focus=cut.focus, png=png)
