"""Do a batch's work on one scan at a time. Nothing of a scan stays in memory once it is done."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from lowmem.batch.paths import mask_paths, structure_folders
from lowmem.batch.preview import as_jpeg, draw_preview, preview_path
from lowmem.batch.review import write_review
from lowmem.batch.summaries import record_of, summarise_file
from lowmem.batch.table import write_table
from lowmem.cache.entry import key_of
from lowmem.cache.keys import digest, file_signature, hash_files
from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.mask_records import ScanRecord, as_text, mask_sha256, read_record, record_path, write_record
from lowmem.errors import LowmemError
from lowmem.inference.clicks import BACKGROUND, make_prompt, named_clicks
from lowmem.inference.formats import format_of
from lowmem.inference.input_modes import input_mode
from lowmem.inference.output import check_output, needs_layers
from lowmem.inference.segment import Segmentation, make_request, run_request
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline, stages_of
from lowmem.models.sam import SamModel
from lowmem.postprocessing.summary import MaskSummary
from lowmem.reporting.overlays import with_legend
from lowmem.settings.mask_formats import PER_STRUCTURE
from lowmem.settings.schema import RunSettings
from lowmem.utils.atomic import atomic_write
from lowmem.utils.label_names import name_key
from lowmem.utils.progress import with_progress
from lowmem.utils.text import list_text
from lowmem.volumes.alignment import shares_grid
from lowmem.volumes.dicom.label_files import read_label_file
from lowmem.volumes.files import open_label
from lowmem.volumes.grouping import ModelScan
from lowmem.volumes.names import structure_files
from lowmem.volumes.scans import open_scan
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)

_BOX_NOTE = "Only a box of the scan was segmented, so a structure that reaches beyond it is measured in part."
_UNKNOWN_NOTE = "The mask was there already. Its values are taken for this model's, and its warnings are not known."
_CHANGED_NOTE = "The mask has been changed since the model wrote it, and is measured as it is now."
_UNMEASURED_NOTE = "The mask was there already. To have it measured and drawn, add --statistics FILE or --review FILE."
_WEIGHTS_NOTE = "The mask was made with other weights than the present ones."


class _OtherScanError(LowmemError):
    """A mask that exists has a scan's name, but was made for another scan."""


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `segment_batch` explain these, and those of `segment` the last two."""

    format: str | None = None
    statistics: Path | None = None
    review: bool | Path = True
    preview: bool = False
    overwrite: bool = False
    resume: bool = False
    declared_values: bool = True
    roi: Sequence[float] | None = None
    clicks: Mapping[str, Sequence[Sequence[float]]] | None = None


@dataclass(frozen=True)
class Worker:
    """A worker writes the masks and their records, and at the end the table and the page."""

    model: Model | Pipeline
    options: BatchOptions
    records: Path  # the folder for them
    review: Path | None
    on_mask: Callable[[Segmentation], None]

    @cached_property
    def _input_settings(self) -> RunSettings:
        return stages_of(self.model)[0].run_settings()

    @cached_property
    def _settings(self) -> RunSettings:
        return stages_of(self.model)[-1].run_settings()

    @property
    def is_per_structure(self) -> bool:
        return self.options.format == PER_STRUCTURE

    @property
    def _keeps_records(self) -> bool:
        return bool(self.review or self.options.statistics)

    @cached_property
    def _structures(self) -> list[str]:
        """List the labels that a mask can have."""
        settings, clicks = self._settings, self.options.clicks
        if settings.is_class_agnostic and (named := [name for name in clicks or () if name_key(name) != BACKGROUND]):
            return named
        return [settings.merged] if settings.merged else list(settings.mask_labels)

    def _labels(self, scan: Volume) -> dict[str, int]:
        """Return the value that a Run would give each label in the mask."""
        labels = {name: 1 if self._settings.merged else self._settings.labels.get(name, 1) for name in self._structures}
        if self.options.clicks and not isinstance(self.model, SamModel):
            named = named_clicks(self.options.clicks, scan)
            labels = make_prompt(input_mode(self._settings), named, self.model.name).labels
        return labels if self.options.declared_values else {name: n for n, name in enumerate(labels, start=1)}

    def mask_paths(self, given: list[Path], scans: list[ModelScan], output: Path, may_exist: bool) -> dict[Path, Path]:
        """Map each scan's path to its mask's file, or to the folder for its structures."""
        format = self.options.format
        if self.is_per_structure:
            # A folder of scans that happens to hold only one is still a folder of scans.
            is_one_scan = len(given) == len(scans) == 1 and bool(scans[0].summary or not given[0].is_dir())
            return structure_folders(scans, output, self._structures, may_exist, is_one_scan)
        masks = mask_paths(scans, output, may_exist, format or ("seg-nrrd" if needs_layers(self._settings) else None))
        for mask in masks.values():
            check_output(mask, format_of(mask, format), self._settings)
        return masks

    def exists(self, mask: Path) -> bool:
        """Return whether a scan has its mask. A model that crops writes only the structures that it has found."""
        if not self.is_per_structure:
            return mask.exists()
        found = [file.exists() for file in structure_files(mask, self._structures).values()]
        if any(found) and not all(found) and not self._settings.is_cropped:
            raise LowmemError(f"{mask} has files for only some of the structures. Add --overwrite, or move them away.")
        return any(found)

    def segment(self, scan: ModelScan, name: str, mask: Path) -> str:
        """Write a scan's mask and its record. Return why there is no mask, or else an empty text."""
        options = self.options
        summary = MaskSummary() if self._keeps_records or options.preview else None
        try:
            volume = open_scan(scan.source(), self._input_settings)
            request = make_request(
                volume, self.model, mask, options.format, options.declared_values, options.roi, options.clicks
            )
            result = run_request(volume, self.model, replace(request, summary=summary))
        except LowmemError as error:
            logger.error("No mask for %s: %s", scan.path.name, error)
            return str(error)
        try:
            preview_path(mask).unlink(missing_ok=True)  # It would show the mask that has been replaced.
            record_path(self.records, mask).unlink(missing_ok=True)
            if summary:
                notes = [*result.notes, *([_BOX_NOTE] if options.roi else [])]
                record = record_of(name, volume, summary, notes)
                self._store(record, scan, summary, result.labels, mask, self._weights_sha256)
        except (LowmemError, OSError) as error:
            logger.error("No preview or record for %s: %s", scan.path.name, error)
        self.on_mask(result)
        return ""

    def sum_up(self, scans: Sequence[tuple[ModelScan, str, Path]], failed: Mapping[str, str]) -> dict[str, str]:
        """Write the page and the table for these scans, names and masks. Return those that turn out to have failed."""
        if not self._keeps_records:
            return {}
        errors, turned_out, names = dict(failed), {}, {mask: name for _, name, mask in scans}
        for scan, name, mask in with_progress(scans, len(scans), "Summing up"):
            try:
                if name not in failed:
                    self._check_record(scan, name, mask)
            except (LowmemError, OSError) as error:
                logger.error("The mask of %s cannot be measured: %s", scan.path.name, error)
                errors[name] = str(error)
                if self.options.statistics or isinstance(error, _OtherScanError):
                    turned_out[name] = str(error)
        weights = self._weights_sha256

        def read(mask: Path) -> ScanRecord:
            if (name := names[mask]) in errors:
                return ScanRecord(scan=name, error=as_text([errors[name]])[0])
            record = read_record(record_path(self.records, mask)) or ScanRecord(scan=name, notes=[_UNMEASURED_NOTE])
            is_by_others = record.weights_sha256 not in ("", weights)
            return record.model_copy(update={"notes": [*record.notes, _WEIGHTS_NOTE]}) if is_by_others else record

        if by_others := [record.scan for record in map(read, names) if _WEIGHTS_NOTE in record.notes]:
            message = "Other weights have made the masks of %s. To make them all with these, add --overwrite."
            logger.warning(message, list_text(by_others))
        if self.review:
            try:
                write_review(self.review, self.model.name, list(names), read)
            except OSError as error:  # The masks are what was asked for.
                logger.error("The page for review cannot be written: %s", error)
        if self.options.statistics:
            write_table(self.options.statistics, lambda: map(read, names))
        return turned_out

    @property
    def _weights_sha256(self) -> str:
        path = stages_of(self.model)[-1].served_path()
        return _sha256_of(path, file_signature(path))

    def _check_record(self, scan: ModelScan, name: str, mask: Path) -> None:
        """Make sure that a mask is this scan's, and measure it unless there is a record of its files as they are."""
        earlier = read_record(record_path(self.records, mask))
        is_unchanged = earlier and earlier.mask_sha256 == mask_sha256(mask)
        if earlier and is_unchanged and earlier.source == _source_of(scan):
            return
        # Measuring reads the whole scan, which nobody expects of a batch that only skips what is done.
        if not (earlier or self.options.statistics or isinstance(self.options.review, Path)):
            return
        volume = open_scan(scan.source(), self._input_settings)
        with Cache(self._settings.cache_dir, self._settings.cache_limit) as cache:
            is_same_scan = earlier and (
                earlier.source == _source_of(scan) or earlier.scan_key == key_of(cache.scan_of(volume).folder)
            )
            if not (is_same_scan if earlier else _may_belong_to(mask, volume)):
                raise _OtherScanError(f"{mask} is the mask of another scan than {scan.path}. Choose another --output.")
            labels = earlier.labels if earlier else self._labels(volume)
            summary, notes = summarise_file(Case(name, scan.path, mask), volume, labels, cache)
            notes += [] if is_unchanged else [_CHANGED_NOTE if earlier else _UNKNOWN_NOTE]
            for note in notes:
                logger.warning("%s: %s", mask.name, note)
            record = record_of(name, volume, summary, [*(earlier.notes if earlier else ()), *notes])
            self._store(record, scan, summary, labels, mask, earlier.weights_sha256 if earlier else "")

    def _store(
        self,
        record: ScanRecord,
        scan: ModelScan,
        summary: MaskSummary,
        labels: dict[str, int],
        mask: Path,
        weights: str,
    ) -> None:
        picture, legend = draw_preview(summary)
        if self._keeps_records:
            of_mask = {
                "labels": labels,
                "mask_sha256": mask_sha256(mask),
                "preview": as_jpeg(picture),
                "legend": legend,
            }
            origin = {"weights_sha256": weights, "source": _source_of(scan), "scan_key": key_of(summary.scan.folder)}
            write_record(record_path(self.records, mask), record.model_copy(update=of_mask | origin))
        if self.options.preview:
            with atomic_write(preview_path(mask)) as file:
                file.write(with_legend(picture, legend))


def _source_of(scan: ModelScan) -> str:
    """Return what tells a scan from another of its name, without reading it."""
    place = f"{scan.series.patient} {scan.series.uid}" if scan.series and scan.series.uid else scan.path.resolve()
    return digest(str(place))


def _may_belong_to(mask: Path, scan: Volume) -> bool:
    """Return False for a mask that refers to another series or, unless it is DICOM, lies on another grid."""
    if dicom := read_label_file(mask):
        return bool(scan.series and scan.series.uid in dicom.series_uids)
    return shares_grid(open_label(mask), scan)


@lru_cache(maxsize=4)
def _sha256_of(path: Path, signature: str) -> str:
    return hash_files([path])
