"""Say what `speed=fast` changes: less overlap, and no network for windows of air. Both can change the mask."""

import torch

from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings

_FAST_OVERLAP = 0.125
_AIR_HU = -800  # This lies above the noise of air, and below the vessels of a lung.
_LOWEST_OF_A_CT = -900


def effective_overlap(settings: RunSettings) -> float:
    return min(settings.overlap, _FAST_OVERLAP) if settings.speed == "fast" else settings.overlap


def air_level(image: ModelInput, settings: RunSettings) -> float | None:
    """Return the densest air as the network sees it, or None if no window may be skipped. Only a CT's may."""
    is_ct = settings.modality != "MR" and [low < _LOWEST_OF_A_CT for low, _ in image.scan.ranges] == [True]
    if settings.speed != "fast" or not is_ct or settings.click_channels:
        return None
    (steps,) = image.intensities
    return steps.rescale(steps.standardise(torch.tensor(float(_AIR_HU)))).item()
