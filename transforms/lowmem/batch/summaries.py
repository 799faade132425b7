"""Make the record of a mask, from the summary that its Run has filled or from the mask's file."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from lowmem.cache.arrays import BLOCK
from lowmem.cache.entry import Entry
from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.ground_truth import GroundTruth
from lowmem.data.mask_reading import class_layers, read_mask
from lowmem.data.mask_records import ScanRecord, as_text
from lowmem.postprocessing.summary import MaskSummary
from lowmem.volumes.aliases import Aliases
from lowmem.volumes.geometry import spans, whole, with_span
from lowmem.volumes.limits import slices_at_once
from lowmem.volumes.volume import Volume


def record_of(name: str, scan: Volume, summary: MaskSummary, notes: Iterable[str]) -> ScanRecord:
    numbered = [f"channel{number}" for number in range(scan.channels)]
    return ScanRecord(
        scan=name,
        patient=scan.series.patient if scan.series else "",
        notes=as_text(notes),
        channels=list(scan.channel_names) or numbered,
        units=list(scan.units) or [""] * scan.channels,
        structures=summary.statistics(),
    )


def summarise_file(
    case: Case, scan: Volume, labels: Mapping[str, int], cache: Cache, aliases: Aliases | None = None, merged: str = ""
) -> tuple[MaskSummary, list[str]]:
    """Return the summary of these `labels` in the case's mask, and any warnings. Overlapping ones count whole."""
    entry, summary = cache.scan_of(scan), MaskSummary()
    summary.begin(entry, entry.geometry, [merged] if merged else list(labels))
    if not labels:
        return summary, [*entry.notes, f"{case.label} is empty."]
    truth = read_mask(case, scan, labels, cache, aliases or {}, merged)
    add_cached_mask(summary, truth)
    return summary, [*entry.notes, *(truth.notes if truth.label.voxel_counts else ())]


def add_cached_mask(summary: MaskSummary, truth: GroundTruth) -> None:
    for (table,) in class_layers([truth], truth.present):
        summary.add_slabs(table[codes] for codes in _slabs(truth.label))


def _slabs(label: Entry) -> Iterator[np.ndarray]:
    shape = label.geometry.shape
    return (label.read(with_span(whole(shape), 2, span)) for span in spans(shape[2], slices_at_once(shape, BLOCK)))
