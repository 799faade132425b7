"""Apply a group norm or an instance norm, and the activation after it, in two passes over the features."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch

from lowmem.networks.backend.jit import Compiled, Kernel, Value, in_threads
from lowmem.volumes.geometry import spans

_VALUES_AT_ONCE = 2**19  # A thread takes this many at a time.
_RUN = 512  # Sums over this many voxels are exact enough in float32. They are added up in float64.


def normalise(
    features: torch.Tensor, result: torch.Tensor, groups: int, eps: float, affine: torch.Tensor, negative_slope: float
) -> None:
    """Fill `result` from contiguous (voxels, channels) `features`, which may be the same tensor.

    `affine` has the norm's weight and its bias. `negative_slope` is that of the leaky ReLU that follows, which is 0 for
    a plain ReLU, and 1 for none.
    """
    voxels, channels = features.shape
    if (result.shape, affine.shape) != (features.shape, (2, channels)):
        raise ValueError(f"a norm of {affine.shape[1]} channels cannot take {channels}")
    measure, apply = _compiled(channels)
    parts = spans(voxels, _RUN * max(_VALUES_AT_ONCE // channels // _RUN, 1))

    def run(kernel: Compiled, tensors: list[torch.Tensor], remaining: Iterator[range]) -> None:
        for part in remaining:
            kernel(tensors, [part.start, part.stop])

    sums = features.new_empty((-(-voxels // _RUN), 3, channels))
    in_threads(partial(run, measure, [features, sums]), parts)
    counts = np.diff([*range(0, voxels, _RUN), voxels])[:, None]
    first, differences, squares = sums.numpy().astype(np.float64).transpose(1, 0, 2)

    def mean_of_group(totals: np.ndarray) -> np.ndarray:
        return (totals.sum(0) / voxels).reshape(groups, -1).mean(1).repeat(channels // groups)

    mean = mean_of_group(counts * first + differences)
    offset = first - mean
    variance = mean_of_group(squares + offset * (2 * differences + counts * offset))
    weight, bias = affine.numpy()
    factors = np.stack([mean, weight / np.sqrt(variance + eps), bias, np.full(channels, negative_slope)])
    in_threads(partial(run, apply, [features, torch.from_numpy(factors).float(), result]), parts)


@cache
def _compiled(channels: int) -> tuple[Compiled, Compiled]:
    return Compiled(partial(_measure, channels), 2, 2), Compiled(partial(_apply, channels), 3, 2)


def _measure(channels: int, kernel: Kernel, features: Value, sums: Value, first: Value, stop: Value) -> None:
    """For each run of voxels, store the first, and sum the others' differences from it and the squares of those.

    Sums of the values themselves would lose the variance of a channel that is nearly constant, as it is in air.
    """
    for start in kernel.range(first, stop, _RUN):
        own = sums + divmod(start, _RUN)[0] * (3 * channels)
        for channel, width in kernel.vectors(channels, registers=4):
            values = features + start * channels + channel
            origin, differences, squares = values.load(width), kernel.zeros(width), kernel.zeros(width)
            for voxel in kernel.range(0, (stop - start).at_most(_RUN)):
                difference = (values + voxel * channels).load(width) - origin
                differences.store(differences.load(width) + difference)
                squares.store(squares.load(width) + difference * difference)
            for row, vector in enumerate([origin, differences.load(width), squares.load(width)]):
                (own + row * channels + channel).store(vector)


def _apply(
    channels: int, kernel: Kernel, features: Value, factors: Value, result: Value, first: Value, stop: Value
) -> None:
    for voxel in kernel.range(first, stop):
        for channel, width in kernel.vectors(channels):
            mean, scale, bias, slope = ((factors + row * channels + channel).load(width) for row in range(4))
            place = voxel * channels + channel
            normed = ((features + place).load(width) - mean) * scale + bias
            (result + place).store(normed.is_negative().choose(normed * slope, normed))
