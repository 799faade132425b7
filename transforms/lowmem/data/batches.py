"""Draw training batches without end, on the CPU alone and from random generators of their own."""

import itertools
from collections.abc import Generator, Sequence
from functools import singledispatch
from typing import NamedTuple

import numpy as np
import torch

from lowmem.data.batch import DRAWS, Batch, augment
from lowmem.data.cached_cases import CachedCase
from lowmem.data.patches import PatchSampler, read_patch
from lowmem.data.simulated_clicks import first_clicks
from lowmem.data.spatial_augmentation import WARPED_SHARE, draw_warp, read_warped, warped
from lowmem.devices.placement import CPU
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.inference.input_modes import CentreCrops, InputMode, ObjectCrop, WholeScan, input_mode
from lowmem.preprocessing.clicks import Clicks
from lowmem.preprocessing.resized import Resized
from lowmem.settings.schema import TrainSettings
from lowmem.utils.prefetch import prefetch

_GAMMA_SHARE, _NOISE_SHARE = 0.3, 0.15
_MOST_NOISE = 0.1  # This is a share of the patch's deviation.


def draw_patch(
    sampler: PatchSampler, settings: TrainSettings, random: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Clicks, CachedCase]:
    """Draw a (C, R, A, S) image, its (1, R, A, S) target, the numbers for `augment`, its first clicks, and its case."""
    mode = input_mode(settings)
    case, number, image, classes = _draw(mode, sampler, settings.augment, random)
    letters = ["RAS"[axis] for axis, _ in case.image.orientation.axes]
    if axes := [1 + letters.index(axis) for axis in settings.mirror if random.random() < 0.5]:
        image, classes = image.flip(axes), classes.flip(axes)
    if settings.augment and random.random() < _NOISE_SHARE:
        noise = torch.from_numpy(random.standard_normal(image.shape, np.float32))
        deviation = image.std(dim=(1, 2, 3), keepdim=True, correction=0)
        image.addcmul_(noise, deviation, value=random.uniform(0, _MOST_NOISE))
    draws = random.uniform(-1, 1, DRAWS) * [1, 1, random.random() < _GAMMA_SHARE]
    clicks = first_clicks(mode, classes[0].numpy(), number, random)
    return image, classes, torch.from_numpy(draws.astype(np.float32)), clicks, case


class _Sample(NamedTuple):
    case: CachedCase
    number: int  # A crop shows an object of this class. Otherwise it is 0.
    image: torch.Tensor
    classes: torch.Tensor


@singledispatch
def _draw(mode: InputMode, sampler: PatchSampler, warps: bool, random: np.random.Generator) -> _Sample:
    """Draw what a Run in this mode would show the network, which by default is a patch."""
    case, box = sampler.choose(random)
    if warps and random.random() < WARPED_SHARE:
        warp = draw_warp(mode.settings.roi_size, case.image.spacing_mm, random)
        return _Sample(case, 0, *read_warped(case, box, warp))
    return _Sample(case, 0, *read_patch(case, box))


@_draw.register
def _draw_scan(mode: WholeScan, sampler: PatchSampler, warps: bool, random: np.random.Generator) -> _Sample:
    case = sampler.any_case(random)
    return _read_resized(case, 0, Resized.of(case.image, mode.settings), warps, random)


@_draw.register
def _draw_object(mode: ObjectCrop, sampler: PatchSampler, warps: bool, random: np.random.Generator) -> _Sample:
    case, number, voxel = sampler.labelled_voxel(random)
    return _read_resized(case, number, mode.crop(case.image, voxel[None]), warps, random)


@_draw.register
def _draw_centre(mode: CentreCrops, sampler: PatchSampler, warps: bool, random: np.random.Generator) -> _Sample:
    case, number, _ = sampler.labelled_voxel(random)
    centre = case.image.orientation.points_from_ras(case.sample_voxels(number).mean(axis=0).astype(int))
    return _read_resized(case, number, mode.crop(case.image, centre[None]), warps, random)


def _read_resized(case: CachedCase, number: int, view: Resized, warps: bool, random: np.random.Generator) -> _Sample:
    image, classes = view.read(), torch.from_numpy(case.to_target(view.read_label(case.label), number))[None]
    if warps and random.random() < WARPED_SHARE:
        image, classes = warped(image, classes, view.shape, np.zeros(3), draw_warp(view.shape, view.spacing_mm, random))
    return _Sample(case, number, image, classes)


def _join_memberships(cases: Sequence[CachedCase], targets: torch.Tensor, labels: int) -> torch.Tensor:
    """Put the tables of a batch's cases side by side, and renumber each patch's target in place to suit."""
    tables = [case.membership(labels) for case in cases]
    firsts = itertools.accumulate((table.shape[1] for table in tables[:-1]), initial=0)
    for target, first in zip(targets, firsts, strict=True):
        target += first
    return torch.from_numpy(np.concatenate(tables, axis=1))


def batches(
    cases: Sequence[CachedCase],
    settings: TrainSettings,
    work: torch.device = CPU,
    first_step: int = 0,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Generator[Batch, None, None]:
    """Yield this rank's part of each step's patches. If `work` is a GPU, `Batch.part` augments the intensities.

    Each patch has a generator of its own, so neither workers nor ranks nor a resumed run change it.
    """
    sampler, first = PatchSampler(cases, settings.roi_size), group.rank * settings.batch_size

    def prepare(step: int) -> Batch:
        randoms = [np.random.default_rng([settings.seed, step, first + n]) for n in range(settings.batch_size)]
        patches = [draw_patch(sampler, settings, random) for random in randoms]
        *tensors, clicks, drawn = zip(*patches, strict=True)
        images, classes, draws = map(torch.stack, tensors)
        seed = int(randoms[0].integers(2**62))
        membership = _join_memberships(drawn, classes, settings.outputs) if settings.activation == "sigmoid" else None
        if settings.augment and work != CPU:
            return Batch(images, classes, draws.T, seed, clicks, membership)
        return Batch(augment(images, draws.T) if settings.augment else images, classes, None, seed, clicks, membership)

    return prefetch(prepare, itertools.count(first_step), settings.workers)
