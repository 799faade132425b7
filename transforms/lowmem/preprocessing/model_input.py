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
from lowmem.devices.transfers import upload
from lowmem.errors import LowmemError
from lowmem.preprocessing.cascade import CASCADE_BYTES
from lowmem.preprocessing.conflicts import check_preprocessing
from lowmem.preprocessing.cubic import read_cubic_bytes
from lowmem.preprocessing.grid import ModelGrid, checked_shape, oriented_scan
from lowmem.preprocessing.intensity import Intensity, fit_intensity
from lowmem.preprocessing.orientation import Orientation
from lowmem.preprocessing.resample import read_linear_bytes
from lowmem.preprocessing.resamplers import Reader, Resampler, resampler_for
from lowmem.preprocessing.scan_view import TILE as _TILE
from lowmem.preprocessing.scan_view import ScanView
from lowmem.preprocessing.separable import apply_taps, kernel_taps
from lowmem.preprocessing.zoom import ZOOM_BYTES
from lowmem.settings.recipes import Recipe, channel_recipes
from lowmem.settings.schema import ModelSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, Geometry, Size, tiles


@dataclass(frozen=True)
class ModelInput:
    """A model input holds no voxels: each region is computed from the cache when it is read."""

    resampler: Resampler
    intensities: tuple[Intensity, ...]  # Each channel is normalised by itself.
    readers: tuple[Reader, ...]  # Each channel has one, which resamples it.
    cascade_channels: int

    @classmethod
    def of(
        cls,
        scan: Entry,
        settings: ModelSettings,
        device: torch.device = CPU,
        crop: Box | None = None,
        previous: Entry | None = None,
    ) -> "ModelInput":
        """The first time for a spacing and recipe, this makes a few passes over the cached scan.

        The scan is cut to `crop`, a box in RAS order, before all else. `previous` has the class numbers that the
        stage before has found, on the scan's grid, for a model with `cascade_channels`.
        """
        assert scan.file, "only a scan that was found by its file has the file's axes"
        check_preprocessing(settings)
        checked_shape(scan.source, *oriented_scan(scan.file, settings))
        resampler = resampler_for(ScanView.of(scan, settings, crop), settings, previous)
        recipes = channel_recipes(settings.intensity, scan.channels)

        def whole_scan(channel: int, steps: Intensity) -> Iterator[torch.Tensor]:
            boxes = list(tiles(resampler.grid.shape, _TILE if device == CPU else settings.roi_size))
            reader = resampler.reader(channel, steps, is_masked=False)
            for box in with_progress(boxes, len(boxes), f"Measuring the intensities of {scan.source.name}"):
                yield _read_channel(reader, steps, resampler.grid.shape, box, device)

        def fit(channel: int, recipe: Recipe) -> dict[str, Any]:
            is_masked = "masked" in recipe.words  # The mask lies on the scan's own voxels, so it implies `first`.
            recipe = replace(recipe, words=(*recipe.words, "first")) if is_masked else recipe
            own_voxels = partial(resampler.own_voxels, channel, is_masked)
            numbers = asdict(fit_intensity(recipe, partial(whole_scan, channel), own_voxels))
            if not all(map(math.isfinite, numbers.values())):
                raise LowmemError(f"The values of {scan.source} are too large to compute with. Check its slope.")
            return numbers

        key = f"intensity {settings.intensity} {resampler.key}"
        fitted = scan.load_or_compute(key, lambda: [fit(*each) for each in enumerate(recipes)])
        intensities = tuple(Intensity(**numbers) for numbers in fitted)
        readers = (resampler.reader(n, steps, "masked" in recipes[n].words) for n, steps in enumerate(intensities))
        return cls(resampler, intensities, tuple(readers), settings.cascade_channels)

    @property
    def view(self) -> ScanView:
        return self.resampler.view

    @property
    def scan(self) -> Entry:
        return self.view.scan

    @property
    def orientation(self) -> Orientation:
        return self.view.scan_orientation

    @property
    def spacing_mm(self) -> tuple[float, ...]:
        return self.resampler.spacing_mm

    @property
    def geometry(self) -> Geometry:
        """This is the scan's geometry, with the model's order of axes."""
        return self.orientation.geometry(self.scan.geometry)

    @cached_property
    def grid(self) -> ModelGrid:
        """This is the model's grid, with coordinates on the whole scan, however that was cropped and zoomed."""
        return self.view.on_scan(self.resampler.grid)

    def read(self, box: Box, device: torch.device = CPU) -> torch.Tensor:
        """Compute a float32 (C, R, A, S) tensor on `device`. Where `box` leaves the grid, the edge is repeated."""
        along = zip(self.readers, self.intensities, strict=True)
        channels = [_read_channel(reader, steps, self.grid.shape, box, device) for reader, steps in along]
        if self.cascade_channels:
            classes = upload(self.resampler.previous_classes(box), device)
            channels += [classes == number for number in range(1, self.cascade_channels + 1)]
        if len(channels) == 1:
            return channels[0][None]
        window = channels[0].new_empty((len(channels), *channels[0].shape))
        for place, channel in zip(window, channels, strict=True):
            place.copy_(channel)
        return window

    def read_with_zeros(self, box: Box, device: torch.device) -> torch.Tensor:
        """Do as `read` does, but give 0 where `box` leaves the grid."""
        window = self.read(box, device)
        for axis, (span, size) in enumerate(zip(box, self.grid.shape, strict=True), start=1):
            window.movedim(axis, 0)[: max(-span.start, 0)] = 0
            window.movedim(axis, 0)[max(size - span.start, 0) :] = 0
        return window


def _read_channel(reader: Reader, steps: Intensity, shape: Size, box: Box, device: torch.device) -> torch.Tensor:
    kernel = steps.kernel()
    taps = [kernel_taps(np.clip(span, 0, size - 1), size, kernel) for span, size in zip(box, shape, strict=True)]
    voxels = reader(tuple(along.needed for along in taps), device)
    return steps.rescale(apply_taps(voxels if steps.first else steps.standardise(voxels), taps)).contiguous()


def read_bytes(steps: np.ndarray, size: Size = _TILE, settings: ModelSettings | None = None) -> int:
    """Bound the memory of reading or measuring a box of `size` on a grid with these `steps`, in a model's way."""
    with_rim = tuple(side + 4 for side in size)  # The smoothing needs a rim.
    resampling, more = read_linear_bytes(steps, with_rim), 0
    if settings and settings.resampling == "nnunet":
        after_zoom = max(settings.spacing) / min(settings.zoom) if all(settings.zoom) else steps
        resampling = read_cubic_bytes(np.broadcast_to(after_zoom, 3), with_rim)
        more = ZOOM_BYTES * any(settings.zoom) + CASCADE_BYTES * bool(settings.cascade_channels)
    return max(resampling, 20 * math.prod(with_rim)) + 200 * max(with_rim) ** 2 + more
