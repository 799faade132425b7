"""What a network is shown of a scan: windows over the model's grid, all of the scan resized, or crops around clicks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from monai.data.utils import compute_importance_map

from lowmem.devices.placement import Placement
from lowmem.networks.head import Head
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks, with_clicks
from lowmem.preprocessing.model_input import ModelInput
from lowmem.preprocessing.resized import Resized
from lowmem.preprocessing.scan_balls import ScanBalls
from lowmem.preprocessing.sliced_clicks import SlicedClicks
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.blending import Cell
from lowmem.sliding_window.fast import air_level, overlap_of
from lowmem.sliding_window.loop import Stream
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.sliding_window.window_plans import WindowPlan
from lowmem.volumes.geometry import Box, Size

T = TypeVar("T")


def windows_over(shape: Size, settings: RunSettings, region: Box | None = None) -> WindowPlan:
    """Those of a Run on a grid of `shape`, or on only `region` of it."""
    window, overlap = settings.roi_size, overlap_of(settings)
    if settings.is_resized:
        return WindowPlan.tiling(window, window, 0)
    if region and settings.speed == "fast" and settings.blending != "none":
        return WindowPlan.around(region, shape, window, overlap)
    windows = (WindowPlan.tiling if settings.blending == "none" else WindowPlan.over)(shape, window, overlap)
    return windows.within(region) if region else windows


@dataclass(frozen=True)
class Sight:
    settings: RunSettings
    windows: WindowPlan
    read: Callable[[Box, torch.device], torch.Tensor]
    clicks: Clicks  # on the grid of the windows
    air_level: float | None = None
    draw: Callable[[torch.Tensor, Box], torch.Tensor] | None = None  # adds other click channels than those of `clicks`

    @classmethod
    def of(
        cls, image: ModelInput, settings: RunSettings, clicks: Clicks = NO_CLICKS, region: Box | None = None
    ) -> "Sight":
        """Of all the scan, or only what `region` of the model's grid needs. `clicks` are on the scan's voxels."""
        if settings.is_resized:
            return cls.of_resized(Resized.of(image, settings), settings, clicks)
        grid = image.grid
        read = image.read_with_zeros if settings.padding == "zero" else image.read
        windows = windows_over(grid.shape, settings, region)
        # A window that owns its cell is kept under the clicks that it holds, so no others may reach into it.
        has_balls = settings.clicks == "labels" and settings.click_shape == "scan_ball" and not windows.owned
        draw = ScanBalls.of(clicks, grid, settings).added_to if has_balls else None
        return cls(settings, windows, read, clicks.at(grid.nearest_to(clicks.voxels)), air_level(image, settings), draw)

    @classmethod
    def of_resized(cls, view: Resized, settings: RunSettings, clicks: Clicks) -> "Sight":
        windows = windows_over(view.shape, settings)
        return cls(settings, windows, lambda _, device: view.read(device), clicks.at(view.place(clicks.voxels)))

    def stream(
        self, runner: Callable[[Placement], TorchPredictor], finish: Callable[[Cell, Head | None], T]
    ) -> Stream[T]:
        settings, windows = self.settings, self.windows
        return Stream(
            windows,
            None if windows.owned else compute_importance_map(windows.window, settings.blending),
            self.read,
            runner,
            finish,
            settings.workers,
            self.air_level,
            self.draw or self._with_clicks,
        )

    def _with_clicks(self, window: torch.Tensor, box: Box) -> torch.Tensor:
        return with_clicks(window, self.clicks.within(box), self.settings)


def crops(image: ModelInput, settings: RunSettings, clicks: Clicks) -> Iterator[tuple[int, Resized, Sight]]:
    """For each pass of a model that crops: the class that it looks for, its crop, and what it sees there."""
    if settings.clicks == "centre":
        for number in np.unique(clicks.classes).tolist():
            last = clicks[clicks.classes == number][-1:]
            view = Resized.around(last.voxels, image, settings)
            yield number, view, Sight.of_resized(view, settings, last)
    elif len(clicks) and settings.crop[0] == 1:
        yield from _slices(image, settings, clicks)
    elif len(clicks):
        view = Resized.around(clicks.voxels, image, settings)
        yield 1, view, Sight.of_resized(view, settings, clicks)


def _slices(image: ModelInput, settings: RunSettings, clicks: Clicks) -> Iterator[tuple[int, Resized, Sight]]:
    """Those with a click inside the object, all with the same outline."""
    is_across = np.array([True, False, False])

    def view_of(at: int) -> Resized:
        return Resized.around(np.where(is_across, at, clicks.voxels), image, settings)

    placed = clicks.at(np.where(is_across, clicks.voxels, view_of(0).place(clicks.voxels)))
    of_all = SlicedClicks.of(placed, settings) if clicks.reach_across else None
    for at in np.unique(clicks.voxels[clicks.classes > 0, 0]).tolist():
        view, sliced = view_of(at), of_all or SlicedClicks.of(placed[placed.voxels[:, 0] == at], settings)
        yield 1, view, replace(Sight.of_resized(view, settings, NO_CLICKS), draw=partial(sliced.added_to, at))
