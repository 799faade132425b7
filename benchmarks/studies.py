"""Compare the time of Submit, Next Sample and the answer to Train among many scans and among 100.

With `--dicom`, measure instead the server's start on many DICOM series, and the memory that one 500-slice CT takes.
"""

import argparse
import json
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import requests

from benchmarks import apps
from benchmarks.common import label_path, load_nifti, make_studies, scratch_folder
from benchmarks.measurement import measure_server
from benchmarks.models import write_model
from benchmarks.server import Server
from lowmem.cache.keys import hash_files
from lowmem.data.submissions import CHECKSUM, RECORDS
from sample_data.dicom import write_series
from sample_data.phantom import REFERENCE_SHAPE, write_phantom

_FEW_SCANS, _ORGANS, _CAP_GIB = 100, 12, 4
_SIZE = ((32, 32, 24), (1.5, 1.5, 2.0))


def write_studies(folder: Path, count: int, scan: Path, label: Path, info: dict[str, object]) -> Path:
    """Write copies of the scan, and the datastore's records as if every other copy had been submitted."""
    make_studies(folder, scan, count)
    objects, submitted = {}, info | {CHECKSUM: hash_files([label])}
    for number in range(count):
        name = f"scan{number}.nii.gz"
        record = {"ext": ".nii.gz", "info": {"ts": 0, "name": name}}
        labels = {"final": {"ext": ".nii.gz", "info": submitted | {"ts": 0, "name": name}}} if number % 2 else {}
        objects[f"scan{number}"] = {"image": record, "labels": labels}
        if labels:
            shutil.copyfile(label, label_path(folder / name))
    head = {"name": "benchmark", "description": "", "images_dir": "."}
    (folder / RECORDS).write_text(json.dumps(head | {"objects": objects}, indent=2))
    return folder


@contextmanager
def polling_info(server: Server) -> Iterator[list[float]]:
    """Keep asking for `/info` during the block, and yield the growing list of the seconds that each answer took."""
    waits, is_over = list[float](), threading.Event()

    def ask() -> None:
        while not is_over.wait(0.02):
            waits.append(time_request(lambda: requests.get(f"{server.url}/info/", timeout=600)))

    (thread := threading.Thread(target=ask)).start()
    try:
        yield waits
    finally:
        is_over.set()
        thread.join()


def time_request(request: Callable[[], requests.Response]) -> float:
    start = time.perf_counter()
    request().raise_for_status()
    return time.perf_counter() - start


def measure(server: Server, label: Path, info: dict[str, object], repeats: int) -> dict[str, float]:
    """Return each request's seconds. The CPU time includes the server's later work, such as following file events."""
    numbers, process = iter(range(0, _FEW_SCANS, 2)), psutil.Process(server.process.pid)

    def submit() -> requests.Response:
        url = f"{server.url}/datastore/label?image=scan{next(numbers)}"
        return requests.put(url, {"params": json.dumps(info)}, files={"label": (label.name, label.read_bytes())})

    def next_sample() -> requests.Response:
        return requests.post(f"{server.url}/activelearning/random", json={})

    def train() -> requests.Response:
        return requests.post(f"{server.url}/train/{apps.MODEL}", json={})

    def median(request: Callable[[], requests.Response], count: int) -> float:
        seconds = []
        for _ in range(count):
            seconds.append(time_request(request))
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
    with polling_info(server) as waits:
        for request in (submit, next_sample, train):
            median(request, 5)
            requests.get(f"{server.url}/datastore/?output=all").raise_for_status()  # as Slicer does
    return costs | {"/info meanwhile": statistics.median(waits), "/info meanwhile, the longest": max(waits)}


def measure_series(folder: Path, count: int) -> None:
    """Serve one full-size DICOM series among others with 500 tiny slices, which cost as much to find."""
    write_phantom(scan := folder / "scan.nii.gz", None, 0, REFERENCE_SHAPE)
    image, studies = load_nifti(scan), folder / "studies"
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
            with polling_info(server) as waits:
                time.sleep(1)
                while server.client.info()["datastore"]["total"] < count and time.monotonic() < began + 3600:
                    time.sleep(0.2)
            offered = f"{count} series are offered within {time.monotonic() - began:.0f} s of the first answer"
            print(f"At the {start} start, {offered}. /info takes up to {max(waits) * 1000:.0f} ms.", flush=True)
            for work in (apps.run, download, upload_again) if start == "second" else ():
                print(f"{work.__name__}: {measure_server(server, _CAP_GIB, work)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies", description=__doc__)
    parser.add_argument("--scans", type=int, default=10_000, help="the number of scans, half of which have a label")
    parser.add_argument("--repeats", type=int, default=30, choices=range(1, 41), metavar="1..40")
    parser.add_argument("--dicom", type=int, metavar="SERIES", help="measure this many DICOM folders instead")
    args = parser.parse_args()
    if args.dicom:
        with scratch_folder() as folder:
            return measure_series(folder, args.dicom)
    costs = []
    for count in (_FEW_SCANS, max(args.scans, _FEW_SCANS)):
        with scratch_folder() as folder:
            write_phantom(scan := folder / "scan.nii.gz", label := folder / "label.nii.gz", 0, *_SIZE)
            model = write_model(folder, "probe", _ORGANS + 1, spacing_mm=2.0)
            info: dict[str, object] = {"label_info": [{"name": f"label_{n}", "idx": n} for n in range(1, _ORGANS + 1)]}
            with apps.ours(model, write_studies(folder / "studies", count, scan, label, info)) as server:
                costs.append(measure(server, label, info, args.repeats))
    print(f"| | {_FEW_SCANS} scans | {args.scans:,} scans | Ratio |\n|---|---|---|---|")
    for what, few in costs[0].items():
        print(f"| {what} | {few * 1000:.0f} ms | {costs[1][what] * 1000:.0f} ms | {costs[1][what] / few:.1f}× |")


if __name__ == "__main__":
    main()
