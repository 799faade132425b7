"""Draw the click channels of a network that goes slice by slice."""

from dataclasses import dataclass

import numpy as np
import torch

from lowmem.devices.transfers import upload
from lowmem.preprocessing.clicks import BALL_LEVEL, Clicks
from lowmem.preprocessing.gaussian import gaussian_kernel
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box


@dataclass(frozen=True)
class SlicedClicks:
    """Each slice gets its plane of what `click_channels` would draw for the whole stack."""

    settings: ModelSettings
    voxels: dict[int, np.ndarray]  # Each class has (N, 3) clicks: the slice, and the row and column in the window.
    peaks: dict[int, float]  # Each class has its highest value over all slices.

    @classmethod
    def of(cls, clicks: Clicks, settings: ModelSettings) -> "SlicedClicks":
        voxels = {n: np.unique(clicks.voxels[clicks.classes == n], axis=0) for n in np.unique(clicks.classes).tolist()}
        peaks = {
            number: max(float(_plane(own, at, settings).max()) for at in range(own[0, 0], own[-1, 0] + 1))
            for number, own in voxels.items()
        }
        return cls(settings, voxels, peaks)

    def added_to(self, at: int, window: torch.Tensor, _: Box) -> torch.Tensor:
        """Append the click channels to the (C, 1, rows, columns) window of slice `at`."""
        channels = torch.zeros((self.settings.click_channels, *window.shape[1:]))
        for number, own in self.voxels.items():
            channels[number - 1] = _plane(own, at, self.settings) / self.peaks[number]
        if self.settings.click_shape != "gaussian":
            channels.gt_(BALL_LEVEL)
        return torch.cat([window, upload(channels, window.device)])


def _plane(voxels: np.ndarray, at: int, settings: ModelSettings) -> torch.Tensor:
    kernel = torch.nn.functional.pad(gaussian_kernel(settings.click_sigma), (1, 1))
    reach = len(kernel) // 2  # The kernel is 0 this far from its centre.
    near = torch.from_numpy(voxels[abs(voxels[:, 0] - at) < reach])
    across, rows, columns = (
        kernel[(places - near[:, axis, None]).clamp(-reach, reach) + reach]
        for axis, places in enumerate([torch.tensor([at]), *map(torch.arange, settings.roi_size[1:])])
    )
    return (across * rows).T @ columns
