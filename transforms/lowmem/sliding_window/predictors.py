"""Define the predictor, which takes windows and gives logits, and the predictors that every model can use."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch

from lowmem.devices.placement import CPU, Placement
from lowmem.devices.precision import autocast
from lowmem.devices.transfers import upload
from lowmem.memory.spill import SpillBuffer
from lowmem.networks.build import output_of
from lowmem.networks.channels_last import with_channels_last
from lowmem.networks.copies import copy_to, is_on, shallow_copy
from lowmem.networks.head import Head, headless
from lowmem.utils.units import MIB

SUM_BYTES = 16 * MIB  # A running sum of outputs stays in RAM up to this size.
_SURE_LOGIT = 3  # These are odds of 20 to 1.


class Predictor(Protocol):
    """A predictor is made for one placement, and made anew after a fallback to another."""

    head: Head | None  # If there is one, the outputs are features that it turns into logits after blending.

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        """Turn (B, inputs, R, A, S) windows on any device into (B, channels, R, A, S) outputs.

        The caller may overwrite them, unless they are an expanded view.
        """


class TorchPredictor:
    """This predictor runs a torch network. It never moves or alters it, since another thread may be using it.

    Given the name of a `head`, it stops before that layer.
    """

    def __init__(self, network: torch.nn.Module, placement: Placement, head: str | None, classes: int | None) -> None:
        if not is_on(network, placement.network):
            network = copy_to(network, placement.network)
        elif head is not None:
            network = shallow_copy(network)
        self._network = with_channels_last(network) if placement.network == CPU else network
        self._placement = placement
        self._head_name = head
        self.head = None if head is None else Head.from_network(network, head).to(placement.work)
        self._channels = self.head.weight.shape[1] if self.head else classes

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        network, device = self._network, self._placement.network
        with headless(network, self._head_name), autocast(device, self._placement.precision):
            return output_of(network, upload(windows, device), self._channels)


class AveragingPredictor:
    """This predictor averages the outputs of an ensemble's members and of mirrored windows, in one running sum.

    Each of `flips` names the axes, from 0 to 2, along which the windows are flipped for one pass of every member.
    If `is_enough` holds for a member's first output, that stands for all its passes.
    A large sum in RAM waits in the folder `scratch` during each pass, which takes a CPU a hundred times as long.
    """

    def __init__(
        self,
        members: Sequence[Predictor],
        flips: Sequence[tuple[int, ...]],
        scratch: Path,
        is_enough: Callable[[torch.Tensor], bool],
    ) -> None:
        self.head = members[0].head  # Only a single network may leave out its head, since each has its own.
        self._passes = [(member, [axis + 2 for axis in axes]) for member in members for axes in flips]
        self._flips, self._scratch, self._is_enough = len(flips), scratch, is_enough

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        with SpillBuffer(SUM_BYTES, self._scratch, gpu_limit_bytes=sys.maxsize) as spill:
            done = 0
            while True:
                member, dims = self._passes[done]
                # A flip along no axis makes a copy too, so that the sum is never the windows themselves.
                total, count = member(windows.flip(dims)).flip(dims).float(), 1
                if done % self._flips == 0 and self._is_enough(total):
                    total *= (count := self._flips)
                if done:
                    total += spill.get("sum")
                if (done := done + count) == len(self._passes):
                    return total.div_(done)
                spill.put("sum", total)
                del total


def is_sure_of_background(outputs: torch.Tensor, head: Head | None, has_background_logit: bool) -> bool:
    """Return whether every label is unlikely in every voxel of a predictor's outputs.

    Averaged with these, another pass could give a voxel a label only if it were at least as sure of the opposite.
    """
    for plane in outputs.unbind(2):
        logits = head(plane.flatten(2)) if head else plane
        odds = logits[:, 1:].amax(1) - logits[:, 0] if has_background_logit else logits
        if not odds.amax() < -_SURE_LOGIT:
            return False
    return True


class AirSkippingPredictor:
    """This predictor gives all windows with no value above `air_level` the mean output of the first such window."""

    def __init__(self, predictor: Predictor, air_level: float) -> None:
        self.head = predictor.head
        self._predictor = predictor
        self._air_level = air_level
        self._air_output: torch.Tensor | None = None

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        if windows.amax() > self._air_level:
            return self._predictor(windows)
        if self._air_output is None:
            self._air_output = self._predictor(windows).mean(dim=(0, 2, 3, 4), keepdim=True)
        return self._air_output.expand(len(windows), -1, *windows.shape[2:])
