"""Segment many scans, in one process or in several, and sum them up."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import is_torchelastic_launched

from lowmem.batch.paths import distinct_names, names_one_file, scans_to_segment
from lowmem.batch.review import review_path
from lowmem.batch.table import TABLE_SUFFIXES
from lowmem.batch.worker import BatchOptions, Worker
from lowmem.data.mask_records import records_folder
from lowmem.devices.process_group import joined_group
from lowmem.errors import LowmemError
from lowmem.inference.formats import asked_format
from lowmem.inference.resident import loaded_sam
from lowmem.inference.segment import Segmentation
from lowmem.models.model import Model
from lowmem.models.networks import check_network
from lowmem.models.pipeline import Pipeline, stages_of
from lowmem.models.sam import SamModel
from lowmem.settings.mask_formats import PER_STRUCTURE
from lowmem.utils.atomic import remove_abandoned
from lowmem.utils.progress import with_progress
from lowmem.utils.tables import check_output_file

logger = logging.getLogger(__name__)

Paths = str | Path | Iterable[str | Path]


@dataclass(frozen=True)
class Batch:
    """`segment_batch` returns this account of the scans, by their names."""

    masks: dict[str, Path]  # including those that were there already
    skipped: list[str]  # the scans that had a mask already
    failed: dict[str, str]  # the scans without a new mask, or without their statistics, and why
    review: Path | None  # the page for review


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))


def segment_batch(
    scans: Paths,
    model: Model | Pipeline,
    output: str | Path,
    *,
    format: str | None = None,
    statistics: str | Path | None = None,
    review: bool | str | Path = True,
    preview: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    declared_values: bool = True,
) -> Batch:
    """Write a mask for each scan in these files or folders into the folder `output`, as `lowmem segment` does.

    `format` is nifti, nrrd, seg-nrrd, dicom-seg, rtstruct or per-structure. By default a mask has its scan's format.
    `statistics` is a .csv or .json file for the figures of each scan and structure. `review` is the file for the page
    for review, or False for none. By default, several scans get OUTPUT.review.html. With `preview`, each mask gets a
    PNG. Masks that exist are an error, unless you `overwrite` them, or `resume` and keep them.
    A scan that fails does not stop the others, so look at the result's `failed`.
    Under `torchrun`, every rank calls this and gets the same result.
    """
    if overwrite and resume:
        raise LowmemError("Masks that exist are either replaced or kept. Give overwrite or resume, and not both.")
    table = None if statistics is None else Path(statistics)
    page = review if isinstance(review, bool) else Path(review)
    options = BatchOptions(asked_format(format), table, page, preview, overwrite, resume, declared_values)
    return run_batch(as_paths(scans), model, Path(output), options, lambda result: logger.info("%s", result.path))


def run_batch(
    paths: list[Path],
    model: Model | Pipeline,
    output: Path,
    options: BatchOptions,
    on_mask: Callable[[Segmentation], None],
) -> Batch:
    """Find the scans, refuse what cannot be written, segment this rank's share, and write the table and the page."""
    if options.statistics:
        check_output_file(options.statistics, TABLE_SUFFIXES)
    with joined_group() as group, tempfile.TemporaryDirectory(prefix="lowmem-") as scratch:
        model = model.with_request({"device": group.take_device(stages_of(model)[0].configured.device)})
        scans = scans_to_segment(paths, output, stages_of(model)[0].run_settings())
        names = distinct_names(scans)
        # One scan leaves nothing beside its mask, unless it is measured into a folder that others may share.
        is_shared = options.statistics and options.format != PER_STRUCTURE and not names_one_file(output)
        records = (records_folder(output) if len(scans) > 1 or is_shared else None) or Path(scratch)
        review = review_path(options.review, output, len(scans))
        worker = Worker(model, options, records, review, on_mask)
        may_exist = options.overwrite or options.resume or group.size > 1 or is_torchelastic_launched()
        masks = worker.mask_paths(paths, scans, output, may_exist)
        done = {path for path, mask in masks.items() if not options.overwrite and worker.exists(mask)}
        if len({tuple(each) for each in group.gather([mask.name for mask in masks.values()])}) > 1:
            raise LowmemError("The hosts see different scans. Give each the same folder.")
        if options.clicks and len(masks) > 1:
            raise LowmemError("--click names voxels of one scan. Give only that scan.")
        for stage in stages_of(model):  # A fault of the model is reported once, not for every scan.
            _check_model(stage)
        remove_abandoned(records, *{mask if worker.is_per_structure else mask.parent for mask in masks.values()})
        if review and options.overwrite:  # After a kill, it would show masks that have been replaced.
            review.unlink(missing_ok=True)

        # A mask that exists is complete. No rank may fail before all are done, or torchrun would end the others.
        share, failed = group.shard(scans), {}
        due = [scan for scan in share if scan.path not in done]
        for scan in with_progress(due, len(due), "Scans"):
            if error := worker.segment(scan, names[scan.path], masks[scan.path]):
                failed[names[scan.path]] = error
        outcomes = group.gather((failed, [names[scan.path] for scan in share if scan.path in done]))
        failed = {name: error for errors, _ in outcomes for name, error in errors.items()}
        listed = [(scan, names[scan.path], masks[scan.path]) for scan in scans]
        failed |= group.broadcast(lambda: worker.sum_up(listed, failed))
    skipped = [name for _, kept in outcomes for name in kept]
    return Batch({name: mask for _, name, mask in listed if name not in failed}, skipped, failed, review)


def _check_model(model: Model) -> None:
    if isinstance(model, SamModel):
        loaded_sam(model)
        return
    for network in model.served().networks():
        check_network(network)
