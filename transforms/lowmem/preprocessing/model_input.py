"""Read a scan as the network sees it. This is the one definition of preprocessing, for Run and for Train."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.devices.placement import CPU
from lowmem.errors import LowmemError
from lowmem.preprocessing.grid import ModelGrid, checked_shape, oriented_scan
from lowmem.preprocessing.intensity import Intensity, fit_intensity
from lowmem.preprocessing.orientation import Orientation, Reoriented
from lowmem.preprocessing.resample import read_linear, read_linear_bytes
from lowmem.preprocessing.separable import apply_taps, kernel_taps
from lowmem.settings.recipes import channel_recipes
from lowmem.settings.schema import ModelSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, Geometry, Size, tiles

_TILE = (96, 96, 96)  # A pass over a whole scan takes these tiles on the CPU, and window-sized ones on a GPU.


@dataclass(frozen=True)
class ModelInput:
    """A model input holds no voxels: each region is computed from the cache when it is read."""

    scan: Entry
    orientation: Orientation
    spacing_mm: tuple[float, ...]
    intensities: tuple[Intensity, ...]  # Each channel is normalised by itself.

    @classmethod
    def of(
        cls,
        scan: Entry,
        settings: ModelSettings,
        device: torch.device = CPU,
        crop: Box | None = None,
        previous: Entry | None = None,
    ) -> "ModelInput":
        """The first time for a spacing and recipe, this makes up to two passes over the cached scan."""
        assert scan.file, "only a scan that was found by its file has the file's axes"
        geometry, spacing = oriented_scan(scan.file, settings)
        checked_shape(scan.source, geometry, spacing)
        plain = cls(scan, orientation := Orientation.of(scan.file, settings.axes), spacing, ())

        def whole_scan(channel: int, steps: Intensity) -> Iterator[torch.Tensor]:
            boxes = list(tiles(plain.grid.shape, _TILE if device == CPU else settings.roi_size))
            for box in with_progress(boxes, len(boxes), f"Measuring the intensities of {scan.source.name}"):
                yield plain._read_channel(channel, steps, box, device)

        def own_voxels(channel: int) -> Iterator[np.ndarray]:
            for box in tiles(scan.geometry.shape, _TILE):
                yield scan.read(box, channel).astype(np.float32) * np.float32(scan.slope) + np.float32(scan.intercept)

        def fit() -> list[dict[str, Any]]:
            fitted = [
                asdict(fit_intensity(recipe, partial(whole_scan, n), partial(own_voxels, n)))
                for n, recipe in enumerate(channel_recipes(settings.intensity, scan.channels))
            ]
            if not all(math.isfinite(number) for numbers in fitted for number in numbers.values()):
                raise LowmemError(f"The values of {scan.source} are too large to compute with. Check its slope.")
            return fitted

        along = "" if orientation.changes_nothing else f" along {orientation.axes}"
        numbers = scan.load_or_compute(f"intensity {settings.intensity} at {spacing} mm{along}", fit)
        return replace(plain, intensities=tuple(Intensity(**each) for each in numbers))

    @property
    def geometry(self) -> Geometry:
        """This is the scan's geometry, with the model's order of axes."""
        return self.orientation.geometry(self.scan.geometry)

    @cached_property
    def grid(self) -> ModelGrid:
        """The grid is made on first use, so that a Train on many scans starts sooner."""
        return ModelGrid.over(self.geometry, self.spacing_mm)

    def read(self, box: Box, device: torch.device = CPU) -> torch.Tensor:
        """Compute a float32 (C, R, A, S) tensor on `device`. Where `box` leaves the grid, the edge is repeated."""
        channels = [self._read_channel(n, steps, box, device) for n, steps in enumerate(self.intensities)]
        return channels[0][None] if len(channels) == 1 else torch.stack(channels)

    def read_with_zeros(self, box: Box, device: torch.device) -> torch.Tensor:
        """Do as `read` does, but give 0 where `box` leaves the grid."""
        window = self.read(box, device)
        for axis, (span, size) in enumerate(zip(box, self.grid.shape, strict=True), start=1):
            window.movedim(axis, 0)[: max(-span.start, 0)] = 0
            window.movedim(axis, 0)[max(size - span.start, 0) :] = 0
        return window

    def _read_channel(self, channel: int, steps: Intensity, box: Box, device: torch.device) -> torch.Tensor:
        kernel = steps.kernel()
        taps = [
            kernel_taps(np.clip(span, 0, size - 1), size, kernel)
            for span, size in zip(box, self.grid.shape, strict=True)
        ]
        needed, first = tuple(along.needed for along in taps), steps.standardise if steps.first else None
        voxels = read_linear(Reoriented(self.scan, self.orientation), self.grid, needed, device, channel, first)
        return steps.rescale(apply_taps(voxels if first else steps.standardise(voxels), taps)).contiguous()


def read_bytes(steps: np.ndarray, size: Size = _TILE) -> int:
    """Bound the memory of reading or measuring a box of `size` on a grid with these `steps`."""
    with_rim = tuple(side + 4 for side in size)  # The smoothing needs a rim.
    return max(read_linear_bytes(steps, with_rim), 20 * math.prod(with_rim)) + 200 * max(with_rim) ** 2
