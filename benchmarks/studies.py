"""What Submit, Next Sample and the answer to Train cost among many scans, against their cost among 100.

With `--dicom`: the server's start on a folder of DICOM series, and the memory that one 500-slice CT takes.
"""

import argparse
import gzip
import json
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import requests

from benchmarks import apps
from benchmarks.models import write_model
from benchmarks.run import run
from benchmarks.server import Server
from lowmem.cache.keys import hash_files
from lowmem.data.submissions import CHECKSUM, RECORDS
from sample_data.dicom import write_series
from sample_data.phantom import REFERENCE_SHAPE, write_phantom

_FEW, _ORGANS, _CAP_GIB = 100, 12, 4
_SIZE = ((32, 32, 24), (1.5, 1.5, 2.0))


def write_studies(folder: Path, count: int, scan: Path, label: Path, info: dict[str, object]) -> Path:
    """Every other scan has been submitted. Each ends in another empty gzip member, so no cache can share them."""
    (folder / "labels" / "final").mkdir(parents=True)
    objects, submitted = {}, info | {CHECKSUM: hash_files([label])}
    for number in range(count):
        name = f"scan{number:05d}.nii.gz"
        (folder / name).write_bytes(scan.read_bytes() + gzip.compress(b"", mtime=number))
        record = {"ext": ".nii.gz", "info": {"ts": 0, "name": name}}
        labels = {"final": {"ext": ".nii.gz", "info": submitted | {"ts": 0, "name": name}}} if number % 2 else {}
        objects[name.removesuffix(".nii.gz")] = {"image": record, "labels": labels}
        if labels:
            shutil.copyfile(label, folder / "labels" / "final" / name)
    head = {"name": "benchmark", "description": "", "images_dir": "."}
    (folder / RECORDS).write_text(json.dumps(head | {"objects": objects}, indent=2))
    return folder


@contextmanager
def asking_for_info(server: Server) -> Iterator[list[float]]:
    """Yield the seconds that each answer took."""
    waits, is_over = list[float](), threading.Event()

    def ask() -> None:
        while not is_over.wait(0.02):
            waits.append(seconds_of(lambda: requests.get(f"{server.url}/info/", timeout=600)))

    (thread := threading.Thread(target=ask)).start()
    try:
        yield waits
    finally:
        is_over.set()
        thread.join()


def seconds_of(request: Callable[[], requests.Response]) -> float:
    start = time.perf_counter()
    request().raise_for_status()
    return time.perf_counter() - start


def measure(server: Server, label: Path, info: dict[str, object], repeats: int) -> dict[str, float]:
    """In seconds. The CPU time takes in all that the server does afterwards, such as following the file events."""
    numbers, process = iter(range(0, _FEW, 2)), psutil.Process(server.process.pid)

    def submit() -> requests.Response:
        url = f"{server.url}/datastore/label?image=scan{next(numbers):05d}"
        return requests.put(url, {"params": json.dumps(info)}, files={"label": (label.name, label.read_bytes())})

    def next_sample() -> requests.Response:
        return requests.post(f"{server.url}/activelearning/random", json={})

    def train() -> requests.Response:
        return requests.post(f"{server.url}/train/{apps.MODEL}", json={})

    def median(request: Callable[[], requests.Response], count: int) -> float:
        seconds = []
        for _ in range(count):
            seconds.append(seconds_of(request))
            if request is train:
                server.client.train_stop()
            time.sleep(0.2)
        return statistics.median(seconds)

    for request in (submit, next_sample, train):
        median(request, 1)
    time.sleep(3)
    cpu_before = sum(process.cpu_times()[:2])
    costs = {"Submit": median(submit, repeats)}
    time.sleep(3)
    costs["Submit, the server's CPU time"] = (sum(process.cpu_times()[:2]) - cpu_before) / repeats
    costs |= {"Next Sample": median(next_sample, repeats), "The answer to Train": median(train, 5)}
    with asking_for_info(server) as waits:
        for request in (submit, next_sample, train):
            median(request, 5)
            requests.get(f"{server.url}/datastore/?output=all").raise_for_status()  # as Slicer does
    return costs | {"/info meanwhile": statistics.median(waits), "/info meanwhile, the longest": max(waits)}


def measure_series(folder: Path, count: int) -> None:
    """The other series have 500 slices too, but tiny ones: finding them costs the same."""
    write_phantom(scan := folder / "scan.nii.gz", None, 0, REFERENCE_SHAPE)
    image, studies = nib.Nifti1Image.from_filename(scan), folder / "studies"
    write_series(studies / "scan0", np.asarray(image.dataobj), image.affine)
    for number in range(1, count):
        write_series(studies / f"scan{number}", np.zeros((2, 2, 500), np.int16), image.affine)
    model = write_model(folder, "probe", _ORGANS + 1, spacing_mm=1.5)

    def download(server: Server) -> None:
        requests.get(f"{server.url}/datastore/image?image=scan0").raise_for_status()

    def upload_again(server: Server) -> None:
        server.client.upload_image(str(scan), "scan0")
        if not (studies / "scan0").is_dir():
            raise RuntimeError("The series was taken for another scan than the file that it was made of.")

    for start in ("first", "second"):
        with apps.ours(model, studies) as server:
            began = time.monotonic()
            with asking_for_info(server) as waits:
                time.sleep(1)
                while server.client.info()["datastore"]["total"] < count and time.monotonic() < began + 3600:
                    time.sleep(0.2)
            offered = f"{count} series are offered within {time.monotonic() - began:.0f} s of the first answer"
            print(f"At the {start} start, {offered}. /info takes up to {max(waits) * 1000:.0f} ms.", flush=True)
            for work in (run, download, upload_again) if start == "second" else ():
                print(f"{work.__name__}: {apps.measure(server, _CAP_GIB, work)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies", description=__doc__)
    parser.add_argument("--scans", type=int, default=10_000, help="half of which have a label")
    parser.add_argument("--repeats", type=int, default=30, choices=range(1, 41), metavar="1..40")
    parser.add_argument("--dicom", type=int, metavar="SERIES", help="measure this many DICOM folders instead")
    args = parser.parse_args()
    if args.dicom:
        with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-") as name:
            return measure_series(Path(name).resolve(), args.dicom)
    costs = []
    for count in (_FEW, max(args.scans, _FEW)):
        with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-") as name:
            folder = Path(name).resolve()
            write_phantom(scan := folder / "scan.nii.gz", label := folder / "label.nii.gz", 0, *_SIZE)
            model = write_model(folder, "probe", _ORGANS + 1, spacing_mm=2.0)
            info: dict[str, object] = {"label_info": [{"name": f"label_{n}", "idx": n} for n in range(1, _ORGANS + 1)]}
            with apps.ours(model, write_studies(folder / "studies", count, scan, label, info)) as server:
                costs.append(measure(server, label, info, args.repeats))
    print(f"| | {_FEW} scans | {args.scans:,} scans | Ratio |\n|---|---|---|---|")
    for what, few in costs[0].items():
        print(f"| {what} | {few * 1000:.0f} ms | {costs[1][what] * 1000:.0f} ms | {costs[1][what] / few:.1f}× |")


if __name__ == "__main__":
    main()
