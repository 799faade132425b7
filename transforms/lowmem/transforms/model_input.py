"""A scan as the network sees it: the one definition of preprocessing."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.memory.placement import CPU
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.transforms.grid import ModelGrid
from lowmem.transforms.intensity import Intensity, fit_intensity
from lowmem.transforms.resample import read_linear, read_linear_bytes
from lowmem.transforms.separable import apply_taps, kernel_taps
from lowmem.volumes.geometry import Box, Size, tiles

_TILE = (96, 96, 96)  # for passes over a whole scan on the CPU. On a card they keep to the window.


@dataclass(frozen=True)
class ModelInput:
    """Holds no voxels: each region is computed from the cache when it is read."""

    scan: Entry
    grid: ModelGrid
    intensity: Intensity

    @classmethod
    def of(cls, scan: Entry, settings: Settings, device: torch.device = CPU) -> "ModelInput":
        """The first time for a spacing and recipe, this makes up to two passes over the cached scan."""
        grid = ModelGrid.over(scan.geometry, settings.spacing)

        def whole_scan(steps: Intensity) -> Iterator[torch.Tensor]:
            boxes = list(tiles(grid.shape, _TILE if device == CPU else settings.roi_size))
            for box in with_progress(boxes, len(boxes), f"Measuring the intensities of {scan.source.name}"):
                yield cls(scan, grid, steps).read(box, device)

        question = f"intensity {settings.intensity} at {settings.spacing} mm"
        numbers = scan.remember(question, lambda: asdict(fit_intensity(settings.intensity, whole_scan)))
        return cls(scan, grid, Intensity(**numbers))

    def read(self, box: Box, device: torch.device = CPU) -> torch.Tensor:
        """A float32 (R, A, S) tensor, computed on `device`. Where `box` leaves the grid, the edge is repeated."""
        kernel = self.intensity.kernel()
        taps = [
            kernel_taps(np.clip(span, 0, size - 1), size, kernel)
            for span, size in zip(box, self.grid.shape, strict=True)
        ]
        voxels = read_linear(self.scan, self.grid, tuple(along.needed for along in taps), device)
        return self.intensity.rescale(apply_taps(self.intensity.standardise(voxels), taps)).contiguous()


def read_bytes(steps: np.ndarray, size: Size = _TILE) -> int:
    """An upper bound on the memory of reading a box of `size`, or measuring it, on a grid with these `steps`."""
    with_rim = tuple(side + 4 for side in size)  # for the smoothing
    return max(read_linear_bytes(steps, with_rim), 20 * math.prod(with_rim)) + 200 * max(with_rim) ** 2
