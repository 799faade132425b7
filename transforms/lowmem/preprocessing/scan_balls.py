"""Draw clicks as the stock `sw_fastedit` does: as balls in the scan's voxels, which are resampled along with it."""

from dataclasses import dataclass

import numpy as np
import torch

from lowmem.devices.placement import CPU
from lowmem.devices.transfers import upload
from lowmem.preprocessing.clicks import BALL_LEVEL, Clicks
from lowmem.preprocessing.gaussian import gaussian_kernel
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.resample import read_linear
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box, intersection, slices_within, whole


@dataclass(frozen=True)
class ScanBalls:
    grid: ModelGrid
    centres: Clicks  # These lie on the model's grid.
    filled: dict[int, np.ndarray]  # Each class has the (N, 3) voxels of the scan that its balls hold.
    channels: int
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def of(cls, clicks: Clicks, grid: ModelGrid, settings: ModelSettings) -> "ScanBalls":
        """Make the balls for clicks on the scan's voxels."""
        filled = {
            number: _balls(np.unique(clicks.voxels[clicks.classes == number], axis=0), settings.click_sigma)
            for number in np.unique(clicks.classes).tolist()
        }
        return cls(grid, clicks.at(grid.nearest_to(clicks.voxels)), filled, settings.click_channels)

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        """Draw the balls of the class `channel` in a box of the scan."""
        values, own = np.zeros([len(span) for span in box], np.uint8), self.filled[channel]
        values[tuple(Clicks(np.full(len(own), channel), own).within(box).voxels.T)] = 1
        return values

    def added_to(self, window: torch.Tensor, box: Box) -> torch.Tensor:
        """Append the click channels to the (C, R, A, S) window at `box` of the model's grid."""
        channels, inside = torch.zeros((self.channels, *window.shape[1:])), intersection(box, whole(self.grid.shape))
        for number in self.filled:
            channels[number - 1][slices_within(inside, box)] = read_linear(self, self.grid, inside, CPU, number)
        for number, *voxel in self.centres.within(box).distinct():
            if not channels[(place := (number - 1, *voxel))]:  # A ball of fine voxels can lie between the model's.
                channels[place] = 1
        return torch.cat([window, upload(channels, window.device)])


def _balls(centres: np.ndarray, sigma: float) -> np.ndarray:
    kernel = gaussian_kernel(sigma).numpy()
    weights = kernel[:, None, None] * kernel[:, None] * kernel
    offsets = np.argwhere(np.ones(weights.shape)) - len(kernel) // 2
    voxels, places = np.unique((centres[:, None] + offsets).reshape(-1, 3), axis=0, return_inverse=True)
    sums = np.bincount(places.ravel(), np.tile(weights.ravel(), len(centres)))
    return voxels[sums > BALL_LEVEL * sums.max()]
