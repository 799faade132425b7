"""Measure Run and Train on a GPU capped at 8 GiB, and print each figure beside its target.

The other --jobs measure live tensors, reserved memory and time beside plain MONAI.
This needs no MONAI Label. Without a GPU, --simulated counts the live tensors of a simulated one.
"""

import argparse
import gc
import importlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from monai import transforms
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss

import lowmem
from benchmarks.common import label_path, make_parser, workspace
from benchmarks.counting import counting
from benchmarks.models import NETWORKS, write_model
from lowmem.data.cases import Case
from lowmem.devices.gpu import Gpu, find_gpu, release_cache
from lowmem.devices.out_of_memory import is_out_of_memory
from lowmem.networks.build import build_network
from lowmem.selftest.jobs import STOCK, Jobs
from lowmem.selftest.targets import limited, measure_train, plan_figure, time_runs
from lowmem.settings.schema import RunSettings, TrainSettings
from lowmem.utils.units import GIB

# A job names a network or a built-in model, its classes, the side of its patch, and our `gpu_budget` in GiB.
JOBS = {
    "run-13": ("stock", 13, 96, 2),
    "run-105": ("stock", 105, 96, 2),
    "train-13": ("stock", 13, 96, 2),
    "train-105": ("stock", 105, 96, 2),
    "train-128": ("stock", 13, 128, 4),
    "train-swin": ("swin", 13, 96, 4),
    "train-deepedit": ("deepedit", 8, 128, 4),
}
Work = Callable[[], dict[str, Any] | None]  # our jobs return their memory report


def plain_run(scan: Path, settings: RunSettings, device: torch.device) -> None:
    """Take the stock app's steps, with the scan and its logits on the GPU."""
    spatial = transforms.Compose([transforms.Orientation("RAS", labels=None), transforms.Spacing(settings.spacing)])
    intensity = [
        transforms.NormalizeIntensity(nonzero=True),
        transforms.GaussianSmooth(0.4),
        transforms.ScaleIntensity(-1, 1),
    ]
    image = transforms.Compose(intensity)(spatial(transforms.LoadImage(ensure_channel_first=True)(scan).to(device)))
    inferer = SlidingWindowInferer(settings.roi_size, 1, settings.overlap, "gaussian", padding_mode="replicate")
    with torch.no_grad():
        logits: Any = inferer(image[None], build_network(settings).eval().to(device))
        spatial.inverse(logits[0]).argmax(0).byte().cpu()


def plain_train(settings: TrainSettings, device: torch.device) -> None:
    """Train in a plain loop on one patch of noise, so the time leaves out the loading of data."""
    with patch("lowmem.networks.build.join_in_slabs"):
        network = build_network(settings).to(device)
    optimizer, loss = torch.optim.AdamW(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True)
    images = torch.randn(1, settings.inputs, *settings.roi_size).to(device)
    classes = torch.randint(settings.classes, (1, 1, *settings.roi_size)).to(device)
    for _ in range(settings.steps_per_epoch):
        loss(network(images), classes).backward()
        optimizer.step()
        optimizer.zero_grad()


def variants(job: str, folder: Path, scan: Path, gpu: Gpu, args: argparse.Namespace) -> Iterator[tuple[str, Work]]:
    """Yield each way of doing the job, ours and plain MONAI's, with its name."""
    network, classes, side, budget = JOBS[job]
    file = write_model(folder, network, classes, args.spacing) if network in NETWORKS else network
    flags = {
        "roi_size": side,
        "device": "cuda",
        "precision": args.precision,
        "max_epochs": 1,
        "steps_per_epoch": args.steps,
        "use_pretrained_model": False,
    }
    settings = lowmem.load_model(file, flags, folder).configured

    def run(mode: str) -> dict[str, Any]:
        cold = {"cache_dir": tempfile.mkdtemp(dir=folder), "all_in_gpu": mode, "gpu_budget": budget * GIB}
        return lowmem.segment(scan, lowmem.load_model(file, flags | cold, folder), folder / "mask.nrrd").memory

    def train(limit: dict[str, Any]) -> dict[str, Any]:
        model = lowmem.load_model(file, flags | limit | {"cache_dir": folder / "cache"}, tempfile.mkdtemp(dir=folder))
        result = lowmem.train(model, [Case("scan", scan, label_path(scan))])
        return result.memory | {"data_wait_share": result.data_wait_share}

    if job.startswith("run"):
        yield from ((f"all_in_gpu={mode}", partial(run, mode)) for mode in args.modes)
        if not args.simulated:  # simulated tensors cannot be MetaTensors
            yield "plain MONAI", partial(plain_run, scan, settings, gpu.device)
        return
    yield f"gpu_budget={budget}GiB", partial(train, {"gpu_budget": budget * GIB})
    if not args.simulated:
        yield "the whole GPU", partial(train, {})
    yield "plain MONAI", partial(plain_train, settings, gpu.device)


def measure(work: Work, gpu: Gpu, is_real: bool) -> str:
    """Report the work's cost. Counting slows it, so a real GPU first counts, which warms it up, and then times it."""
    gc.collect()
    try:
        with counting(gpu) as counter:
            report = work()
        live = counter.peak_bytes
        text = f"{live / GIB:.3f} GiB live"
        if report:
            planned = report["planned"]["gpu_bytes"]
            text += f", {planned / GIB:.3f} planned ({planned / live - 1:+.1%})"
        if is_real:
            release_cache(collect=True)
            gpu.reset_peaks()
            start = time.monotonic()
            report = work()
            torch.cuda.synchronize(gpu.device)
            text += f", {gpu.peaks()[1] / GIB:.2f} GiB reserved, {time.monotonic() - start:.1f} s"
            if report and "data_wait_share" in report:
                text += f", {report['data_wait_share']:.0%} waiting for data"
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return "out of memory"
    return " ".join([text, *report["notes"]]) if report else text


def print_targets(jobs: Jobs, scan: Path, gpu: Gpu, args: argparse.Namespace) -> None:
    if args.simulated:
        print("The times of a simulated GPU say nothing about a real one.")
    settings = STOCK | {"device": "cuda", "spacing": args.spacing, "precision": args.precision}
    print(*time_runs(jobs, scan, settings, gpu).figures(), sep="\n", flush=True)
    print(plan_figure("Train", measure_train(jobs, settings, gpu)), flush=True)


def main() -> None:
    parser = make_parser("benchmarks.gpu", __doc__, spacing_mm=1.5, capped=False)
    parser.add_argument("--jobs", nargs="+", choices=["targets", *JOBS], default=["targets"])
    parser.add_argument("--modes", nargs="+", choices=["false", "true", "auto"], default=["false", "true", "auto"])
    parser.add_argument("--steps", type=int, default=20, help="the number of training steps")
    parser.add_argument("--precision", default="fp32", help="our `precision` setting")
    parser.add_argument("--gpu-cap", "--card", type=float, default=8, help="the GiB to use, with the CUDA context")
    parser.add_argument("--simulated", action="store_true", help="use a simulated GPU, which is slow")
    args = parser.parse_args()
    logging.getLogger("lowmem").setLevel(logging.ERROR)

    with ExitStack() as stack:
        if args.simulated:
            stack.enter_context(importlib.import_module("benchmarks.simulated").plugged_in())
        if (gpu := find_gpu("auto")) is None:
            parser.error("there is no CUDA GPU. Add --simulated.")
        stack.enter_context(limited(gpu, args.gpu_cap * GIB))
        folder, scan = stack.enter_context(workspace(args))
        print(
            f"{gpu.name}, capped at {args.gpu_cap:g} GiB; torch {torch.__version__}; {scan.name} at {args.spacing} mm"
        )
        for job in args.jobs:
            if job == "targets":
                print_targets(Jobs(folder), scan, gpu, args)
                continue
            for name, work in variants(job, folder, scan, gpu, args):
                print(f"{job:<16}{name:<18}{measure(work, gpu, not args.simulated)}", flush=True)


if __name__ == "__main__":
    main()
