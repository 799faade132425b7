"""Measure the speed and the memory of a GPU against our targets, for the selftest and for `benchmarks.gpu`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lowmem.devices.gpu import CONTEXT_BYTES, Gpu, driver, release_cache
from lowmem.devices.precision import autocast
from lowmem.inference.input_modes import input_mode
from lowmem.networks.build import build_network
from lowmem.preprocessing.resamplers import grid_shape
from lowmem.selftest.jobs import Jobs, Run
from lowmem.selftest.outcomes import FailedError
from lowmem.settings.schema import RunSettings
from lowmem.utils.units import GIB, size_text
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import Geometry

GPU_BYTES = 8 * GIB  # The targets are for a GPU of this size.
MODES = {"all_in_gpu=false": False, "all_in_gpu=true": True}
_MOST_OVER_BARE, _MOST_OVER_ALL_IN_GPU, _MOST_PLAN_ERROR = 1.1, 1.3, 0.15


@contextmanager
def limited(gpu: Gpu, size: float) -> Iterator[None]:
    """Make the GPU look to plans and to the allocator as if it had only `size` bytes, with the CUDA context."""
    before = driver().get_per_process_memory_fraction(gpu.device)
    driver().set_per_process_memory_fraction(min((size - CONTEXT_BYTES) / gpu.total_bytes, before), gpu.device)
    try:
        yield
    finally:
        driver().set_per_process_memory_fraction(before, gpu.device)


def require_planned_devices(memory: Mapping[str, Any], gpu: Gpu, all_in_gpu: bool) -> None:
    """Fail if a job has not computed where it was asked to, since it then says nothing about that mode."""
    stages = memory["stages"]
    found = [stages["network"], stages.get("blending") or stages["augmentation"]]
    if memory["notes"] or found != [str(gpu.device), str(gpu.device) if all_in_gpu else "cpu"]:
        places = ", ".join(f"{stage} on {device}" for stage, device in stages.items())
        raise FailedError(" ".join([f"It did not compute as it was asked to: {places}.", *memory["notes"]]))


def patch_count(scan: Geometry, settings: RunSettings) -> int:
    return len(input_mode(settings).windows(grid_shape(scan, settings)))


@torch.no_grad()
def bare_seconds(settings: RunSettings, gpu: Gpu, patches: int, batch: int = 1, precision: str = "fp32") -> float:
    """Time the network's forward passes alone, on patches that are on the GPU already."""
    network = build_network(settings).eval().to(gpu.device)
    images = torch.randn(batch, settings.inputs, *settings.roi_size).to(gpu.device)
    with autocast(gpu.device, precision):
        network(images)  # The first pass loads the kernels.
        driver().synchronize(gpu.device)
        start = time.perf_counter()
        for done in range(0, patches, batch):
            network(images[: patches - done])
        driver().synchronize(gpu.device)
        seconds = time.perf_counter() - start
    del network, images
    release_cache(collect=True)
    return seconds


@dataclass(frozen=True)
class Timings:
    """These are whole Runs on one scan, from its file to the mask's, and the forward passes that they contain."""

    scan: Geometry
    patches: int
    runs: dict[str, Run]  # by the names in `MODES`
    bare_seconds: dict[str, float]

    def figures(self) -> Iterator[str]:
        yield f"The scan has {'x'.join(map(str, self.scan.shape))} voxels, and takes {self.patches} patches."
        for mode, run in self.runs.items():
            name = f"Run with {mode} against its bare forward passes"
            yield _ratio(name, run.seconds, self.bare_seconds[mode], _MOST_OVER_BARE)
        lean, whole = (run.seconds for run in self.runs.values())
        yield _ratio("all_in_gpu=false against all_in_gpu=true", lean, whole, _MOST_OVER_ALL_IN_GPU)
        yield from (plan_figure(f"Run with {mode}", run.memory) for mode, run in self.runs.items())


def time_runs(jobs: Jobs, scan: Path, settings: Mapping[str, Any], gpu: Gpu) -> Timings:
    """Time a Run in each mode of `all_in_gpu`. `settings` must name `gpu` as their device."""
    configured, geometry = jobs.model(settings).configured, open_volume(scan).geometry
    # A process imports modules and loads kernels in its first Runs, and a server pays for that only once.
    one_patch = jobs.phantom(configured.roi_size, configured.spacing, is_labelled=False).scan
    runs: dict[str, Run] = {}
    for mode, all_in_gpu in MODES.items():
        jobs.run(one_patch, {**settings, "all_in_gpu": all_in_gpu})
        runs[mode] = jobs.run(scan, {**settings, "all_in_gpu": all_in_gpu})
        require_planned_devices(runs[mode].memory, gpu, all_in_gpu)
    patches = patch_count(geometry, configured)
    ways = {mode: (run.memory["batch"], run.memory["precision"]) for mode, run in runs.items()}
    seconds = {way: bare_seconds(configured, gpu, patches, *way) for way in set(ways.values())}
    return Timings(geometry, patches, runs, {mode: seconds[way] for mode, way in ways.items()})


def measure_train(jobs: Jobs, settings: Mapping[str, Any], gpu: Gpu) -> dict[str, Any]:
    """Return the memory report of a few steps, by which time the optimiser holds all of its state."""
    configured = jobs.model(settings).configured
    training = jobs.train(jobs.phantom(configured.roi_size, configured.spacing), {**settings, "steps_per_epoch": 3})
    require_planned_devices(training.memory, gpu, all_in_gpu=False)
    return training.memory


def plan_figure(job: str, memory: Mapping[str, Any]) -> str:
    """Compare a job's plan with the allocator's peak, which includes cuDNN's workspace."""
    planned, measured = memory["planned"]["gpu_bytes"], memory["measured"]["gpu_bytes"]
    sizes = f"{size_text(planned)} and {size_text(measured)}, {size_text(memory['measured']['gpu_reserved_bytes'])}"
    error = planned / measured - 1
    text = f"The plan of {job} against its measured peak: {error:+.1%} ({sizes} reserved)"
    return _beside_target(text, f"within {_MOST_PLAN_ERROR:.0%}", abs(error) <= _MOST_PLAN_ERROR)


def _ratio(name: str, seconds: float, other_seconds: float, most: float) -> str:
    text = f"{name}: {seconds / other_seconds:.2f}x ({seconds:.1f} s and {other_seconds:.1f} s)"
    return _beside_target(text, f"at most {most}x", seconds <= most * other_seconds)


def _beside_target(text: str, target: str, is_met: bool) -> str:
    return f"{text}; the target, {target}, is {'met' if is_met else 'MISSED'}."
