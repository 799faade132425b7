"""Put labelled scans into the cache."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.ground_truth import IGNORED, GroundTruth, read_ground_truth
from lowmem.data.survey import checked_header, nothing_usable
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.errors import DiskError, LowmemError, TooLargeError
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.files import open_volume
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedCase(GroundTruth):
    """A cached case adds the scan to its ground truth. It takes a few kilobytes, whatever the scan's size."""

    name: str
    image: ModelInput
    is_ct: bool | None  # None unless its data set or its DICOM header says

    def to_classes(self, codes: np.ndarray) -> np.ndarray:
        """Turn codes read from `label` into uint8 classes. Ignored voxels come out as background."""
        table = np.zeros(max(self.label.voxel_counts, default=0) + 1, np.uint8)
        table[list(self.class_of)] = list(self.class_of.values())
        return table.take(codes)

    def is_ignored(self, codes: np.ndarray) -> np.ndarray:
        return codes == self.ignored if self.ignored else np.zeros(codes.shape, bool)

    def to_target(self, codes: np.ndarray, number: int = 0) -> np.ndarray:
        """Return the training target: the classes, or 1 for the class `number` alone. Ignored voxels get `IGNORED`."""
        classes = self.to_classes(codes)
        target = (classes == number).view(np.uint8) if number else classes
        if self.ignored:
            target[self.is_ignored(codes)] = IGNORED
        return target

    def sample_voxels(self, number: int) -> np.ndarray:
        """Return (N, 3) RAS indices that sample a class, or its largest part where segments overlap."""
        codes = (code for code in self.class_of if self.class_of[code] == number)
        return self.label.points(max(codes, key=self.label.voxel_counts.__getitem__))


def cache_case(case: Case, settings: RunSettings) -> CachedCase:
    """Cache one case, and log its warnings. If the settings have no `labels`, the file's values are the classes."""
    cached = _cache_case(case, open_volume(case.scan), settings, Cache(settings.cache_dir))
    for note in cached.notes:
        logger.warning("%s", note)
    return cached


def _cache_case(case: Case, file: Volume, settings: RunSettings, cache: Cache) -> CachedCase:
    truth = read_ground_truth(case, file, settings.labels, cache, settings.is_class_agnostic)
    scan = cache.scan_of(file)
    image, notes = ModelInput.of(scan, settings), (*scan.notes, *truth.notes)
    if (is_ct := case.dataset.is_ct if case.dataset else None) is None and scan.modality in ("CT", "MR", "PT"):
        is_ct = scan.modality == "CT"
    return CachedCase(truth.label, truth.class_of, notes, truth.ignored, case.name, image, is_ct)


def cache_cases(
    cases: Sequence[Case],
    settings: RunSettings,
    cache: Cache | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
    is_quiet: bool = False,
    known: Sequence[CachedCase] = (),
) -> tuple[list[CachedCase], dict[str, str]]:
    """Return the cases that the model can use, and by name the reason why each other case was skipped.

    Each rank fills its part of the cache, and then finds the other parts there. `on_progress` gets the number done and
    the total. Cases that are `known` from a call with the same labels and channels are not looked up again.
    With `is_quiet`, no warnings are logged.
    """
    store = cache or Cache(settings.cache_dir)
    counts = Counter(case.name for case in cases)  # folders that a caller has joined may share names
    known_by_name = {case.name: case for case in known if counts[case.name] == 1}

    def fill(part: Sequence[Case], is_first_pass: bool) -> tuple[list[CachedCase], dict[str, str]]:
        cached, skipped = [], {}
        for done, case in enumerate(with_progress(part, len(part), "Preparing scans"), start=1):
            try:
                header = checked_header(case, settings)
                if found := known_by_name.get(case.name):
                    cached.append(replace(found, image=ModelInput.of(found.image.scan, settings)))
                else:
                    cached.append(_cache_case(case, header, settings, store))
                warnings = cached[-1].notes
            except LowmemError as error:
                if isinstance(error, DiskError) and not isinstance(error, TooLargeError):
                    raise
                skipped[case.name], warnings = str(error), (f"Skipping {case.name}: {error}",)
            for warning in warnings if is_first_pass and not is_quiet else ():
                logger.warning("%s", warning)
            if on_progress and is_first_pass:
                on_progress(min(done * group.size, len(cases)), len(cases))
        return cached, skipped

    if len({tuple(names) for names in group.gather([case.name for case in cases])}) > 1:
        raise LowmemError("The hosts see different cases. Give each the same folder.")
    cached, skipped = fill(group.shard(cases), is_first_pass=True)
    if group.size > 1:
        group.gather(None)  # wait for the other ranks' parts
        cached, skipped = fill(cases, is_first_pass=False)
        skipped = {name: reason for reasons in group.gather(skipped) for name, reason in reasons.items()}
    if not (cached := [case for case in cached if case.name not in skipped]):
        raise nothing_usable(skipped)
    return cached, skipped
