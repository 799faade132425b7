"""Split the voxels of a mask into a mask for each label, whether or not the labels overlap.

Where labels cannot overlap, a voxel is the number of its class. Where they can, it is a string of bytes with a bit for
each label, which starts with the lowest bit of the first byte. NumPy moves such voxels about, but refuses to compute
with them, so they cannot be mistaken for numbers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lowmem.volumes.geometry import Box, slices

LABELS_A_BYTE = 8


class LabelMask(NamedTuple):
    number: int  # The label's class is counted from 1.
    box: Box  # This is the smallest box that holds the label.
    inside: np.ndarray  # bool, with the shape of `box`


def bits_dtype(labels: int) -> np.dtype:
    """Return the type of a voxel that has a bit for each of so many labels."""
    return np.dtype((np.void, math.ceil(labels / LABELS_A_BYTE)))


def bytes_of(voxels: np.ndarray) -> np.ndarray:
    """Return a (bytes, ...) uint8 view of voxels that have a bit for each label."""
    return np.moveaxis(voxels[..., None].view(np.uint8), -1, 0)


def label_masks(voxels: np.ndarray) -> Iterator[LabelMask]:
    """Yield the mask of each label that these 3D voxels hold, one at a time and in the labels' order."""
    if not voxels.size:
        return
    if voxels.dtype.kind == "V":
        for place, byte in enumerate(bytes_of(voxels)):
            yield from _masks_of_bits(np.ascontiguousarray(byte), first=1 + LABELS_A_BYTE * place)
        return
    for number, cut in enumerate(ndimage.find_objects(voxels), start=1):
        if cut:
            yield LabelMask(number, tuple(range(part.start, part.stop) for part in cut), voxels[cut] == number)


def flattened(voxels: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """Return a class for each voxel. Where labels overlap, that is the one that comes last in `order`."""
    if voxels.dtype.kind != "V":
        return voxels
    ranks = np.zeros(voxels.shape, np.uint8)
    for number, box, inside in label_masks(voxels):
        part = ranks[slices(box)]
        np.maximum(part, inside * np.uint8(order.index(number) + 1), out=part)
    return np.array([0, *order], np.uint8)[ranks]


def _masks_of_bits(byte: np.ndarray, first: int) -> Iterator[LabelMask]:
    if not byte.any():
        return
    union, projected = np.bitwise_or.reduce, np.bitwise_or.reduce(byte, axis=0)
    along_axes = union(byte, axis=(1, 2)), union(projected, axis=1), union(projected, axis=0)
    for bit in range(LABELS_A_BYTE):
        places = [np.flatnonzero(along & (1 << bit)).tolist() for along in along_axes]
        if all(places):
            box = tuple(range(each[0], each[-1] + 1) for each in places)
            yield LabelMask(first + bit, box, byte[slices(box)] & (1 << bit) != 0)
