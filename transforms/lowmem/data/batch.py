"""Hold a step's patches on their way to the network, and augment their intensities."""

from dataclasses import dataclass

import torch

from lowmem.devices.placement import Placement
from lowmem.preprocessing.clicks import Clicks, with_clicks
from lowmem.settings.schema import TrainSettings

DRAWS = 3  # Each patch has a random number for its contrast, its brightness and its gamma.


@dataclass(frozen=True)
class Batch:
    images: torch.Tensor  # (B, C, R, A, S)
    classes: torch.Tensor  # (B, 1, R, A, S) classes or, under a sigmoid, columns of `membership`
    draws: torch.Tensor | None  # These (DRAWS, B) numbers from -1 to 1 are for `augment`, if it is yet to be applied.
    seed: int  # It seeds the network's dropout and the corrective clicks.
    clicks: tuple[Clicks, ...] = ()  # Each patch has its clicks, if the model takes any.
    membership: torch.Tensor | None = None  # Under a sigmoid, this joins the tables of `CachedCase.membership`.

    def part(self, part: slice, placement: Placement, settings: TrainSettings) -> tuple[torch.Tensor, torch.Tensor]:
        """Return some augmented images with their click channels, and their classes, on the network's device."""
        images = self.images[part]
        if self.draws is not None:
            images = augment(images.to(placement.work), self.draws[:, part])
        images = images.to(placement.network)
        if settings.click_channels:
            images = torch.stack([with_clicks(*each, settings) for each in zip(images, self.clicks[part], strict=True)])
        return images, self.classes[part].to(placement.network)


def augment(images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Vary gamma, contrast and brightness, by amounts that follow each channel's own spread, on the images' device."""
    contrast, brightness, gamma = draws.to(images.device)[..., None, None, None, None]
    space = (2, 3, 4)
    deviation, mean = torch.std_mean(images, dim=space, keepdim=True)
    bent = images - images.amin(dim=space, keepdim=True)
    bent.div_(bent.amax(dim=space, keepdim=True).clamp_(min=1e-20))
    bent.lerp_(bent.square(), 0.4 * gamma)  # This is a gamma of about 0.7 to 1.35, at a tenth of a power's cost.
    new_deviation, new_mean = torch.std_mean(bent, dim=space, keepdim=True)
    gain = deviation * (1 + 0.15 * contrast) / new_deviation.clamp_(min=1e-20)
    return bent.sub_(new_mean).mul_(gain).add_(mean + deviation * (0.1 * brightness))
