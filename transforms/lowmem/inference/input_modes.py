"""Define what a network is shown of a scan: patches, the whole scan resized, or crops around clicks.

An input mode puts grids and window plans together. `input_mode` is the one place that chooses it from the settings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.errors import LowmemError
from lowmem.inference.decoding import labels_overlap
from lowmem.inference.fast_mode import air_level, broad_weights, effective_overlap, needed_box
from lowmem.inference.grids import Grid, MemoisedGrid, NearestGrid, ResizedGrid, SlicewiseGrid, SpacingGrid
from lowmem.postprocessing.decoders import ACTIVATIONS
from lowmem.postprocessing.nearest import NearestVoxels
from lowmem.postprocessing.restore import region_for
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks, with_clicks
from lowmem.preprocessing.model_input import ModelInput
from lowmem.preprocessing.nnunet_grid import NnunetGrid
from lowmem.preprocessing.resized import READ_AT_ONCE, Resized
from lowmem.preprocessing.scan_balls import ScanBalls
from lowmem.preprocessing.sliced_clicks import SlicedClicks
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.blending import BlendedWindows, nnunet_gaussian
from lowmem.sliding_window.loop import WindowSource
from lowmem.sliding_window.tiling import TiledWindows
from lowmem.sliding_window.window_plans import WindowPlan, axis_order, spread_starts, starts_around
from lowmem.volumes.geometry import Box, Size, whole

_OBJECT_MARGIN = 20  # A crop leaves this many voxels around the clicks on an object.


def input_mode(settings: RunSettings) -> "InputMode":
    if settings.clicks == "centre":
        return CentreCrops(settings)
    if settings.clicks == "object":
        return SliceCrops(settings) if settings.crop[0] == 1 else ObjectCrop(settings)
    if settings.resize:
        return WholeScan(settings)
    return NearestPatches(settings) if settings.restoring.startswith("nearest") else Patches(settings)


@dataclass(frozen=True)
class InputMode(ABC):
    """The defaults suit a mode that resizes its input to one window. Boxes and clicks have the model's axes."""

    covers_scan: ClassVar[bool] = True  # Its blocks cover the scan once, without gaps or overlaps.
    decodes_on_grid: ClassVar[bool] = False  # It decodes, and applies `largest_cc`, before it goes back to the scan.

    settings: RunSettings

    @abstractmethod
    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        """Return the grids to run, for clicks on the scan's voxels. Only `box` of the image's view needs a mask."""

    def windows(self, shape: Size, region: Box | None = None) -> WindowPlan:
        """Plan the windows for a model's grid of `shape`, or only for `region` of it."""
        return TiledWindows.over(self.settings.roi_size, self.settings.roi_size, 0)

    def read_size(self, size: Size) -> Size:
        """Return the largest box of the model's grid that is read at once for a network's input of `size`."""
        return tuple(side + side // 8 for side in READ_AT_ONCE)

    def needed_box(self, scan: Entry) -> Box:
        """Return the box, in RAS order, outside of which the scan is background without being looked at."""
        return whole(scan.geometry.shape)

    def air_level(self, image: ModelInput) -> float | None:
        """Return the value up to which a window counts as air and is skipped, or None if none is."""
        return None

    def prepare(self, image: ModelInput) -> None:  # noqa: B027
        """Compute and cache ahead of time whatever every Run on this scan needs."""

    def _resized_source(self, view: Resized, clicks: Clicks) -> WindowSource:
        add_clicks = self._click_drawer(clicks.at(view.place(clicks.voxels)))
        return WindowSource(self.windows(view.shape), lambda _, device: view.read(device), add_clicks)

    def _click_drawer(self, clicks: Clicks) -> Callable[[torch.Tensor, Box], torch.Tensor]:
        return lambda window, box: with_clicks(window, clicks.within(box), self.settings)


class Patches(InputMode):
    """The network slides over the scan at the model's spacing."""

    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        grid = image.resampler.grid
        source = self._source(image, clicks, box and region_for(box, grid))
        if isinstance(grid, NnunetGrid) and grid.changes_nothing and not self._is_flat:  # Nothing is interpolated.
            return [NearestGrid(source, grid.shape, NearestVoxels.of(grid, whole(grid.shape), grid.shape), False)]
        if memo and isinstance(source.plan, TiledWindows):
            return [MemoisedGrid(source, grid, source.plan, clicks.at(grid.nearest_to(clicks.voxels)), memo)]
        is_activated = self.settings.restoring == "probabilities"
        activation = ACTIVATIONS[self.settings.activation] if is_activated else None
        return [(SlicewiseGrid if self._is_flat else SpacingGrid)(source, grid, activation)]

    def windows(self, shape: Size, region: Box | None = None) -> WindowPlan:
        settings, overlap = self.settings, effective_overlap(self.settings)
        if settings.blending == "none":
            if min(settings.roi_size) == 1:
                raise LowmemError("Patches that are one voxel thick need blending. Set blending=constant.")
            tiled = TiledWindows.over(shape, settings.roi_size, overlap)
            return tiled.within(region) if region else tiled
        if settings.speed == "fast" and settings.blending != "constant":
            blended = BlendedWindows.over(shape, settings.roi_size, overlap, broad_weights)
        elif settings.blending == "nnunet":
            blended = BlendedWindows.over(shape, settings.roi_size, overlap, nnunet_gaussian, spread_starts)
        else:
            from monai.data.utils import compute_importance_map  # nnU-Net's models start without MONAI

            weights = partial(compute_importance_map, mode=settings.blending)
            blended = BlendedWindows.over(shape, settings.roi_size, overlap, weights)
        blended = replace(blended, is_flat=self._is_flat)
        if settings.speed != "fast":
            return blended.within(region) if region else blended
        region = region or blended.region
        starts = tuple(starts_around(*along, overlap) for along in zip(region, shape, settings.roi_size, strict=True))
        return replace(blended, region=region, starts=starts, axes=axis_order(starts))

    def read_size(self, size: Size) -> Size:
        return size

    def needed_box(self, scan: Entry) -> Box:
        return needed_box(scan, self.settings)

    def air_level(self, image: ModelInput) -> float | None:
        return air_level(image, self.settings)

    @property
    def _is_flat(self) -> bool:
        """A 2D network of nnU-Net sees the scan's own slices, so its cells need not share any."""
        settings = self.settings
        is_nnunets = settings.resampling == settings.blending == "nnunet" and not self.decodes_on_grid
        return is_nnunets and settings.roi_size[0] == 1

    def _source(self, image: ModelInput, clicks: Clicks, region: Box | None) -> WindowSource:
        settings, grid = self.settings, image.resampler.grid
        read = image.read_with_zeros if settings.padding == "zero" else image.read
        add_clicks = self._click_drawer(clicks.at(grid.nearest_to(clicks.voxels)))
        # A tiled window is stored under the clicks that it holds, so no other click may reach into it.
        if settings.clicks == "labels" and settings.click_shape == "scan_ball" and settings.blending != "none":
            add_clicks = ScanBalls.of(clicks, grid, settings).added_to
        return WindowSource(self.windows(grid.shape, region), read, add_clicks)


class NearestPatches(Patches):
    """These are patches whose labels, and not their logits, go back to the scan."""

    decodes_on_grid = True

    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        dtypes = {"nearest_exact": torch.float64, "nearest_float32": torch.float32}
        shape, dtype = image.grid.shape, dtypes.get(self.settings.restoring)
        nearest = NearestVoxels.of(image.resampler.grid, whole(shape), shape, dtype is not None, dtype)
        source = self._source(image, clicks, box and nearest.region_for(box, shape))
        return [NearestGrid(source, shape, nearest, self.settings.largest_cc and not labels_overlap(self.settings))]


class WholeScan(InputMode):
    """The network sees the whole scan at once, resized to one window."""

    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        return [ResizedGrid(self._resized_source(Resized.of(image, self.settings), clicks), image.grid.scan_shape)]

    def prepare(self, image: ModelInput) -> None:
        Resized.of(image, self.settings).read()


class Crops(InputMode):
    """The network tells one object from the rest, in a crop around the clicks that is resized to one window."""

    covers_scan = False
    decodes_on_grid = True

    @abstractmethod
    def crop(self, image: ModelInput, voxels: np.ndarray) -> Resized:
        """Return the crop for clicks on these (N, 3) voxels of the scan."""

    def _grid(self, view: Resized, source: WindowSource, label: int = 1) -> Grid:
        nearest = NearestVoxels.of(view.image.grid, view.crop, view.shape, view.is_exact)
        return NearestGrid(source, view.shape, nearest, self.settings.largest_cc, label)


class CentreCrops(Crops):
    """Each label gets a crop around its last click, which marks its centre."""

    def crop(self, image: ModelInput, voxels: np.ndarray) -> Resized:
        return Resized.around(voxels, image, self.settings, margin=0, is_exact=True)

    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        grids = []
        for label in np.unique(clicks.classes).tolist():
            centre = clicks[clicks.classes == label][-1:]
            view = self.crop(image, centre.voxels)
            grids.append(self._grid(view, self._resized_source(view, centre), label))
        return grids


class ObjectCrop(Crops):
    """One crop holds all the clicks, on the object and on the background."""

    def crop(self, image: ModelInput, voxels: np.ndarray) -> Resized:
        return Resized.around(voxels, image, self.settings, _OBJECT_MARGIN, is_exact=False)

    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        if not len(clicks):
            return []
        view = self.crop(image, clicks.voxels)
        return [self._grid(view, self._resized_source(view, clicks))]


class SliceCrops(ObjectCrop):
    """Each slice with a click inside the object gets a crop, and all crops have the same outline."""

    def grids(self, image: ModelInput, clicks: Clicks, box: Box | None, memo: Memo | None) -> Sequence[Grid]:
        if not len(clicks):
            return []
        is_slice_axis, grids = np.array([True, False, False]), []
        in_plane = self.crop(image, np.where(is_slice_axis, 0, clicks.voxels)).place(clicks.voxels)
        placed = clicks.at(np.where(is_slice_axis, clicks.voxels, in_plane))
        of_all_slices = SlicedClicks.of(placed, self.settings) if clicks.reach_across else None
        for at in np.unique(clicks.voxels[clicks.classes > 0, 0]).tolist():
            view = self.crop(image, np.where(is_slice_axis, at, clicks.voxels))
            sliced = of_all_slices or SlicedClicks.of(placed[placed.voxels[:, 0] == at], self.settings)
            source = replace(self._resized_source(view, NO_CLICKS), add_clicks=partial(sliced.added_to, at))
            grids.append(self._grid(view, source))
        return grids
