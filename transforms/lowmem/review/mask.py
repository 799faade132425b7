"""Open a mask for review: name its structures as Train would, measure them, and find a voxel in each."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from lowmem.batch.summaries import add_cached_mask
from lowmem.cache.store import Cache
from lowmem.data.case import Case
from lowmem.data.ground_truth import GroundTruth
from lowmem.data.mask_reading import named_values, own_labels, read_mask
from lowmem.errors import LowmemError
from lowmem.postprocessing.statistics import StructureStatistics
from lowmem.postprocessing.summary import MaskSummary
from lowmem.reporting.overlays import central_voxel
from lowmem.review.scan import ShownScan
from lowmem.settings.schema import RunSettings
from lowmem.settings.values import MOST_LABELS
from lowmem.utils.colours import class_colour
from lowmem.volumes.aliases import label_for
from lowmem.volumes.labels import class_named

_STATISTICS = TypeAdapter(list[StructureStatistics])


@dataclass(frozen=True)
class ShownMask:
    """A shown mask lies in the cache, on its scan's grid. Its structures are numbered from 1, found or not."""

    truth: GroundTruth
    structures: list[StructureStatistics]
    colours: list[int]  # the class whose colour each structure has
    has_names: bool  # Otherwise, a model's labels have named its values.

    @classmethod
    def open(cls, case: Case, scan: ShownScan, settings: RunSettings, cache: Cache) -> "ShownMask":
        """Read the case's label. The model with `settings` gives the colours, and the names if the label has none."""
        has_names = bool(named_values(case, scan.volume))
        labels = _own_labels(case, scan, settings) if has_names else _labels_by_value(case, scan, settings, cache)
        truth = read_mask(case, scan.volume, labels, cache, {})
        others = iter(range(len(settings.labels) + 1, 2 * MOST_LABELS + 1))
        colours = [_class_of(name, settings) or next(others) for name in labels]
        return cls(truth, _statistics(truth, scan, list(labels)), colours, has_names)

    @property
    def names(self) -> list[str]:
        return [structure.name for structure in self.structures]

    @property
    def found(self) -> list[str]:
        return [structure.name for structure in self.structures if structure.voxels]

    def description(self) -> dict[str, Any]:
        """Return the legend as JSON. Under `codes`, each code of a slice has its structures, the smallest first."""
        return {
            "structures": [self._entry(number) for number in sorted(self.truth.present)],
            "absent": [structure.name for structure in self.structures if not structure.voxels],
            "codes": {code: self.truth.classes_of(code) for code in self.truth.class_of},
        }

    def _entry(self, number: int) -> dict[str, Any]:
        label, structure = self.truth.label, self.structures[number - 1]
        largest_part = max(self.truth.codes_of(number), key=label.voxel_counts.__getitem__)
        return {
            "number": number,
            "name": structure.name,
            "colour": class_colour(self.colours[number - 1]),
            "volume_ml": structure.volume_ml,
            "components": structure.components,
            "touches_edge": structure.touches_edge,
            "means": [channel.mean for channel in structure.intensities],
            "voxel": central_voxel(label.points(largest_part)).tolist(),
        }


def _statistics(truth: GroundTruth, scan: ShownScan, names: list[str]) -> list[StructureStatistics]:
    """Measure the structures, or find them in the cache, since that takes a pass over the scan."""

    def measure() -> Any:
        (summary := MaskSummary()).begin(scan.entry, scan.entry.geometry, names)
        add_cached_mask(summary, truth)
        return _STATISTICS.dump_python(summary.statistics(), mode="json")

    facts = [version("radiology-lowmem"), scan.entry.folder.name, names, truth.class_of, truth.beneath]
    return _STATISTICS.validate_python(truth.label.load_or_compute(f"statistics {facts!a}", measure))


def _class_of(name: str, settings: RunSettings) -> int:
    return class_named(label_for(name, settings.labels, settings.aliases), settings.labels)


def _own_labels(case: Case, scan: ShownScan, settings: RunSettings) -> dict[str, int]:
    """Return the label's own names. The model's values decide how a file is read that has changed since its Submit."""
    declared = [0, *settings.labels.values()]
    own = own_labels([case], scan.volume, {})
    return {name: declared[_class_of(name, settings)] or value for name, value in own.items()} or settings.labels


def _labels_by_value(case: Case, scan: ShownScan, settings: RunSettings, cache: Cache) -> dict[str, int]:
    """Return the model's labels, and one for each further value, so that nothing in the file goes unseen."""
    segments = cache.label(case.label, None, scan.volume, case.more_labels).label_counts.segment_sizes()
    has_channels = any(channel for channel, _ in segments)
    further = set() if has_channels else {value for _, value in segments} - set(settings.labels.values())
    if len(settings.labels) + len(further) > MOST_LABELS:
        raise LowmemError(f"{case.label} holds {len(segments)} values, which are too many to show. Is it a scan?")
    return settings.labels | {f"value {value}": value for value in sorted(further)}
