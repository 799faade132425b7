"""An endless stream of batches. It is made on the CPU alone, from random generators of its own."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lowmem.memory.placement import CPU, Placement
from lowmem.models.settings import Settings
from lowmem.prefetch import prefetch
from lowmem.team import ALONE, Team
from lowmem.training.dataset import CachedCase
from lowmem.training.patches import PatchSampler, read_patch
from lowmem.training.warping import WARPED_SHARE, draw_warp, read_warped

DRAWS = 3  # for each patch: contrast, brightness and gamma
_GAMMA_SHARE, _NOISE_SHARE = 0.3, 0.15
_MOST_NOISE = 0.1  # of the patch's deviation


@dataclass(frozen=True)
class Batch:
    images: torch.Tensor  # (B, C, R, A, S)
    classes: torch.Tensor  # (B, 1, R, A, S)
    draws: torch.Tensor | None  # (DRAWS, B), from -1 to 1: the change of intensities, if it is yet to be applied
    seed: int  # for the network's dropout

    def part(self, part: slice, placement: Placement) -> tuple[torch.Tensor, torch.Tensor]:
        """Some augmented images and their classes, on the network's device."""
        images = self.images[part]
        if self.draws is not None:
            images = augment(images.to(placement.work), self.draws[:, part])
        return images.to(placement.network), self.classes[part].to(placement.network)


def augment(images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Vary gamma, contrast and brightness, by amounts that follow each channel's own spread, on the images' device."""
    contrast, brightness, gamma = draws.to(images.device)[..., None, None, None, None]
    space = (2, 3, 4)
    deviation, mean = torch.std_mean(images, dim=space, keepdim=True)
    bent = images - images.amin(dim=space, keepdim=True)
    bent.div_(bent.amax(dim=space, keepdim=True).clamp_(min=1e-20))
    bent.lerp_(bent.square(), 0.4 * gamma)  # a gamma of about 0.7 to 1.35, for a tenth of the cost of a power
    new_deviation, new_mean = torch.std_mean(bent, dim=space, keepdim=True)
    gain = deviation * (1 + 0.15 * contrast) / new_deviation.clamp_(min=1e-20)
    return bent.sub_(new_mean).mul_(gain).add_(mean + deviation * (0.1 * brightness))


def draw_patch(
    sampler: PatchSampler, settings: Settings, random: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """An image, its classes, and the draws for `augment`."""
    case, box = sampler.choose(random)
    if settings.augment and random.random() < WARPED_SHARE:
        image, classes = read_warped(case, box, draw_warp(settings.roi_size, settings.spacing, random))
    else:
        image, classes = read_patch(case, box)
    if axes := [1 + "RAS".index(axis) for axis in settings.mirror if random.random() < 0.5]:
        image, classes = image.flip(axes), classes.flip(axes)
    if settings.augment and random.random() < _NOISE_SHARE:
        noise = torch.from_numpy(random.standard_normal(image.shape, np.float32))
        image.addcmul_(
            noise, image.std(dim=(1, 2, 3), keepdim=True, correction=0), value=random.uniform(0, _MOST_NOISE)
        )
    draws = random.uniform(-1, 1, DRAWS) * [1, 1, random.random() < _GAMMA_SHARE]
    return image, classes, torch.from_numpy(draws.astype(np.float32))


def batches(
    cases: Sequence[CachedCase], settings: Settings, work: torch.device = CPU, first_step: int = 0, team: Team = ALONE
) -> Generator[Batch, None, None]:
    """This rank's part of each step's patches. Changing the intensities for a card is left to the caller.

    Each patch has a generator of its own, so neither workers nor ranks nor a resumed run change it.
    """
    sampler, first = PatchSampler(cases, settings.roi_size), team.rank * settings.batch_size

    def prepare(step: int) -> Batch:
        randoms = [np.random.default_rng([settings.seed, step, first + n]) for n in range(settings.batch_size)]
        patches = [draw_patch(sampler, settings, random) for random in randoms]
        images, classes, draws = map(torch.stack, zip(*patches, strict=True))
        seed = int(randoms[0].integers(2**62))
        if settings.augment and work != CPU:
            return Batch(images, classes, draws.T, seed)
        return Batch(augment(images, draws.T) if settings.augment else images, classes, None, seed)

    return prefetch(prepare, itertools.count(first_step), settings.workers)
