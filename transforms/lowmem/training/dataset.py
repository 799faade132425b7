"""Labelled scans, in the cache."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.store import Cache
from lowmem.errors import LowmemError
from lowmem.models.settings import Settings
from lowmem.models.values import MOST_LABELS
from lowmem.progress import with_progress
from lowmem.training.cases import Case
from lowmem.transforms.model_input import ModelInput
from lowmem.volumes.files import open_volume
from lowmem.volumes.labels import classes_by_value

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedCase:
    """A few kilobytes, whatever the scan's size."""

    name: str
    image: ModelInput
    label: Entry
    class_of: dict[int, int]  # by the values that occur in the label

    def to_classes(self, values: np.ndarray) -> np.ndarray:
        table = np.zeros(max(self.label.voxel_counts, default=0) + 1, np.uint8)
        table[list(self.class_of)] = list(self.class_of.values())
        return table.take(values)


def cache_case(case: Case, settings: Settings) -> CachedCase:
    """Without `labels`, the file's values are the classes."""
    scan_file, label_file = open_volume(case.scan), open_volume(case.label)
    if not scan_file.geometry.in_ras_order().coincides_with(label_file.geometry.in_ras_order()):
        raise LowmemError(
            f"{case.label} ({label_file.geometry}) is not on the grid of {case.scan} ({scan_file.geometry}). "
            "Export the label with the scan as its reference volume."
        )
    cache = Cache(settings.cache_dir)
    label = cache.label(case.label)
    names = label_file.segment_names or case.names
    if settings.labels:
        class_of = classes_by_value(case.label, label.voxel_counts, names, settings.labels)
    elif (largest := max(label.voxel_counts, default=0)) > MOST_LABELS:
        raise LowmemError(
            f"{case.label} holds the value {largest}. Give 'labels', to have values above 255 renumbered."
        )
    else:
        class_of = {value: value for value in label.voxel_counts}
    return CachedCase(case.name, ModelInput.of(cache.scan(case.scan), settings), label, class_of)


def cache_cases(
    cases: Sequence[Case], settings: Settings, report: Callable[[int], None] = lambda _: None
) -> tuple[list[CachedCase], dict[str, str]]:
    """The usable cases, and by name why each other one was skipped. `report` gets the number done."""
    cached, skipped = [], {}
    for done, case in enumerate(with_progress(cases, len(cases), "Preparing scans"), start=1):
        try:
            cached.append(cache_case(case, settings))
        except LowmemError as error:
            logger.warning("Skipping %s: %s", case.name, error)
            skipped[case.name] = str(error)
        report(done)
    if not cached:
        reason = next(iter(skipped.values()), "Submit a label first.")
        raise LowmemError(f"There is no usable labelled scan. {reason}")
    return cached, skipped
