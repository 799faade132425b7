"""Check Run and Train. A check returns what it has found, or raises `FailedError` or `SkippedError`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.networks.nets import SegResNet
from torch.nn.modules.module import register_module_forward_pre_hook

from lowmem.data.cases import Case
from lowmem.devices.gpu import Gpu, driver, find_gpu, release_cache
from lowmem.memory.plan import MARGIN
from lowmem.models.checkpoint import read_checkpoint
from lowmem.networks.build import build_network
from lowmem.selftest.jobs import STOCK, Jobs, Run, read_voxels
from lowmem.selftest.outcomes import FailedError, SkippedError
from lowmem.selftest.phantom import REFERENCE_SPACING_MM
from lowmem.selftest.targets import (
    GPU_BYTES,
    MODES,
    bare_seconds,
    limited,
    measure_train,
    patch_count,
    plan_figure,
    require_planned_devices,
    time_runs,
)
from lowmem.training.trainer import Training
from lowmem.utils.units import MIB, size_text
from lowmem.volumes.geometry import Geometry, slices, tiles

# The masks are compared on two patches along each axis, with a spacing that has to be resampled.
MASK_MODEL = STOCK | {"roi_size": 64}
MASK_SCAN = (100, 84, 56), (1.4, 1.7, 2.5)
# These settings take the way of imported models, which blend in the place of the network's output.
AS_IMPORTED = {"blending": "nnunet", "padding": "zero", "restoring": "nearest"}
# At this spacing, that scan has two of the stock model's patches along each axis.
MEMORY_SPACING_MM = 1.2
# This network learns in seconds on a CPU. Its scan is one patch, so that its loss is easily computed afresh.
LEARNING_MODEL: dict[str, Any] = STOCK | {
    "network": {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1, 1], "blocks_up": [1, 1]},
    "roi_size": 32,
    "intensity": [-1000, 1000],
    "steps_per_epoch": 30,
    "learning_rate": 0.01,
}
# The targets are measured on the largest of these scans whose forward passes take no longer than this.
TIMED_SHAPES = [(512, 512, 500), (512, 512, 250), (512, 512, 125), (320, 320, 125), (200, 200, 115)]
_MOST_BARE_SECONDS = 25
_LEAST_EQUAL = 0.999
# TF32 keeps ten bits of a number, and seeded weights leave many voxels close to a tie between two labels.
_LEAST_EQUAL_IN_TF32 = 0.99
# One patch's share of a large scan is less than either limit, so each tile of this side must half agree too.
_TILE = 16
_MOST_LOSS_LEFT = 0.7
_BALLAST_BYTES = 2 * MIB


class Checks:
    """The checks share their scans and the CPU's results. Lines about the GPU's targets are added to `figures`."""

    def __init__(self, jobs: Jobs, device: str, figures: list[str]) -> None:
        self._jobs, self._device, self._figures = jobs, device, figures

    def by_name(self) -> dict[str, Callable[[], str]]:
        """The CPU comes first, since a fault in CUDA can spoil all that the process does afterwards."""
        on_gpu: dict[str, Callable[[Gpu], str]] = {
            **{f"Run on the GPU with {mode}": partial(self.gpu_run, is_on) for mode, is_on in MODES.items()},
            "Run on the GPU in TF32": self.tf32_run,
            "Run on the GPU with nnU-Net's blending": self.imported_runs,
            **{f"Train on the GPU with {mode}": partial(self.gpu_train, is_on) for mode, is_on in MODES.items()},
            **{f"Fallback of Run with {mode}": partial(self.run_fallback, is_on) for mode, is_on in MODES.items()},
            "Fallback of Train": self.train_fallback,
            **{f"GPU memory of Run with {mode}": partial(self.run_memory, is_on) for mode, is_on in MODES.items()},
            "GPU memory of Train": self.train_memory,
            "Run on the GPU at full size": self.full_size_runs,
        }
        return {
            "Run on the CPU in plain torch": self.plain_run,
            "Run on the CPU with its fast back end": self.fast_run,
            "Train on the CPU": lambda: self._learnt(self._cpu_training),
            "RAM of Run": lambda: _within_ram(self._reference.memory),
            "RAM of Train": lambda: _within_ram(self._cpu_training.memory),
            **{name: partial(self._on_gpu, check) for name, check in on_gpu.items()},
        }

    def plain_run(self) -> str:
        """Any two masks would agree if both were empty, so the one that others are compared with must have borders."""
        mask = read_voxels(self._reference.mask)
        labels = int(np.sum(np.bincount(mask.ravel()) > 0.01 * mask.size))
        if labels < 3:
            raise FailedError(f"Only {labels} label(s) fill a hundredth of the mask, and at least 3 should.")
        return f"Its mask is the reference, in which {labels} labels are common."

    def fast_run(self) -> str:
        if not find_spec("llvmlite"):
            raise SkippedError("The package llvmlite is not installed, so every Run on the CPU uses plain torch.")
        run = self._jobs.run(self._scan, MASK_MODEL | {"device": "cpu", "backend": "winograd"})
        if run.memory["backend"] != "winograd":
            raise FailedError(" ".join(["The Run has used plain torch instead.", *run.memory["notes"]]))
        seconds = f"It ran in {run.seconds:.1f} s, and plain torch in {self._reference.seconds:.1f} s."
        return f"{_agreement(run.mask, self._reference.mask)} {seconds} {_within_ram(run.memory)}"

    def gpu_run(self, all_in_gpu: bool, gpu: Gpu) -> str:
        with _without_tf32():
            run = self._run_as_planned(MASK_MODEL, gpu, all_in_gpu)
        return _agreement(run.mask, self._reference.mask)

    def tf32_run(self, gpu: Gpu) -> str:
        """A user's Run leaves TF32 on. The other checks turn it off, so that they can be strict."""
        if not _uses_tf32(gpu):
            raise SkippedError("This GPU does not use TF32.")
        return _agreement(self._run_as_planned(MASK_MODEL, gpu, False).mask, self._reference.mask, _LEAST_EQUAL_IN_TF32)

    def imported_runs(self, gpu: Gpu) -> str:
        settings = MASK_MODEL | AS_IMPORTED
        reference = self._jobs.run(self._scan, settings | {"device": "cpu", "backend": "torch"}).mask
        with _without_tf32():
            masks = {mode: self._run_as_planned(settings, gpu, is_on).mask for mode, is_on in MODES.items()}
        return " ".join(f"With {mode}, {_agreement(mask, reference)}" for mode, mask in masks.items())

    def gpu_train(self, all_in_gpu: bool, gpu: Gpu) -> str:
        training = self._jobs.train(self._patch, LEARNING_MODEL | self._placed(all_in_gpu))
        require_planned_devices(training.memory, gpu, all_in_gpu)
        return self._learnt(training)

    def run_fallback(self, all_in_gpu: bool, gpu: Gpu) -> str:
        with _without_tf32(), _filling_up(gpu, at_pass=6):
            run = self._jobs.run(self._scan, MASK_MODEL | self._placed(all_in_gpu) | {"sw_batch_size": 1})
        return f"{_fell_back(run.memory)} {_agreement(run.mask, self._reference.mask)}"

    def train_fallback(self, gpu: Gpu) -> str:
        with _filling_up(gpu, at_pass=LEARNING_MODEL["steps_per_epoch"] // 2):
            training = self._jobs.train(self._patch, LEARNING_MODEL | self._placed(False))
        return f"{_fell_back(training.memory)} {self._learnt(training)}"

    def run_memory(self, all_in_gpu: bool, gpu: Gpu) -> str:
        """With more room, cuDNN may take more than the plan. What the plan promises is that its own size is enough."""
        settings: dict[str, Any] = STOCK | {"spacing": MEMORY_SPACING_MM}
        roomy = self._run_as_planned(settings, gpu, all_in_gpu)
        settings |= _just_enough(roomy.memory) | {"sw_batch_size": roomy.memory["batch"]}
        tight = self._run_as_planned(settings, gpu, all_in_gpu)
        agreement = _agreement(tight.mask, roomy.mask, _least_equal(gpu), "are the same as with more room")
        return f"{_gpu_sizes(tight.memory, settings['gpu_budget'])} {agreement}"

    def train_memory(self, gpu: Gpu) -> str:
        roomy = measure_train(self._jobs, STOCK | self._placed(False), gpu)
        self._figures.append(plan_figure("Train", roomy))
        tight = STOCK | _just_enough(roomy) | {key: roomy[key] for key in ("checkpointing", "precision")}
        return _gpu_sizes(measure_train(self._jobs, tight | self._placed(False), gpu), tight["gpu_budget"])

    def full_size_runs(self, gpu: Gpu) -> str:
        """Copies and passes that overlap may go wrong only when the GPU is kept busy for many patches."""
        settings = STOCK | {"device": self._device}
        configured = self._jobs.model(settings).configured
        most_patches = _MOST_BARE_SECONDS / (bare_seconds(configured, gpu, 3) / 3)
        scans = [Geometry(shape, np.diag([*REFERENCE_SPACING_MM, 1])) for shape in TIMED_SHAPES]
        scan = next((each for each in scans if patch_count(each, configured) <= most_patches), scans[-1])
        phantom = self._jobs.phantom(scan.shape, REFERENCE_SPACING_MM, is_labelled=False)
        timings = time_runs(self._jobs, phantom.scan, settings, gpu)
        self._figures[:0] = timings.figures()
        lean, whole = (run.mask for run in timings.runs.values())
        return _agreement(whole, lean, _least_equal(gpu), "are the same in both modes of all_in_gpu")

    def _on_gpu(self, check: Callable[[Gpu], str]) -> str:
        if (gpu := find_gpu(self._device)) is None:
            raise SkippedError("The device is the CPU." if self._device == "cpu" else "Torch sees no GPU.")
        release_cache(collect=True)  # A check that has failed may have left its tensors behind.
        with limited(gpu, GPU_BYTES):
            return check(gpu)

    def _placed(self, all_in_gpu: bool) -> dict[str, Any]:
        return {"device": self._device, "all_in_gpu": all_in_gpu}

    def _run_as_planned(self, settings: dict[str, Any], gpu: Gpu, all_in_gpu: bool) -> Run:
        run = self._jobs.run(self._scan, settings | self._placed(all_in_gpu))
        require_planned_devices(run.memory, gpu, all_in_gpu)
        return run

    @cached_property
    def _scan(self) -> Path:
        return self._jobs.phantom(*MASK_SCAN, is_labelled=False).scan

    @cached_property
    def _patch(self) -> Case:
        return self._jobs.phantom([LEARNING_MODEL["roi_size"]] * 3, [LEARNING_MODEL["spacing"]] * 3)

    @cached_property
    def _reference(self) -> Run:
        return self._jobs.run(self._scan, MASK_MODEL | {"device": "cpu", "backend": "torch"})

    @cached_property
    def _cpu_training(self) -> Training:
        return self._jobs.train(self._patch, LEARNING_MODEL | {"device": "cpu"})

    @torch.no_grad()
    def _learnt(self, training: Training) -> str:
        """Judge the published weights in plain torch on the CPU, and not by what the device says of its own work."""
        low, high = LEARNING_MODEL["intensity"]
        image = torch.tensor((read_voxels(self._patch.scan).clip(low, high) - low) / (high - low)).float()
        target = torch.tensor(read_voxels(self._patch.label).copy()).long()
        network = build_network(self._jobs.model(LEARNING_MODEL).configured).eval()
        before = torch.nn.functional.cross_entropy(network(image[None, None]), target[None]).item()
        read_checkpoint(training.weights).load_into(network)
        after = torch.nn.functional.cross_entropy(network(image[None, None]), target[None]).item()
        steps = f"{training.steps} steps in {training.memory['precision']}"
        text = f"In {steps}, the loss went from {before:.2f} to {after:.2f}"
        if not after < _MOST_LOSS_LEFT * before:  # NaN fails too.
            raise FailedError(f"{text}, and should have fallen below {_MOST_LOSS_LEFT * before:.2f}.")
        return f"{text}."


def _agreement(mask: Path, other: Path, least: float = _LEAST_EQUAL, words: str = "equal the reference") -> str:
    is_equal = read_voxels(mask) == read_voxels(other)
    if (share := float(is_equal.mean())) < least:
        raise FailedError(f"Only {share:.3%} of the voxels {words}, and at least {least:.1%} should.")
    for tile in tiles(is_equal.shape, [_TILE] * 3):
        if math.prod(map(len, tile)) >= _TILE**2 and (own := is_equal[slices(tile)].mean()) < 0.5:
            raise FailedError(f"Only {own:.0%} of the voxels {words} near {[span.start for span in tile]}.")
    return f"{share:.3%} of the voxels {words}."


def _least_equal(gpu: Gpu) -> float:
    return _LEAST_EQUAL_IN_TF32 if _uses_tf32(gpu) else _LEAST_EQUAL


def _within_ram(memory: Mapping[str, Any]) -> str:
    planned, measured = memory["planned"]["ram_bytes"], memory["measured"]["ram_bytes"]
    if measured > planned:
        raise FailedError(f"It took {size_text(measured)} of RAM, which is more than the {size_text(planned)} planned.")
    return f"It took {size_text(measured)} of RAM, of {size_text(planned)} planned."


def _just_enough(memory: Mapping[str, Any]) -> dict[str, Any]:
    return {"gpu_budget": int(MARGIN * memory["planned"]["gpu_bytes"]) + MIB}


def _gpu_sizes(memory: Mapping[str, Any], budget: int) -> str:
    planned, measured = (size_text(memory[key]["gpu_bytes"]) for key in ("planned", "measured"))
    return f"It took {measured} of {planned} planned, and needed no fallback in a gpu_budget of {size_text(budget)}."


def _fell_back(memory: Mapping[str, Any]) -> str:
    if not (notes := [note for note in memory["notes"] if "ran out of memory" in note]):
        raise FailedError(" ".join(["The GPU was capped, but no fallback was reported.", *memory["notes"]]))
    return notes[-1]


def _uses_tf32(gpu: Gpu) -> bool:
    return gpu.capability >= (8, 0) and torch.backends.cudnn.allow_tf32


@contextmanager
def _without_tf32() -> Iterator[None]:
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@contextmanager
def _filling_up(gpu: Gpu, at_pass: int) -> Iterator[None]:
    """Cap the GPU in the middle of a job, when it has been planned, so that the allocator itself runs out.

    Nothing is taken from other programs. The job lifts the cap when it ends.
    """
    ballast, passes = [], 0

    def before_pass(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        nonlocal passes
        if isinstance(module, SegResNet) and inputs[0].device == gpu.device and (passes := passes + 1) == at_pass:
            driver().set_per_process_memory_fraction(0.0, gpu.device)
            # The cap only stops the allocator from growing, so the gaps in what it has are filled too.
            with suppress(torch.OutOfMemoryError):
                for _ in range(driver().memory_reserved(gpu.device) // _BALLAST_BYTES):
                    ballast.append(torch.empty(_BALLAST_BYTES, dtype=torch.uint8, device=gpu.device))

    try:
        with register_module_forward_pre_hook(before_pass):
            yield
    finally:
        ballast.clear()
