"""An endless stream of batches. It is made on the CPU alone, from random generators of its own."""

import itertools
from collections.abc import Generator, Sequence

import numpy as np
import torch

from lowmem.data.batch import DRAWS, Batch, augment
from lowmem.data.cached_cases import CachedCase
from lowmem.data.patches import PatchSampler, read_patch
from lowmem.data.simulated_clicks import first_clicks
from lowmem.data.spatial_augmentation import WARPED_SHARE, draw_warp, read_warped, warped
from lowmem.devices.placement import CPU
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.resized import Resized
from lowmem.settings.schema import TrainSettings
from lowmem.utils.prefetch import prefetch

_GAMMA_SHARE, _NOISE_SHARE = 0.3, 0.15
_MOST_NOISE = 0.1  # of the patch's deviation
_Drawn = tuple[CachedCase, int, torch.Tensor, torch.Tensor]  # the class of a crop's object or 0, the image, the classes


def draw_patch(
    sampler: PatchSampler, settings: TrainSettings, random: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Clicks]:
    """An image, its classes, the draws for `augment`, and the clicks to start with."""
    case, number, image, classes = (_resized if settings.is_resized else _window)(sampler, settings, random)
    letters = ["RAS"[axis] for axis, _ in case.image.orientation.axes]
    if axes := [1 + letters.index(axis) for axis in settings.mirror if random.random() < 0.5]:
        image, classes = image.flip(axes), classes.flip(axes)
    if settings.augment and random.random() < _NOISE_SHARE:
        noise = torch.from_numpy(random.standard_normal(image.shape, np.float32))
        image.addcmul_(
            noise, image.std(dim=(1, 2, 3), keepdim=True, correction=0), value=random.uniform(0, _MOST_NOISE)
        )
    draws = random.uniform(-1, 1, DRAWS) * [1, 1, random.random() < _GAMMA_SHARE]
    clicks = first_clicks(classes[0].numpy() == 1, number, settings, random) if settings.is_cropped else NO_CLICKS
    return image, classes, torch.from_numpy(draws.astype(np.float32)), clicks


def _window(sampler: PatchSampler, settings: TrainSettings, random: np.random.Generator) -> _Drawn:
    case, box = sampler.choose(random)
    if settings.augment and random.random() < WARPED_SHARE:
        return case, 0, *read_warped(case, box, draw_warp(settings.roi_size, case.image.spacing_mm, random))
    return case, 0, *read_patch(case, box)


def _resized(sampler: PatchSampler, settings: TrainSettings, random: np.random.Generator) -> _Drawn:
    """What Run would show the network: a whole scan, or the crop that a click on some label would give."""
    if settings.is_cropped:
        case, number, voxel = sampler.labelled_voxel(random)
        if settings.clicks == "centre":
            voxel = case.image.orientation.points_from_ras(case.points_of(number).mean(axis=0).astype(int))
        view = Resized.around(voxel[None], case.image, settings)
    else:
        case, number = sampler.any_case(random), 0
        view = Resized.of(case.image, settings)
    target = case.to_target(view.read_label(case.label), number)
    image, classes = view.read(), torch.from_numpy(target)[None]
    if settings.augment and random.random() < WARPED_SHARE:
        image, classes = warped(image, classes, view.shape, np.zeros(3), draw_warp(view.shape, view.spacing_mm, random))
    return case, number, image, classes


def batches(
    cases: Sequence[CachedCase],
    settings: TrainSettings,
    work: torch.device = CPU,
    first_step: int = 0,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Generator[Batch, None, None]:
    """This rank's part of each step's patches. Changing the intensities for a card is left to the caller.

    Each patch has a generator of its own, so neither workers nor ranks nor a resumed run change it.
    """
    sampler, first = PatchSampler(cases, settings.roi_size), group.rank * settings.batch_size

    def prepare(step: int) -> Batch:
        randoms = [np.random.default_rng([settings.seed, step, first + n]) for n in range(settings.batch_size)]
        patches = [draw_patch(sampler, settings, random) for random in randoms]
        *tensors, clicks = zip(*patches, strict=True)
        images, classes, draws = map(torch.stack, tensors)
        seed = int(randoms[0].integers(2**62))
        if settings.augment and work != CPU:
            return Batch(images, classes, draws.T, seed, clicks)
        return Batch(augment(images, draws.T) if settings.augment else images, classes, None, seed, clicks)

    return prefetch(prepare, itertools.count(first_step), settings.workers)
