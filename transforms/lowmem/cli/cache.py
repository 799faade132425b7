"""`lowmem cache list`, `prepare` and `clear`."""

import argparse
import logging
from pathlib import Path

from lowmem.cache.entry import disk_bytes
from lowmem.cache.store import Cache
from lowmem.cli.options import add_model_options, make_command, model_from, settings_from
from lowmem.data.cases import labelled_cases
from lowmem.errors import LowmemError
from lowmem.preprocessing.model_input import ModelInput
from lowmem.utils.progress import with_progress
from lowmem.volumes.search import find_scans, scans_at

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", required=True, metavar="ACTION")
    for name, summary, run in [
        ("list", "Show what is cached.", run_list),
        ("prepare", "Cache scans and labels; with --model, measure intensities too.", run_prepare),
        ("clear", "Delete every cached copy that is not in use. Scans and labels stay as they are.", run_clear),
    ]:
        action = actions.add_parser(name, help=summary, description=summary)
        make_command(action, run)
        add_model_options(action, required=False)
        if run is run_prepare:
            action.add_argument(
                "paths", nargs="+", type=Path, metavar="PATH", help="scans, or folders of scans and labels"
            )


def run_list(args: argparse.Namespace) -> int:
    cache = Cache(settings_from(args).cache_dir)
    for entry in sorted(cache.entries(), key=lambda entry: entry.source):
        kind, shape = entry.folder.name.partition("-")[0], "x".join(map(str, entry.geometry.shape))
        print(f"{kind:<5} {disk_bytes(entry.folder) / 1e6:8.1f} MB  {shape:>14}  {entry.source}")
    print(_summary(cache))
    return 0


def run_prepare(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    files = [file for path in args.paths for file in _scans_and_labels(path).items()]
    failed, can_measure = 0, args.model and not {"spacing", "intensity"} & set(model_from(args).to_choose())
    with Cache(settings.cache_dir, settings.cache_limit) as cache:
        for scan, label in with_progress(files, len(files), "Preparing scans"):
            try:
                entry = cache.scan(scan)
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


def run_clear(args: argparse.Namespace) -> int:
    cache = Cache(settings_from(args).cache_dir)
    sizes = {entry.folder: disk_bytes(entry.folder) for entry in cache.entries()}
    cache.clear()
    deleted = [size for folder, size in sizes.items() if not folder.exists()]
    print(f"Deleted {len(deleted)} cached volume(s), {sum(deleted) / 1e6:.1f} MB, in {cache.root}")
    if kept := len(sizes) - len(deleted):
        print(f"{kept} are in use by a Run or a Train, and are kept.")
    return 0


def _scans_and_labels(path: Path) -> dict[Path, Path | None]:
    """Of a folder with a file for each structure, Train caches only the files that its model has labels for."""
    labelled = {case.scan: None if case.label.is_dir() else case.label for case in labelled_cases(path)}
    scans = find_scans(path).scans if labelled else scans_at(path)
    return {**dict.fromkeys(scan.path for scan in scans), **labelled}


def _summary(cache: Cache) -> str:
    sizes = [disk_bytes(entry.folder) for entry in cache.entries()]
    return f"{len(sizes)} cached volume(s), {sum(sizes) / 1e6:.1f} MB, in {cache.root}"
