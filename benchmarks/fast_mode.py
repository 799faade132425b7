"""Compare `speed=fast` with the default: the forward passes that it saves, and the Dice that it costs."""

import argparse
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import lowmem
from benchmarks.common import read_voxels, scratch_folder
from benchmarks.models import write_model
from benchmarks.nnunet_results import write_results
from benchmarks.totalsegmentator_runs import at_home
from benchmarks.totalsegmentator_weights import write_probes
from lowmem.cache.entry import Entry
from lowmem.inference import parts, planning
from lowmem.inference.run import start_run
from lowmem.models.model import Model
from lowmem.models.served import Served
from lowmem.postprocessing.bounds import Bounds
from lowmem.sliding_window.loop import SlidingWindow, WindowSource
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import whole

SPEEDS = ("normal", "fast")
_PATCH = 128


@contextmanager
def counted_patches(runs_them: bool = True) -> Iterator[list[int]]:
    """Collect the number of patches of each sliding window. A patch of air that `fast` skips is counted too."""
    counts, run = [], SlidingWindow.run

    def counted(loop: SlidingWindow, source: WindowSource, *more: Any, **options: Any) -> Iterator[Any]:
        counts.append(len(source.plan))
        if runs_them:
            yield from run(loop, source, *more, **options)

    with mock.patch.object(SlidingWindow, "run", counted):
        yield counts


@contextmanager
def counted_passes() -> Iterator[list[int]]:
    """Collect the size of each batch that a network is given, leaving out the check of the back end."""
    batches, make = [], planning._member_predictor

    def counting(*arguments: Any) -> Any:
        def predict(windows: Any) -> Any:
            batches.append(len(windows))
            return predictor(windows)

        predictor = make(*arguments)
        predict.head = predictor.head  # type: ignore[attr-defined]
        return predict

    with mock.patch.object(planning, "_member_predictor", counting):
        yield batches


@contextmanager
def perfect_coarse_model(structures: Path) -> Iterator[None]:
    """Let TotalSegmentator's coarse model take its passes, and then find what the mask `structures` holds."""
    run, mask = parts.Segmenter._bounds, open_volume(structures).geometry.file_to_ras(read_voxels(structures))

    def bounds(self: parts.Segmenter, coarse: Served, groups: Sequence[Collection[str]], scan: Entry) -> list[Bounds]:
        found = run(self, coarse, groups, scan)
        for each, group in zip(found, groups, strict=True):
            is_wanted = np.array([False, *(name in group for name in coarse.settings.labels)])
            each.add(whole(mask.shape), is_wanted[mask])
        return found

    with mock.patch.object(parts.Segmenter, "_bounds", bounds):
        yield


def planned_passes(model: Model, scan: Path) -> int:
    """Take a Run as far as the sliding windows, and count the most passes that they can take."""
    served, volume = model.served(), open_volume(scan)
    with counted_patches(runs_them=False) as patches, start_run(served, [volume.geometry]) as (cache, job):
        for _ in parts.Segmenter(served, job.fallback).blocks(cache.scan_of(volume)):
            pass
    return sum(patches) * len(served.settings.flips) * (1 + len(served.settings.ensemble))


def print_passes(scan: Path, structures: Path, folder: Path) -> None:
    for name in ("totalsegmentator", "totalsegmentator_fast", "totalsegmentator_fastest"):
        write_probes(folder, name, {}, _PATCH)
    nnunet = write_results(folder, patch=[_PATCH] * 3, features=(1, 1), kernel=1, convolutions=1)
    jobs: dict[str, tuple[str | Path, dict[str, Any]]] = {
        "TotalSegmentator's five networks": ("totalsegmentator", {}),
        "Its 3 mm network": ("totalsegmentator_fast", {}),
        "Liver and spleen": ("totalsegmentator", {"structures": "liver,spleen"}),
        "nnU-Net at 1.5 mm, one fold, mirrored": (nnunet, {}),
        "The stock recipe": (write_model(folder, "probe", 2, 1.5), {}),
    }
    print("| Model | Default | `speed=fast` | Ratio |\n|---|---|---|---|")
    with at_home(folder), perfect_coarse_model(structures):
        for title, (source, settings) in jobs.items():
            model = lowmem.load_model(source, settings | {"device": "cpu", "cache_dir": folder / "cache"})
            normal, fast = (planned_passes(model.with_request({"speed": speed}), scan) for speed in SPEEDS)
            print(f"| {title} | {normal} | {fast} | {normal / fast:.1f}× |", flush=True)


def at_both_speeds(model: Model, job: Callable[[Model, str], Any]) -> list[Any]:
    """Return what `job` gives at each speed. Both are in fp32, so that the figures hold for any CPU."""
    results = []
    for speed in SPEEDS:
        asked = model.with_request({"speed": speed, "precision": "fp32"})
        with counted_passes() as batches:
            results.append(job(asked, speed))
        print(f"speed={speed}: {sum(batches)} passes", flush=True)
    return results


def print_cost(model: Model, data: Path) -> None:
    normal, fast = at_both_speeds(model, lambda each, _: lowmem.evaluate(each, lowmem.find_cases(data)))
    rows = {name: (dice, fast.by_label[name]) for name, dice in normal.by_label.items()}
    print("| Label | Default | `speed=fast` | Cost |\n|---|---|---|---|")
    for name, (before, after) in (rows | {"Mean": (normal.mean, fast.mean)}).items():
        print(f"| {name} | {before:.4f} | {after:.4f} | {before - after:+.4f} |")


def print_agreement(model: Model, scan: Path, folder: Path) -> None:
    results = at_both_speeds(
        model, lambda each, speed: lowmem.segment(scan, each, folder / f"{speed}.nii", declared_values=True)
    )
    normal, fast = (read_voxels(result.path) for result in results)
    print(f"{np.mean(normal == fast):.2%} of the voxels are equal.")
    print("| Label | Voxels by default | With `speed=fast` | Dice of the two |\n|---|---|---|---|")
    for name, value in results[0].labels.items():
        before, after = normal == value, fast == value
        if both := before.sum() + after.sum():
            print(f"| {name} | {before.sum()} | {after.sum()} | {2 * np.sum(before & after) / both:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fast_mode", description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    passes = jobs.add_parser("passes", help="count the passes of five kinds of model on a CT, and run no network")
    passes.add_argument("scan", type=Path)
    passes.add_argument("structures", type=Path, help="a NIfTI mask of the scan with TotalSegmentator's values")
    for name, given, summary in [
        ("dice", "data", "score a trained model at both speeds on a folder of labelled scans"),
        ("agreement", "scan", "compare a trained model's masks at both speeds on a scan without a label"),
    ]:
        job = jobs.add_parser(name, help=summary)
        job.add_argument("model")
        job.add_argument(given, type=Path)
        job.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    args = parser.parse_args()
    with scratch_folder() as folder:
        if args.job == "passes":
            return print_passes(args.scan, args.structures, folder)
        model = lowmem.load_model(args.model, {"cache_dir": folder / "cache"} | args.settings)
        return print_cost(model, args.data) if args.job == "dice" else print_agreement(model, args.scan, folder)


if __name__ == "__main__":
    main()
