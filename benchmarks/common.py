"""Options and data that the benchmarks share."""

import argparse
import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from lowmem.utils.units import GIB
from lowmem.volumes.files import split_name
from sample_data.phantom import REFERENCE_SHAPE, write_phantom


def make_parser(
    name: str, summary: str | None, spacing_mm: float, slices: int = 500, in_ram: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{name}", description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_scan(parser, slices)
    parser.add_argument("--spacing", type=float, default=spacing_mm, help="of the model, in mm")
    if in_ram:
        parser.add_argument("--classes", type=int, default=13, help="with the background")
        add_cap(parser)
    return parser


def add_scan(parser: argparse.ArgumentParser, slices: int = 500) -> None:
    parser.add_argument("--scan", type=Path, help="instead of a phantom; its label is labels/final/NAME beside it")
    parser.add_argument("--slices", type=int, default=slices, help="of the 512×512 phantom")
    parser.add_argument("--work-dir", type=Path, help="for copies and caches, instead of the temporary folder")


def add_cap(parser: argparse.ArgumentParser) -> None:
    cap_gib = round(0.85 * psutil.virtual_memory().available / GIB - 1)
    parser.add_argument("--cap", type=float, default=cap_gib, help="GiB above idle at which an app is ended")


@contextmanager
def workspace(args: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """A scratch folder, and the scan to work on."""
    with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-", dir=args.work_dir) as name:
        folder = Path(name).resolve()
        scan = args.scan.resolve() if args.scan else folder / "phantom" / "phantom.nii.gz"
        if not args.scan:
            write_phantom(scan, label_of(scan), seed=0, shape=(*REFERENCE_SHAPE[:2], args.slices))
        yield folder, scan


def label_of(scan: Path) -> Path:
    return scan.parent / "labels" / "final" / scan.name


def make_studies(folder: Path, scan: Path, count: int = 1, labelled: bool = False) -> Path:
    """Copies called `scan0` and so on. Each ends in another empty gzip member, so no cache can share them."""
    (folder / "labels" / "final").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        copy = folder / f"scan{number}{split_name(scan)[1]}"
        for source, target in [(scan, copy), (label_of(scan), label_of(copy))][: 1 + labelled]:
            shutil.copyfile(source, target)
            if number:
                with target.open("ab") as file:
                    file.write(gzip.compress(b"", mtime=number))
    return folder
