"""An endless stream of augmented batches."""

import itertools
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import torch

from lowmem.memory.placement import Placement
from lowmem.models.settings import Settings
from lowmem.prefetch import prefetch
from lowmem.training.dataset import CachedCase
from lowmem.training.patches import PatchSampler, read_patch

Batch = tuple[torch.Tensor, torch.Tensor]  # (B, 1, R, A, S) images and classes


def augment(images: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Vary contrast and brightness, by amounts that follow each patch's own spread, on the images' device."""
    draws = random.uniform(-1, 1, (2, len(images), 1, 1, 1, 1)).astype(np.float32)
    contrast, brightness = torch.from_numpy(draws).to(images.device)
    deviation, mean = torch.std_mean(images, dim=(1, 2, 3, 4), keepdim=True)
    return images + (images - mean) * (0.1 * contrast) + deviation * (0.1 * brightness)


def batches(cases: Sequence[CachedCase], settings: Settings, placement: Placement) -> Generator[Batch, None, None]:
    """Batches on the network's device. Each has a generator of its own, so workers do not change them."""
    sampler = PatchSampler(cases, settings.roi_size)
    augment_in_workers = placement.work.type == "cpu"

    def prepare(step: int) -> tuple[torch.Tensor, torch.Tensor, np.random.Generator]:
        random = np.random.default_rng([settings.seed, step])
        patches = [read_patch(*sampler.choose(random)) for _ in range(settings.batch_size)]
        images, classes = map(torch.stack, zip(*patches, strict=True))
        return augment(images, random) if augment_in_workers else images, classes, random

    with closing(prefetch(prepare, itertools.count(), settings.workers)) as prepared:
        for on_host, classes, random in prepared:
            images = on_host.to(placement.network)
            yield images if augment_in_workers else augment(images, random), classes.to(placement.network)
