"""Labelled scans, in the cache."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.ground_truth import IGNORED, read_ground_truth
from lowmem.data.survey import checked_header, nothing_usable
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.errors import DiskError, LowmemError, TooLargeError
from lowmem.inference.scan_checks import check_grid
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import TrainSettings
from lowmem.utils.progress import with_progress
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
    ignored: int | None = None  # the code of the voxels that nobody has labelled, if it has such
    is_ct: bool | None = None  # if its data set or its DICOM header says

    def to_classes(self, codes: np.ndarray) -> np.ndarray:
        """Ignored voxels come out as background."""
        table = np.zeros(max(self.label.voxel_counts, default=0) + 1, np.uint8)
        table[list(self.class_of)] = list(self.class_of.values())
        return table.take(codes)

    def is_ignored(self, codes: np.ndarray) -> np.ndarray:
        return codes == self.ignored if self.ignored else np.zeros(codes.shape, bool)

    def to_target(self, codes: np.ndarray, number: int = 0) -> np.ndarray:
        """What the network is to learn: the classes, or 1 for the class `number` alone; and `IGNORED`."""
        classes = self.to_classes(codes)
        target = (classes == number).view(np.uint8) if number else classes
        if self.ignored:
            target[self.is_ignored(codes)] = IGNORED
        return target

    def points_of(self, number: int) -> np.ndarray:
        """An (N, 3) sample of a class's voxels, in RAS order. Where segments overlap, of its largest part."""
        codes = (code for code, own in self.class_of.items() if own == number)
        return self.label.points(max(codes, key=self.label.voxel_counts.__getitem__))


def cache_case(case: Case, settings: TrainSettings) -> CachedCase:
    """Without `labels`, the file's values are the classes."""
    cached = _cache_case(case, open_volume(case.scan), settings, Cache(settings.cache_dir))
    for note in cached.notes:
        logger.warning("%s", note)
    return cached


def _cache_case(case: Case, file: Volume, settings: TrainSettings, cache: Cache) -> CachedCase:
    truth = read_ground_truth(case, file, settings.labels, cache, settings.is_class_agnostic)
    scan = cache.scan_of(file)
    notes = (*scan.notes, *truth.notes)
    if (is_ct := case.dataset.is_ct if case.dataset else None) is None and file.modality in ("CT", "MR", "PT"):
        is_ct = file.modality == "CT"
    return CachedCase(
        case.name, ModelInput.of(scan, settings), truth.label, truth.class_of, notes, truth.ignored, is_ct
    )


def cache_cases(
    cases: Sequence[Case],
    settings: TrainSettings,
    cache: Cache | None = None,
    report: Callable[[int], None] = lambda _: None,
    group: ProcessGroup = SINGLE_PROCESS,
    is_quiet: bool = False,
    known: Sequence[CachedCase] = (),
) -> tuple[list[CachedCase], dict[str, str]]:
    """The cases that the model can use, and by name why each other one was skipped. `report` gets the number done.

    Each rank fills its part of the cache, and then finds the other parts there. The cases that are `known`, from a
    call with the same labels and channels, are not looked up again.
    """
    counts = Counter(case.name for case in cases)  # folders that a caller has joined may share names
    by_name = {case.name: case for case in known if counts[case.name] == 1}
    fill = partial(_fill, settings, cache or Cache(settings.cache_dir), by_name)
    if group.size == 1:
        cached, skipped = fill(cases, report, is_quiet)
    else:
        if len({tuple(names) for names in group.gather([case.name for case in cases])}) > 1:
            raise LowmemError("The hosts see different cases. Give each the same folder.")
        fill(group.shard(cases), lambda done: report(min(done * group.size, len(cases))), is_quiet)
        group.gather(None)
        cached, skipped = fill(cases, lambda _: None, True)
        skipped = {name: reason for each in group.gather(skipped) for name, reason in each.items()}
    if not (cached := [case for case in cached if case.name not in skipped]):
        raise nothing_usable(skipped)
    return cached, skipped


def _fill(
    settings: TrainSettings,
    cache: Cache,
    known: Mapping[str, CachedCase],
    cases: Sequence[Case],
    report: Callable[[int], None],
    is_quiet: bool,
) -> tuple[list[CachedCase], dict[str, str]]:
    cached, skipped = [], {}
    for done, case in enumerate(with_progress(cases, len(cases), "Preparing scans"), start=1):
        try:
            if found := known.get(case.name):
                check_grid(case.scan, found.image.scan.file or found.image.scan.geometry, settings)
                cached.append(replace(found, image=ModelInput.of(found.image.scan, settings)))
            else:
                cached.append(_cache_case(case, checked_header(case, settings), settings, cache))
            warnings = cached[-1].notes
        except LowmemError as error:
            if isinstance(error, DiskError) and not isinstance(error, TooLargeError):
                raise
            skipped[case.name], warnings = str(error), (f"Skipping {case.name}: {error}",)
        for warning in () if is_quiet else warnings:
            logger.warning("%s", warning)
        report(done)
    return cached, skipped
