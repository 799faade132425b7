"""Define the resampler, which brings a view of a scan to the model's spacing, in MONAI's way or in nnU-Net's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.devices.placement import CPU
from lowmem.devices.transfers import upload
from lowmem.errors import LowmemError
from lowmem.preprocessing.cascade import OUTSIDE, PreviousStage
from lowmem.preprocessing.cubic import read_cubic, value_ranges
from lowmem.preprocessing.grid import ModelGrid, model_spacing, oriented_scan
from lowmem.preprocessing.intensity import Intensity
from lowmem.preprocessing.nnunet_grid import NnunetGrid, resized_shape, spacing_before_resizing
from lowmem.preprocessing.nonzero_mask import NonzeroMask
from lowmem.preprocessing.orientation import Orientation
from lowmem.preprocessing.resample import read_linear
from lowmem.preprocessing.scan_view import ScanView
from lowmem.preprocessing.zoom import zoomed_shape
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box, Geometry, Size

Reader = Callable[[Box, torch.device], torch.Tensor]  # It gives one channel's float32 values in a box inside the grid.


def resampler_for(view: ScanView, settings: ModelSettings, previous: Entry | None) -> "Resampler":
    assert view.scan.file
    if settings.resampling != "nnunet":
        return MonaiResampler(view, oriented_scan(view.scan.file, settings)[1])
    assert not (previous and view.zoomed), "the previous stage's mask lies on the scan's own grid"
    view_mm = spacing_before_resizing(view.scan.file, settings)
    stage = PreviousStage(previous, view) if previous else None
    return NnunetResampler(view, model_spacing(view_mm, settings), view_mm, stage)


def grid_shape(file: Geometry, settings: ModelSettings) -> Size:
    """Return the shape of the model's grid from the header alone. Cropping can only make it smaller."""
    if settings.resampling != "nnunet":
        return ModelGrid.over(*oriented_scan(file, settings)).shape
    in_ras, view_mm = file.in_ras_order(), spacing_before_resizing(file, settings)
    shape = zoomed_shape(in_ras.shape, in_ras.spacing_mm, settings.zoom)
    own = tuple(shape[axis] for axis, _ in Orientation.of(file, settings.axes).axes)
    return resized_shape(own, view_mm, model_spacing(view_mm, settings))


@dataclass(frozen=True)
class Resampler(ABC):
    """Boxes have the model's order of axes."""

    view: ScanView
    spacing_mm: tuple[float, ...]

    @property
    @abstractmethod
    def grid(self) -> ModelGrid:
        """This is the model's grid, with coordinates on the view."""

    @property
    @abstractmethod
    def key(self) -> str:
        """This names all that the resampled values depend on, but for the scan."""

    @abstractmethod
    def own_voxels(self, channel: int, is_masked: bool) -> Iterator[np.ndarray]:
        """Make a pass over the float32 values that are measured for a recipe that comes before the resampling."""

    @abstractmethod
    def reader(self, channel: int, steps: Intensity, is_masked: bool) -> Reader:
        """Return a reader of one channel, which standardises the view's own voxels if `steps` come first."""

    def previous_classes(self, box: Box) -> np.ndarray:
        """Return the classes that a cascade's previous stage has found in `box` of the model's grid."""
        raise LowmemError("This network is the second stage of a cascade, and cannot run without the first.")


@dataclass(frozen=True)
class MonaiResampler(Resampler):
    """This one interpolates linearly, as MONAI's `Spacing` does."""

    @cached_property
    def grid(self) -> ModelGrid:
        """The grid is made on first use, so that a Train on many scans starts sooner."""
        return ModelGrid.over(self.view.geometry, self.spacing_mm)

    @property
    def key(self) -> str:
        orientation = self.view.orientation
        along = "" if orientation.changes_nothing else f" along {orientation.axes}"
        return f"at {self.spacing_mm} mm{along}{'' if self.view.is_whole_scan else f' in {self.view.ras_box}'}"

    def own_voxels(self, channel: int, is_masked: bool) -> Iterator[np.ndarray]:
        """Auto3DSeg normalises before it crops, so this pass covers the whole scan."""
        scan = ScanView.plain(self.view.scan)
        return (scan.values(box, channel) for box in scan.tiles("Measuring the intensities"))

    def reader(self, channel: int, steps: Intensity, is_masked: bool) -> Reader:
        return partial(self._read, channel, steps)

    def _read(self, channel: int, steps: Intensity, box: Box, device: torch.device) -> torch.Tensor:
        return read_linear(self.view, self.grid, box, device, channel, steps.standardise if steps.first else None)


@dataclass(frozen=True)
class NnunetResampler(Resampler):
    """This one resizes with a cubic spline, as nnU-Net does."""

    view_mm: tuple[float, ...]
    previous: PreviousStage | None

    @cached_property
    def grid(self) -> NnunetGrid:
        return NnunetGrid.between(self.view.shape, self.view_mm, self.spacing_mm)

    @property
    def key(self) -> str:
        after = f" after {self.previous.mask.folder.name}" if self.previous else ""
        return f"resized to {self.grid.shape} beside {self.grid.coarse_axis} from {self.view.key}{after}"

    def own_voxels(self, channel: int, is_masked: bool) -> Iterator[np.ndarray]:
        for box in self.view.tiles("Measuring the intensities"):
            values = self.view.values(box, channel)
            yield values[self._mask(box)] if is_masked else values

    def reader(self, channel: int, steps: Intensity, is_masked: bool) -> Reader:
        """The first time, this makes a pass for the range to which the spline is clipped."""
        read = partial(self._standardised, channel, steps, is_masked)
        if self.grid.changes_nothing:
            return read
        ranges = self.view.scan.load_or_compute(
            f"ranges of channel {channel} after {steps.first and (steps, is_masked)}, {self.key}",
            lambda: value_ranges(partial(read, device=CPU), self.grid, self.view.tiles("Measuring the range")),
        )
        return partial(self._resized, read, np.array(ranges, np.float32))

    def previous_classes(self, box: Box) -> np.ndarray:
        return self.previous.read(self.grid, box) if self.previous else super().previous_classes(box)

    def _resized(self, read: Reader, ranges: np.ndarray, box: Box, device: torch.device) -> torch.Tensor:
        return read_cubic(lambda needed: read(needed, device), self.grid, box, ranges)

    def _standardised(
        self, channel: int, steps: Intensity, is_masked: bool, box: Box, device: torch.device
    ) -> torch.Tensor:
        voxels = upload(self.view.values(box, channel), device)
        if not steps.first:
            return voxels
        voxels = steps.standardise(voxels)
        return voxels.mul_(upload(self._mask(box), device)) if is_masked else voxels

    def _mask(self, box: Box) -> np.ndarray:
        """What the previous stage has labelled counts as part of the non-zero mask."""
        return self.previous.own_classes(box) != OUTSIDE if self.previous else NonzeroMask(self.view).read(box)
