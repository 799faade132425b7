"""An endless stream of batches. It is made on the CPU alone, from random generators of its own."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lowmem.memory.placement import CPU, Placement
from lowmem.models.settings import Settings
from lowmem.prefetch import prefetch
from lowmem.training.dataset import CachedCase
from lowmem.training.patches import PatchSampler, read_patch


@dataclass(frozen=True)
class Batch:
    images: torch.Tensor  # (B, C, R, A, S)
    classes: torch.Tensor  # (B, 1, R, A, S)
    draws: torch.Tensor | None  # (2, B): the augmentation, if it is yet to be applied
    seed: int  # for the network's dropout

    def part(self, part: slice, placement: Placement) -> tuple[torch.Tensor, torch.Tensor]:
        """Some augmented images and their classes, on the network's device."""
        images = self.images[part]
        if self.draws is not None:
            images = augment(images.to(placement.work), self.draws[:, part])
        return images.to(placement.network), self.classes[part].to(placement.network)


def augment(images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Vary contrast and brightness, by amounts that follow each channel's own spread, on the images' device."""
    contrast, brightness = draws.to(images.device)[..., None, None, None, None]
    deviation, mean = torch.std_mean(images, dim=(2, 3, 4), keepdim=True)
    return images + (images - mean) * (0.1 * contrast) + deviation * (0.1 * brightness)


def batches(cases: Sequence[CachedCase], settings: Settings, work: torch.device = CPU) -> Generator[Batch, None, None]:
    """Each has a generator of its own, so workers do not change them. Augmenting for a card is left to the caller."""
    sampler = PatchSampler(cases, settings.roi_size)

    def prepare(step: int) -> Batch:
        random = np.random.default_rng([settings.seed, step])
        patches = [read_patch(*sampler.choose(random)) for _ in range(settings.batch_size)]
        images, classes = map(torch.stack, zip(*patches, strict=True))
        draws = torch.from_numpy(random.uniform(-1, 1, (2, len(images))).astype(np.float32))
        seed = int(random.integers(2**62))
        return (
            Batch(augment(images, draws), classes, None, seed) if work == CPU else Batch(images, classes, draws, seed)
        )

    return prefetch(prepare, itertools.count(), settings.workers)
