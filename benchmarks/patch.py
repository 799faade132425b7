"""Time reading a 96³ patch and its label from our warm cache, with and without augmentation, and from MONAI's."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch
from monai.data import PersistentDataset
from monai.transforms import Compose

from benchmarks.apps import STOCK_APP
from benchmarks.common import label_path, make_parser, workspace
from benchmarks.measurement import capped_sampler
from benchmarks.models import write_model
from benchmarks.peers import launch
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_case
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler, read_patch
from lowmem.settings.schema import Settings

Timing = tuple[float, float, float]  # seconds to fill the cache, its megabytes, and seconds per patch


def time_cache(fill: Callable[[], Callable[[], object]], folder: Path, repeats: int) -> Timing:
    """Time `fill`, which fills a cache in `folder`, and then the reading function that it returns."""
    start = time.perf_counter()
    read = fill()
    times = [time.perf_counter()]
    for _ in range(repeats):
        read()
        times.append(time.perf_counter())
    megabytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6
    return times[0] - start, megabytes, median(np.diff(times))


def ours(scan: Path, settings: Settings, folder: Path) -> Timing:
    def fill() -> Callable[[], object]:
        case = cache_case(Case("scan", scan, label_path(scan)), settings.model_copy(update={"cache_dir": folder}))
        sampler, random = PatchSampler([case], settings.roi_size), np.random.default_rng(0)
        return lambda: read_patch(*sampler.choose(random))

    return time_cache(fill, folder, repeats=200)


def augmented(scan: Path, settings: Settings, folder: Path) -> Timing:
    """Time patches as one worker on one core makes them. Only half are rotated, so they are timed in tens."""
    torch.set_num_threads(1)

    def fill() -> Callable[[], object]:
        in_process = settings.model_copy(update={"cache_dir": folder, "workers": 0})
        stream = batches([cache_case(Case("scan", scan, label_path(scan)), in_process)], in_process)
        return lambda: [next(stream).seed for _ in range(10)]

    seconds_to_fill, megabytes, seconds = time_cache(fill, folder, repeats=15)
    return seconds_to_fill, megabytes, seconds / 10


def stock(scan: Path, settings: Settings, folder: Path) -> Timing:
    """Time MONAI's `PersistentDataset` with the transforms of the stock app's own trainer."""
    sys.path.insert(0, str(STOCK_APP))
    trainer = importlib.import_module("lib.trainers").Segmentation(
        str(folder), None, settings.roi_size, settings.spacing, labels=settings.labels
    )
    transforms = Compose(trainer.train_pre_transforms(SimpleNamespace(device="cpu")))
    dataset = PersistentDataset([{"image": str(scan), "label": str(label_path(scan))}], transforms, cache_dir=folder)

    def fill() -> Callable[[], object]:
        dataset[0]
        return lambda: dataset[0]

    return time_cache(fill, folder, repeats=10)


def in_fresh_process(reader: Callable[..., Timing], cap_gib: float, *arguments: object) -> Timing | None:
    """Call the reader in a new process, and return None if that passes the memory cap."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        with capped_sampler(pid, cap_gib), suppress(BrokenProcessPool):
            return pool.submit(reader, *arguments).result()
    return None


def main() -> None:
    parser = make_parser("benchmarks.patch", __doc__, spacing_mm=1.0)
    parser.add_argument("--nnunet", action="store_true", help="also time nnU-Net's loader, installing it if need be")
    args = parser.parse_args()
    labels = [f"label_{n}" for n in range(1, args.classes)]
    settings = Settings.model_validate({"labels": labels, "spacing": args.spacing})
    with workspace(args) as (folder, scan):
        print(f"{scan.name}, {args.spacing} mm")
        per_patch = []
        for reader in (ours, augmented, stock):
            timing = in_fresh_process(reader, args.cap, scan, settings, folder / reader.__name__)
            if timing is None:
                print(f"  {reader.__name__}: ended at the cap of {args.cap} GiB")
                return
            fill, megabytes, seconds = timing
            per_patch.append(seconds)
            print(f"  {reader.__name__}: {seconds * 1000:.1f} ms a patch; {megabytes:.0f} MB cached in {fill:.1f} s")
        print(f"  {per_patch[-1] / per_patch[0]:.1f}× faster, before augmentation")
        if args.nnunet:
            launch.install()
            model = write_model(folder, "probe", args.classes, args.spacing)
            theirs = launch.measure("nnunet_patches", model, scan, folder / "unused.nii.gz", args.cap)
            print(f"  nnU-Net: {theirs if theirs.capped else f'{1000 / theirs.result:.1f} ms an augmented patch'}")


if __name__ == "__main__":
    main()
