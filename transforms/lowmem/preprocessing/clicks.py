"""Hold clicks, and draw the channels in which a network sees them."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lowmem.devices.transfers import upload
from lowmem.preprocessing.gaussian import gaussian_kernel
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box, Size, intersection, slices, slices_within, whole

BALL_LEVEL = 0.1  # A ball is where a Gaussian is above this share of its peak.
_WIDENING = 0.1  # A centre's sigma grows by this from one label to the next, which tells the network the label.


@dataclass(frozen=True, eq=False)
class Clicks:
    classes: np.ndarray  # (N,), with 0 for the background
    voxels: np.ndarray  # (N, 3)
    reach_across: bool = False  # For a model that goes slice by slice, the clicks reach into the slices nearby.

    def __len__(self) -> int:
        return len(self.classes)

    def __add__(self, other: "Clicks") -> "Clicks":
        return Clicks(np.concatenate([self.classes, other.classes]), np.concatenate([self.voxels, other.voxels]))

    def __getitem__(self, which: np.ndarray | slice) -> "Clicks":
        return replace(self, classes=self.classes[which], voxels=self.voxels[which])

    def at(self, voxels: np.ndarray) -> "Clicks":
        return replace(self, voxels=voxels)

    def within(self, box: Box) -> "Clicks":
        """Return the clicks that `box` holds, counted from its corner."""
        voxels = self.voxels - [span.start for span in box]
        return self.at(voxels)[((voxels >= 0) & (voxels < [len(span) for span in box])).all(axis=1)]

    def distinct(self) -> list[list[int]]:
        """List each `[class, *voxel]` once, in an order that does not depend on theirs."""
        return np.unique(np.column_stack([self.classes, self.voxels]), axis=0).tolist()


NO_CLICKS = Clicks(np.zeros(0, int), np.zeros((0, 3), int))


def with_clicks(window: torch.Tensor, clicks: Clicks, settings: ModelSettings) -> torch.Tensor:
    """Append the channels of the clicks that lie in a (C, R, A, S) window, on its device."""
    if not settings.click_channels:
        return window
    return torch.cat([window, upload(click_channels(clicks, tuple(window.shape[1:]), settings), window.device)])


def click_channels(clicks: Clicks, size: Size, settings: ModelSettings) -> torch.Tensor:
    """Draw a channel for each label and last the background's, each with a peak of 1, or the one of a centre."""
    channels = torch.zeros((settings.click_channels, *size))
    if settings.clicks == "centre":  # It is as if it had been drawn in the crop, with a sum of 1, and resized with it.
        zooms = np.divide(size, [side or own for side, own in zip(settings.crop, size, strict=True)])
        for number, *voxel in clicks.distinct():
            _add_gaussian(channels[0], voxel, (settings.click_sigma + _WIDENING * (number - 1)) * zooms, zooms.prod())
        return channels
    for number, *voxel in clicks.distinct():
        _add_gaussian(channels[number - 1], voxel, np.full(3, settings.click_sigma), 1.0)
    for channel in (channels[number - 1] for number in np.unique(clicks.classes)):
        channel.div_(channel.amax())
        if settings.click_shape != "gaussian":
            channel.gt_(BALL_LEVEL)
    return channels


def _add_gaussian(channel: torch.Tensor, voxel: list[int], sigmas: np.ndarray, total: float) -> None:
    first, second, third = kernels = [gaussian_kernel(sigma) for sigma in sigmas]
    box = tuple(range(at - len(each) // 2, at + len(each) // 2 + 1) for at, each in zip(voxel, kernels, strict=True))
    inside = intersection(box, whole(channel.shape))
    channel[slices(inside)] += (total * first[:, None, None] * second[:, None] * third)[slices_within(inside, box)]
