"""Restore a cell on a GPU, by interpolating every logit.

To pick out the voxels at borders, as `restore` does on a CPU, the CPU would have to wait for the GPU to count them.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lowmem.devices.transfers import download_into, upload
from lowmem.postprocessing.decoders import Activation, Decoder
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import Box, Size, slices, whole, with_span


def dense_voxels(window: Size, channels: int, classes: int) -> int:
    """Return how many voxels go at once, so that they take no more memory than one window's output."""
    return max(channels * math.prod(window) // (3 * classes + 4), 8)


def restore_densely(
    mask: np.ndarray,
    cell: Cell,
    samples: Sequence[tuple[np.ndarray, np.ndarray]],
    most_voxels: int,
    decoder: Decoder,
    activation: Activation | None,
) -> None:
    """Fill an (R, A, S) uint8 `mask`, at the time that `download` says.

    Along each axis, `samples` has the cell's plane before each voxel of the mask, and the share of the way to the next.
    """
    device = cell.values.device
    along = zip(samples, cell.values.shape[1:], strict=True)
    planes = [np.stack([lower, np.minimum(lower + 1, size - 1)]) for (lower, _), size in along]
    on_gpu = [(upload(pair, device), upload(share, device)) for pair, (_, share) in zip(planes, samples, strict=True)]
    for box, needed in _pieces(whole(mask.shape), planes, most_voxels):
        logits = cell.logits(cell.values[(slice(None), *slices(needed))].flatten(1))
        logits = (activation(logits) if activation else logits).unflatten(1, [len(span) for span in needed])
        for axis in (2, 1, 0):  # The last axis is gathered voxel by voxel, so it comes while there are fewest.
            (pair, share), cut = on_gpu[axis], slices(box)[axis]
            lower, upper = pair[:, cut] - needed[axis].start
            weights = share[cut].view(-1, *[1] * (2 - axis))
            logits = logits.index_select(axis + 1, lower).lerp_(logits.index_select(axis + 1, upper), weights)
        download_into(mask[slices(box)], decoder(logits.flatten(1)).to(torch.uint8).view(logits.shape[1:]))
        del logits


def _pieces(box: Box, planes: list[np.ndarray], most_voxels: int) -> Iterator[tuple[Box, Box]]:
    """Halve `box` until neither a piece nor the planes that it needs are too many voxels, and yield both."""
    needed = tuple(range(pair[0, span[0]], pair[1, span[-1]] + 1) for pair, span in zip(planes, box, strict=True))
    if math.prod(map(max, map(len, box), map(len, needed))) <= most_voxels:
        yield box, needed
        return
    axis = max(range(3), key=lambda n: len(box[n]))
    span = box[axis]
    for half in (span[: len(span) // 2], span[len(span) // 2 :]):
        yield from _pieces(with_span(box, axis, half), planes, most_voxels)
