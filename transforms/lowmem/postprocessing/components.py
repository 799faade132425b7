"""Keep each label's largest component, holding only a few slices of the mask and what is known of their components.

On the way forward each slab's components are joined to those that reach it, and the slab waits on disk. Which of
them are the largest is known at the end, and is handed back from slab to slab. Then the slabs are passed on.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lowmem.memory.spill import SpillBuffer
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Size, spans

_VOXELS_AT_ONCE = 2**20
_BYTES_A_VOXEL = 48


def _thickness(shape: Size) -> int:
    return max(_VOXELS_AT_ONCE // (shape[0] * shape[1]), 1)


def component_bytes(shape: Size) -> int:
    """Return the memory that a mask of this (I, J, K) shape takes."""
    return _BYTES_A_VOXEL * shape[0] * shape[1] * (min(_thickness(shape), shape[2]) + 1)


def component_scratch_bytes(shape: Size) -> int:
    """Return the disk space: each set of planes repeats one, and a quarter more is for what is known of them."""
    return math.ceil((1.25 + 1 / _thickness(shape)) * math.prod(shape))


def largest_components(
    slabs: Iterable[np.ndarray], scratch: Path, by_faces: bool = False
) -> Generator[np.ndarray, None, None]:
    """Filter consecutive (I, J, thickness) uint8 slabs into thinner ones. Corners connect too, unless `by_faces`."""
    connectivity = 1 if by_faces else 3
    with SpillBuffer(0, scratch) as spill:
        graph = _ComponentGraph(spill, connectivity)
        for planes in _thin(slabs):
            graph.add(planes)
        graph.mark_kept()
        for number in with_progress(range(graph.count), graph.count, "Keeping the largest components"):
            planes, is_kept = (spill.get((name, number)).numpy() for name in ("planes", "kept"))
            if not is_kept.all():
                planes = planes * np.append(False, is_kept)[_labelled(planes, connectivity)[0]]
            yield planes[1:].T


def _labelled(planes: np.ndarray, connectivity: int) -> tuple[np.ndarray, int]:
    """Number the components from 1, and count them."""
    from skimage.measure import label  # a large library, which only largest_cc needs

    return label(planes, return_num=True, connectivity=connectivity)


def _thin(slabs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield sets of (K, J, I) planes. Each set starts with the last plane of the one before it."""
    last = None
    for slab in slabs:
        for span in spans(slab.shape[2], _thickness(slab.shape)):
            own = slab.T[span.start : span.stop]
            planes = np.concatenate([np.zeros_like(own[:1]) if last is None else last, own])
            last = planes[-1:]
            yield planes


class _ComponentGraph:
    """A *part* is a component within one set of planes. A *group* is all the parts so far that are connected."""

    def __init__(self, spill: SpillBuffer, connectivity: int) -> None:
        self.count = 0
        self._connectivity = connectivity
        self._spill = spill
        # A group is open if it reaches the last plane. These are their sizes, and the group of each voxel there.
        self._open_sizes: np.ndarray = np.zeros(0)
        self._open_of = np.zeros(0, np.int64)
        self._largest: dict[int, tuple[float, int, int]] = {}  # Each label has a size, a set of planes and a group.

    def add(self, planes: np.ndarray) -> None:
        parts, part_count = planes, 0
        if planes.any():
            parts, part_count = _labelled(planes, self._connectivity)
        is_labelled, before = planes != 0, len(self._open_sizes)
        # The open groups and the parts are the nodes of a graph, whose edges are the voxels of the shared plane.
        nodes = parts[is_labelled].astype(np.int64) + (before - 1)
        shared, total = len(self._open_of), before + part_count
        edges = coo_array((np.ones(shared, bool), (self._open_of, nodes[:shared])), shape=(total, total))
        group_count, group_of = connected_components(edges, directed=False)
        own_sizes = np.bincount(nodes[shared:], minlength=total)[before:]
        sizes = np.bincount(group_of, np.append(self._open_sizes, own_sizes), group_count)
        label_of = np.zeros(total, np.uint8)
        label_of[nodes] = planes[is_labelled]
        self._note_largest(label_of[before:], group_of[before:], sizes)

        in_last_plane = nodes[len(nodes) - np.count_nonzero(is_labelled[-1]) :]
        still_open, self._open_of = np.unique(group_of[in_last_plane], return_inverse=True)
        self._open_sizes = sizes[still_open]
        for name, values in {"planes": planes, "groups": group_of, "open": still_open}.items():
            self._spill.put((name, self.count), torch.from_numpy(values))
        self.count += 1

    def _note_largest(self, labels: np.ndarray, groups: np.ndarray, sizes: np.ndarray) -> None:
        """Record each label's largest group so far. A group that is still growing replaces its own earlier record."""
        by_size = np.argsort(-sizes[groups], kind="stable")
        for label, first in zip(*np.unique(labels[by_size], return_index=True), strict=True):
            group = groups[by_size[first]]
            if sizes[group] >= self._largest.get(label, (0,))[0]:
                self._largest[label] = sizes[group], self.count, group

    def mark_kept(self) -> None:
        """Go back from the last set of planes to the first, and store which of its parts are kept."""
        is_kept = np.zeros(len(self._open_sizes), bool)
        for number in reversed(range(self.count)):
            group_of, still_open = (self._spill.get((name, number)).numpy() for name in ("groups", "open"))
            winners = [group for _, place, group in self._largest.values() if place == number]
            is_kept = np.isin(group_of, np.append(still_open[is_kept], winners))
            before = len(self._spill.get(("open", number - 1))) if number else 0
            self._spill.put(("kept", number), torch.from_numpy(is_kept[before:]))
            is_kept = is_kept[:before]
