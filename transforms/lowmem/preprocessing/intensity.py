"""Normalise intensities. Each recipe is the same three steps, with numbers that a pass over the scan finds."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from lowmem.preprocessing.gaussian import gaussian_kernel
from lowmem.preprocessing.percentiles import percentiles
from lowmem.settings.recipes import Recipe

STOCK_SIGMA = 0.4
_STOCK_RECIPE = Recipe("zscore", words=("nonzero", "smooth", "stretch"))
_TANH_LIMIT = 3.0  # Auto3DSeg bends z-scores so that they stay within this many deviations.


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
    start: float = 0.0  # Standardised values from 0 to 1 are mapped to the range of this start and width.
    width: float = 1.0
    sigmoid: bool = False
    tanh: bool = False

    def standardise(self, voxels: torch.Tensor) -> torch.Tensor:
        """Apply all the steps that act on each voxel by itself and come before the smoothing, in place."""
        # The sign's square is 1 except at zeros, and is several times faster than a boolean mask.
        shifted = voxels.sub_(voxels.sign().square_(), alpha=self.mean) if self.keep_zeros else voxels.sub_(self.mean)
        shifted.div_(self.deviation)
        if self.clip:
            shifted.clamp_(0, 1)
        if (self.start, self.width) != (0, 1):
            shifted.mul_(self.width).add_(self.start)
        if self.tanh:
            shifted.div_(_TANH_LIMIT).tanh_().mul_(_TANH_LIMIT)
        return shifted.sigmoid_() if self.sigmoid else shifted

    def kernel(self) -> np.ndarray:
        return gaussian_kernel(self.sigma).numpy() if self.sigma else np.ones(1)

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
    recipe = _STOCK_RECIPE if recipe.name == "radiology" else recipe
    words = recipe.words
    steps = Intensity(
        first="first" in words or "percentiles" in words,
        sigmoid="sigmoid" in words,
        tanh="tanh" in words,
        sigma=STOCK_SIGMA * ("smooth" in words),
    )
    if recipe.name == "zscore":

        def tiles() -> Iterable[torch.Tensor]:
            return map(torch.from_numpy, own_voxels()) if steps.first else scan(Intensity())

        mean, deviation = _mean_and_deviation(tiles(), skip_zeros="nonzero" in words)
        mean = _extremes(tiles())[0] if "minimum" in words else mean
        steps = replace(steps, mean=mean, deviation=deviation, keep_zeros="nonzero" in words)
    if recipe.name == "window":
        low, high = percentiles(own_voxels, recipe.window) if "percentiles" in words else recipe.window
        steps = replace(steps, mean=low, deviation=high - low or 1.0, clip="unclipped" not in words)
    if "stretch" not in words:
        return replace(steps, start=recipe.to[0], width=recipe.to[1] - recipe.to[0])

    (low, high), (start, end) = _extremes(scan(steps)), recipe.to if "to" in words else (-1.0, 1.0)
    if low == high:
        return replace(steps, gain=start)  # MONAI's ScaleIntensity treats a flat image so.
    gain = (end - start) / (high - low)
    return replace(steps, gain=gain, offset=start - low * gain)


def _extremes(tiles: Iterable[torch.Tensor]) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    for tile in tiles:
        least, most = torch.stack(torch.aminmax(tile)).cpu().tolist()
        low, high = min(low, least), max(high, most)
    return low, high


def _mean_and_deviation(tiles: Iterable[torch.Tensor], skip_zeros: bool) -> tuple[float, float]:
    sums = np.zeros(3)
    for tile in tiles:
        values = tile.flatten().double()
        counted = tile.count_nonzero().double() if skip_zeros else values.new_full((), len(values))
        sums += torch.stack([counted, values.sum(), values @ values]).cpu().numpy()
    count, total, squares = sums.tolist()
    if count == 0:
        return 0.0, 1.0
    mean = total / count
    deviation = math.sqrt(max(squares / count - mean**2, 0))
    # What is left of a flat image's deviation is rounding error.
    return mean, deviation if deviation > 1e-6 * abs(mean) else 1.0
