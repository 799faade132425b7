"""Normalise intensities. Each recipe is the same three steps, with numbers that a pass over the scan finds."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from monai.networks.layers import gaussian_1d

from lowmem.preprocessing.percentiles import percentiles
from lowmem.settings.recipes import Recipe

_STOCK_SIGMA = 0.4


@dataclass(frozen=True)
class Intensity:
    """Standardise, smooth, then map linearly. The defaults change nothing."""

    mean: float = 0.0
    deviation: float = 1.0
    keep_zeros: bool = False  # Voxels that are exactly zero are not standardised.
    clip: bool = False  # Values are clipped to 0..1 after standardising.
    sigma: float = 0.0  # The smoothing has this sigma, in model voxels.
    gain: float = 1.0
    offset: float = 0.0
    first: bool = False  # The scan's own voxels are standardised, before they are resampled.

    def standardise(self, voxels: torch.Tensor) -> torch.Tensor:
        """Subtract the mean and divide by the deviation, in place."""
        # The sign's square is 1 except at zeros, and is several times faster than a boolean mask.
        shifted = voxels.sub_(voxels.sign().square_(), alpha=self.mean) if self.keep_zeros else voxels.sub_(self.mean)
        shifted.div_(self.deviation)
        return shifted.clamp_(0, 1) if self.clip else shifted

    def kernel(self) -> np.ndarray:
        return gaussian_1d(torch.tensor(self.sigma)).numpy() if self.sigma else np.ones(1)

    def rescale(self, voxels: torch.Tensor) -> torch.Tensor:
        """Apply the gain and the offset, in place."""
        return voxels.mul_(self.gain).add_(self.offset)


def fit_intensity(
    recipe: Recipe,
    scan: Callable[[Intensity], Iterable[torch.Tensor]],
    own_voxels: Callable[[], Iterable[np.ndarray]],
) -> Intensity:
    """Find the numbers of `recipe` for one scan.

    `scan(steps)` makes a pass over the model's grid, in tiles, with `steps` applied.
    `own_voxels()` makes one over the scan's own grid.
    """
    words = recipe.words
    if recipe.name == "none":
        return Intensity()
    if recipe.name == "zscore":
        tiles = map(torch.from_numpy, own_voxels()) if "first" in words else scan(Intensity())
        mean, deviation = _mean_and_deviation(tiles, skip_zeros="nonzero" in words)
        return Intensity(mean, deviation, keep_zeros="nonzero" in words, first="first" in words)

    if recipe.name == "window":
        low, high = percentiles(own_voxels, recipe.window) if "percentiles" in words else recipe.window
        is_first = "percentiles" in words or "first" in words
        steps = Intensity(low, high - low or 1.0, clip="unclipped" not in words, first=is_first)
        steps = replace(steps, sigma=_STOCK_SIGMA * ("smooth" in words))
        if "stretch" in words:
            return _stretched(steps, scan)
        return replace(steps, gain=recipe.to[1] - recipe.to[0], offset=recipe.to[0])

    # The stock recipe: z-score the non-zero voxels, smooth, and stretch the range onto -1..1.
    mean, deviation = _mean_and_deviation(scan(Intensity()), skip_zeros=True)
    return _stretched(Intensity(mean, deviation, keep_zeros=True, sigma=_STOCK_SIGMA), scan)


def _stretched(steps: Intensity, scan: Callable[[Intensity], Iterable[torch.Tensor]]) -> Intensity:
    low, high = math.inf, -math.inf
    for tile in scan(steps):
        least, most = torch.aminmax(tile)
        low, high = min(low, least.item()), max(high, most.item())
    if low == high:
        return replace(steps, gain=-1.0)  # MONAI's ScaleIntensity treats a flat image so.
    gain = 2 / (high - low)
    return replace(steps, gain=gain, offset=-1 - low * gain)


def _mean_and_deviation(tiles: Iterable[torch.Tensor], skip_zeros: bool) -> tuple[float, float]:
    count, total, squares = 0, 0.0, 0.0
    for tile in tiles:
        values = tile.flatten().double()
        count += int(tile.count_nonzero()) if skip_zeros else len(values)
        total += values.sum().item()
        squares += (values @ values).item()
    if count == 0:
        return 0.0, 1.0
    mean = total / count
    deviation = math.sqrt(max(squares / count - mean**2, 0))
    # What is left of a flat image's deviation is rounding error.
    return mean, deviation if deviation > 1e-6 * abs(mean) else 1.0
