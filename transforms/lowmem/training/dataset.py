"""Labelled scans, in the cache."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.store import Cache
from lowmem.errors import DiskError, LowmemError, TooLargeError
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.training.cases import Case
from lowmem.training.survey import admitted, nothing_usable
from lowmem.training.truth import read_truth
from lowmem.transforms.model_input import ModelInput
from lowmem.volumes.files import open_volume
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedCase:
    """A few kilobytes, whatever the scan's size."""

    name: str
    image: ModelInput
    label: Entry
    class_of: dict[int, int]  # by the codes that occur in the label
    notes: tuple[str, ...]

    def to_classes(self, codes: np.ndarray) -> np.ndarray:
        table = np.zeros(max(self.label.voxel_counts, default=0) + 1, np.uint8)
        table[list(self.class_of)] = list(self.class_of.values())
        return table.take(codes)


def cache_case(case: Case, settings: Settings) -> CachedCase:
    """Without `labels`, the file's values are the classes."""
    return _cache_case(case, open_volume(case.scan), settings, Cache(settings.cache_dir))


def _cache_case(case: Case, file: Volume, settings: Settings, cache: Cache) -> CachedCase:
    truth = read_truth(case, file, settings.labels, cache)
    scan = cache.scan_of(file)
    notes = (*scan.notes, *truth.notes)
    for note in notes:
        logger.warning("%s", note)
    return CachedCase(case.name, ModelInput.of(scan, settings), truth.label, truth.class_of, notes)


def cache_cases(
    cases: Sequence[Case],
    settings: Settings,
    report: Callable[[int], None] = lambda _: None,
    cache: Cache | None = None,
) -> tuple[list[CachedCase], dict[str, str]]:
    """The cases that the model can use, and by name why each other one was skipped. `report` gets the number done."""
    cache = cache or Cache(settings.cache_dir)
    cached, skipped = [], {}
    for done, case in enumerate(with_progress(cases, len(cases), "Preparing scans"), start=1):
        try:
            cached.append(_cache_case(case, admitted(case, settings), settings, cache))
        except LowmemError as error:
            if isinstance(error, DiskError) and not isinstance(error, TooLargeError):
                raise
            logger.warning("Skipping %s: %s", case.name, error)
            skipped[case.name] = str(error)
        report(done)
    if not cached:
        raise nothing_usable(skipped)
    return cached, skipped
