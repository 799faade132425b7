"""Bring the mask of a cascade's previous stage to the model's grid, as nnU-Net resizes a segmentation.

Each voxel takes the label that has the most linear weight among its eight neighbours. The zeros outside the non-zero
mask count as a label of their own in that vote.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.preprocessing.cubic import pieces
from lowmem.preprocessing.nnunet_grid import NnunetGrid
from lowmem.preprocessing.nonzero_mask import NonzeroMask
from lowmem.preprocessing.scan_view import ScanView
from lowmem.preprocessing.separable import Taps
from lowmem.preprocessing.zoom import linear_neighbours
from lowmem.volumes.geometry import Box, slices_within, spans

OUTSIDE = -1
_VOXELS_PER_READ, _VOTES_AT_ONCE = 2**20, 2**15
CASCADE_BYTES = 32 * _VOXELS_PER_READ + 256 * _VOTES_AT_ONCE


@dataclass(frozen=True)
class PreviousStage:
    """The `mask` holds class numbers on the scan's grid, from which `view` is cut without a zoom."""

    mask: Entry
    view: ScanView

    def own_classes(self, box: Box) -> np.ndarray:
        """Return the int16 classes in `box` of the view, with -1 for the background outside the non-zero mask."""
        classes = self.view.read_from(self.mask, box).astype(np.int16)
        classes[(classes == 0) & ~NonzeroMask(self.view).read(box)] = OUTSIDE
        return classes

    def read(self, grid: NnunetGrid, box: Box) -> np.ndarray:
        """Return the classes in `box` of the model's grid. Where it leaves the grid, the edge is repeated."""
        positions = [along.take(span, mode="clip") for along, span in zip(grid.model_to_scan, box, strict=True)]
        taps = [Taps(*(each.T for each in sides)) for sides in map(linear_neighbours, positions, grid.scan_shape)]
        classes = np.empty([len(span) for span in box], np.int16)
        for part, own in pieces(box, taps, _VOXELS_PER_READ):
            classes[slices_within(part, box)] = _resized(self.own_classes(tuple(along.needed for along in own)), own)
        return classes


def _resized(classes: np.ndarray, taps: list[Taps]) -> np.ndarray:
    sides = [along.indices - along.needed.start for along in taps]
    # Where all the neighbours agree, there is nothing to vote on.
    lowest = highest = nearest = classes
    for axis, (indices, along) in enumerate(zip(sides, taps, strict=True)):
        lowest = np.minimum(*(lowest.take(side, axis) for side in indices.T))
        highest = np.maximum(*(highest.take(side, axis) for side in indices.T))
        nearest = nearest.take(np.where(along.weights[:, 1] >= 0.5, indices[:, 1], indices[:, 0]), axis)
    borders = np.flatnonzero(lowest != highest)
    for span in spans(len(borders), _VOTES_AT_ONCE):
        places = np.unravel_index(borders[span.start : span.stop], nearest.shape)
        neighbours = itertools.product(*(indices[at].T for indices, at in zip(sides, places, strict=True)))
        shares = itertools.product(*(along.weights[at].T for along, at in zip(taps, places, strict=True)))
        labels, scores = np.stack([classes[corner] for corner in neighbours]), np.zeros((8, len(span)))
        for label, (first, second, third) in zip(labels, shares, strict=True):
            scores += (labels == label) * (first * second * third)
        # A tie goes to the nearest neighbour's label if that is among the best, and else to the lowest.
        is_best, own = scores == scores.max(axis=0), nearest[places]
        lowest_best = np.where(is_best, labels, labels.max()).min(axis=0)
        nearest[places] = np.where((is_best & (labels == own)).any(axis=0), own, lowest_best)
    return nearest
