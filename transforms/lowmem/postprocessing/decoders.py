"""Define the decoder, which turns logits into labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from lowmem.devices.transfers import download
from lowmem.sliding_window.loop import require_finite

_POOLED_PARTS = 16
_MANY_CLASSES = 64

# An activation turns (classes, N) logits into probabilities, less a constant that lets them be decoded as logits are.
Activation = Callable[[torch.Tensor], torch.Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "softmax": lambda logits: logits.softmax(dim=0),
    "sigmoid": lambda logits: logits.sigmoid().sub_(0.5),
}


class Decoder(Protocol):
    """A decoder labels each voxel by itself.

    If some voxels have one label, every weighted mean of their logits must have it too, as with an argmax or with
    thresholds. That is what lets `restore` interpolate only at the borders between labels.
    """

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Turn (classes, N) logits into N int16 labels from 0 to 255, on the same device."""


def argmax(logits: torch.Tensor) -> torch.Tensor:
    """Give each voxel the class with the highest logit."""
    if logits.is_cpu and logits.stride(0) != 1:
        # On a CPU, torch's argmax is not vectorised along N, but pooling is, if N stands for its channels.
        classes, count = logits.shape
        parts = math.gcd(count, _POOLED_PARTS)  # The threads share the parts.
        image = logits.contiguous().view(1, classes, parts, -1).permute(0, 3, 1, 2)
        top, places = torch.nn.functional.max_pool2d(image, (classes, 1), return_indices=True)
        best = places.permute(0, 2, 3, 1).flatten() >> parts.bit_length() - 1
    elif logits.is_cpu and len(logits) >= _MANY_CLASSES:  # NumPy's is vectorised along the classes, on one thread.
        top, best = logits.amax(dim=0), torch.from_numpy(logits.detach().float().numpy().argmax(axis=0))
    else:
        top, best = logits.max(dim=0)
    _check_finite(top)
    return best.to(torch.int16)


def overlapping(logits: torch.Tensor) -> torch.Tensor:
    """Set a bit for each of up to eight labels whose logit is above 0. `restore` hands it eight labels at a time."""
    _check_finite(logits)
    bits = torch.zeros_like(logits[0], dtype=torch.int16)
    for bit, channel in enumerate(logits):
        bits.add_(channel > 0, alpha=1 << bit)
    return bits


@dataclass(frozen=True)
class Painter:
    """A painter gives each voxel the last class in `order` whose logit is above 0, where class n has logit n - 1.

    That keeps a decoder's promise: a mean of voxels in which one logit is above 0, and no later one is, is like them.
    """

    order: tuple[int, ...]

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        _check_finite(logits)
        classes = torch.zeros_like(logits[0], dtype=torch.int16)
        for number in self.order:
            classes.masked_fill_(logits[number - 1] > 0, number)
        return classes


def _check_finite(values: torch.Tensor) -> None:
    download(values.amax() - values.amin(), require_finite)
