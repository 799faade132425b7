"""List, fill or empty the disk cache: `lowmem cache`."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lowmem.cache.entry import disk_bytes
from lowmem.cache.store import Cache
from lowmem.cli.options import model_from, settings_from
from lowmem.data.case import Case
from lowmem.data.case_channels import survey_for_training
from lowmem.data.cases import labelled_cases
from lowmem.data.survey import case_header
from lowmem.errors import LowmemError
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.grouping import ModelScan, scans_for_model
from lowmem.volumes.names import extension_of
from lowmem.volumes.scans import open_scan
from lowmem.volumes.search import find_scans, scans_at
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    return {"list": _list, "prepare": _prepare, "clear": _clear}[args.action](args)


def _list(args: argparse.Namespace) -> int:
    cache = Cache(settings_from(args).cache_dir)
    for entry in sorted(cache.entries(), key=lambda entry: entry.source):
        kind, shape = entry.folder.name.partition("-")[0], "x".join(map(str, entry.geometry.shape))
        print(f"{kind:<5} {disk_bytes(entry.folder) / 1e6:8.1f} MB  {shape:>14}  {entry.source}")
    print(_summary(cache))
    return 0


def _prepare(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    labelled = {path: labelled_cases(path) for path in args.paths}
    if is_trainable := bool(args.model) and model_from(args).is_trainable:
        model, _ = survey_for_training(model_from(args), [case for cases in labelled.values() for case in cases])
        settings = model.training_settings()
    files = [file for path, cases in labelled.items() for file in _scans_and_labels(path, cases, settings)]
    failed, can_measure = 0, is_trainable and not {"spacing", "intensity"} & set(model_from(args).to_choose())
    with Cache(settings.cache_dir, settings.cache_limit) as cache:
        for open_it, label in with_progress(files, len(files), "Preparing scans"):
            try:
                entry = cache.scan_of(open_it())
                if can_measure:
                    ModelInput.of(entry, settings)
                for note in entry.notes + (cache.label(label).notes if label else ()):
                    logger.warning("%s", note)
            except LowmemError as error:
                logger.error("%s", error)
                failed += 1
    print(_summary(cache))
    if failed:
        raise LowmemError(f"{failed} of {len(files)} scan(s) could not be prepared.")
    return 0


def _clear(args: argparse.Namespace) -> int:
    cache = Cache(settings_from(args).cache_dir)
    sizes = {entry.folder: disk_bytes(entry.folder) for entry in cache.entries()}
    cache.clear()
    deleted = [size for folder, size in sizes.items() if not folder.exists()]
    print(f"Deleted {len(deleted)} cached volume(s), {sum(deleted) / 1e6:.1f} MB, in {cache.root}")
    if kept := len(sizes) - len(deleted):
        print(f"{kept} are in use by a Run or a Train, and are kept.")
    return 0


def _scans_and_labels(
    path: Path, cases: list[Case], settings: RunSettings
) -> list[tuple[Callable[[], Volume], Path | None]]:
    """Pair what opens each scan with its label. Train reads only a part of a folder of structures or a DICOM label."""

    def open_found(scan: ModelScan) -> Volume:
        return open_scan(scan.source(), settings)

    def open_case(case: Case) -> Volume:
        return case_header(case, settings) if settings.channel_names else open_scan(case.scan, settings)

    known = {case.scan for case in cases}
    known |= {scan.path for case in cases for scan in case.candidates if settings.channel_names}
    found = [scan for scan in (find_scans(path).scans if cases else scans_at(path)) if scan.path not in known]
    others = [(partial(open_found, scan), None) for scan in scans_for_model(found, settings) if scan.path not in known]
    return [*others, *((partial(open_case, case), case.label if extension_of(case.label) else None) for case in cases)]


def _summary(cache: Cache) -> str:
    sizes = [disk_bytes(entry.folder) for entry in cache.entries()]
    return f"{len(sizes)} cached volume(s), {sum(sizes) / 1e6:.1f} MB, in {cache.root}"
