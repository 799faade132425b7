"""Put labelled scans into the cache."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.ground_truth import IGNORED, GroundTruth, read_ground_truth
from lowmem.data.survey import case_header, checked_header, nothing_usable, refuse_regions
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.errors import DiskError, LowmemError, TooLargeError
from lowmem.inference.decoding import paint_order
from lowmem.models.training_ranges import swapped_channels
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.files import open_label
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedCase(GroundTruth):
    """A cached case adds the scan to its ground truth. It takes a few kilobytes, whatever the scan's size."""

    name: str
    image: ModelInput
    is_ct: bool | None  # None unless its data set or its DICOM header says
    modalities: tuple[str, ...] = field(default=(), kw_only=True)  # of each channel by its DICOM header, or empty
    has_sigmoid: bool = field(default=False, kw_only=True)  # the model learns and is scored on each label by itself
    # In a painted label, the classes that were painted earlier may or may not lie beneath a code.
    hidden: Mapping[int, tuple[int, ...]] = field(default_factory=dict, kw_only=True)

    def renumbered(self, numbers: Sequence[int]) -> "CachedCase":
        """Return the case for a model in which class n is `numbers[n - 1]`. That is 0 if the model lacks it."""
        beneath, hidden = (
            {code: tuple(numbers[n - 1] for n in own) for code, own in each.items()}
            for each in (self.beneath, self.hidden)
        )
        class_of = {code: numbers[n - 1] for code, n in self.class_of.items()}
        return replace(self, class_of=class_of, beneath=beneath, hidden=hidden)

    def membership(self, labels: int) -> np.ndarray:
        """Return a (labels, combinations) int8 table of 1 inside a label, 0 outside, and -1 where that is not known."""
        codes = sorted(self.label.voxel_counts)
        table = np.zeros((max([labels, *self.present]) + 1, len(codes) + 1), np.int8)
        for combination, code in enumerate(codes, start=1):
            table[slice(None) if code == self.ignored else list(self.hidden.get(code, ())), combination] = -1
            table[list(self.classes_of(code)), combination] = 1
        return table[1 : labels + 1]

    def to_combinations(self, codes: np.ndarray) -> np.ndarray:
        """Turn codes read from `label` into int32 columns of `membership`."""
        present = sorted(self.label.voxel_counts)
        table = np.zeros(max(present, default=0) + 1, np.int32)
        table[present] = range(1, len(present) + 1)
        return table.take(codes)

    def to_classes(self, codes: np.ndarray) -> np.ndarray:
        """Turn codes read from `label` into uint8 classes. Ignored voxels come out as background."""
        table = np.zeros(max(self.label.voxel_counts, default=0) + 1, np.uint8)
        table[list(self.class_of)] = list(self.class_of.values())
        return table.take(codes)

    def is_ignored(self, codes: np.ndarray) -> np.ndarray:
        return codes == self.ignored if self.ignored else np.zeros(codes.shape, bool)

    def to_target(self, codes: np.ndarray, number: int = 0) -> np.ndarray:
        """Return the training target: the classes, or 1 for the class `number` alone. Ignored voxels get `IGNORED`.

        Under a sigmoid, the target is the combinations of labels, so that its size does not follow their number.
        """
        if self.has_sigmoid:
            return self.to_combinations(codes)
        classes = self.to_classes(codes)
        target = (classes == number).view(np.uint8) if number else classes
        if self.ignored:
            target[self.is_ignored(codes)] = IGNORED
        return target

    def sample_voxels(self, number: int) -> np.ndarray:
        """Return (N, 3) RAS indices that sample a class, or its largest part where segments overlap."""
        return self.label.points(max(self.codes_of(number), key=self.label.voxel_counts.__getitem__))


def flattened_note(label: str) -> str:
    return (
        f"{label} was submitted with one label in each voxel, so a model whose labels may overlap learns that they "
        "do not. In Slicer's MONAI Label settings, allow overlapping segmentations and set the file extension to "
        ".seg.nrrd. Then Submit again."
    )


def cache_case(case: Case, settings: RunSettings) -> CachedCase:
    """Cache one case, and log its warnings. If the settings have no `labels`, the file's values are the classes."""
    cached = _cache_case(case, case_header(case, settings), settings, Cache(settings.cache_dir))
    for note in cached.notes:
        logger.warning("%s", note)
    return cached


def _cache_case(case: Case, file: Volume, settings: RunSettings, cache: Cache) -> CachedCase:
    refuse_regions([case], settings)
    has_sigmoid = settings.activation == "sigmoid"
    truth = read_ground_truth(
        case, file, settings.labels, cache, settings.is_class_agnostic, has_sigmoid, settings.aliases
    )
    if fault := swapped_channels(scan := cache.scan_of(file), settings):
        raise LowmemError(fault)
    image, notes = ModelInput.of(scan, settings), (*scan.notes, *truth.notes)
    if (is_ct := case.dataset.is_ct if case.dataset else None) is None and scan.modality in ("CT", "MR", "PT"):
        is_ct = scan.modality == "CT"
    hidden = {}
    if has_sigmoid and truth.is_plain and settings.painted:
        order = paint_order(settings)
        hidden = {code: order[: order.index(number)] for code, number in truth.class_of.items()}
    elif has_sigmoid and truth.is_plain and case.names and len(truth.present) > 1:
        is_flattened = not open_label(case.label).segment_names  # A .seg.nrrd file would have kept any overlap.
        notes += (flattened_note(str(case.label)),) if is_flattened else ()
    if case.title:  # The notes name its files, whose names are only UIDs.
        notes = tuple(f"{case.title}: {note}" for note in notes)
    known = vars(replace(truth, notes=notes))
    known["modalities"] = tuple(part.modality or "" for part in file.parts or [file] * file.channels)
    return CachedCase(**known, name=case.name, image=image, is_ct=is_ct, has_sigmoid=has_sigmoid, hidden=hidden)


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
                skipped[case.name], warnings = str(error), (f"Skipping {case.display_name}: {error}",)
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
