"""Find nnU-Net's non-zero mask: the voxels that are not 0 in every channel, and the holes that they enclose.

The zeros of each tile are numbered by component. One pass joins the components of neighbouring tiles, and finds those
that reach the border. With their numbers, any tile of the mask can be made by itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lowmem.cache.memo import TileMemo
from lowmem.preprocessing.scan_view import ScanView
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, tiles, with_span

_TILE = (64, 64, 64)
_BORDER = 0  # This node of the graph stands for all that lies around the view.


@dataclass(frozen=True)
class NonzeroMask:
    """The mask lies on the grid of `view`, and is kept in the cache."""

    view: ScanView

    def read(self, box: Box) -> np.ndarray:
        view, key = self.view, f"zeros outside {self.view.key} by {_TILE}"
        outside = cache(lambda: view.scan.load_or_compute(key, self._outside))
        memo = TileMemo(view.scan, f"non-zero mask along {view.orientation.axes}", key)
        return memo.read("", box, view.shape, _TILE, partial(self._tile, outside), bool)

    def _tile(self, outside: Callable[[], dict[str, list[int]]], box: Box) -> np.ndarray:
        if not (numbers := outside().get(str(box))):
            return np.ones([len(span) for span in box], bool)
        return np.isin(self._components(box), numbers, invert=True, kind="table")

    def _components(self, box: Box) -> np.ndarray:
        return ndimage.label(~self.view.foreground(box))[0]

    def _outside(self) -> dict[str, list[int]]:
        """Return, by tile, the numbers of the components of zeros that are joined to the border by their faces."""
        shape, per_tile = self.view.shape, int(np.prod(_TILE))
        boxes, edges = list(tiles(shape, _TILE)), [np.array([[_BORDER], [_BORDER]])]
        faces: dict[tuple[int, Box], np.ndarray] = {}  # These wait for the next tile along an axis.
        progress = with_progress(boxes, len(boxes), f"Finding the background of {self.view.scan.source.name}")
        for number, box in enumerate(progress):
            components = self._components(box)
            for axis, span in enumerate(box):
                front, back = (components.take(at, axis).astype(np.int64) for at in (0, -1))
                front, back = (np.where(face > 0, face + number * per_tile, -1) for face in (front, back))
                edges.append(_joined(front, faces.pop((axis, box), _BORDER)))
                if span.stop == shape[axis]:
                    edges.append(_joined(back, _BORDER))
                else:
                    following = range(span.stop, min(span.stop + _TILE[axis], shape[axis]))
                    faces[axis, with_span(box, axis, following)] = back
        nodes, ends = np.unique(np.concatenate(edges, axis=1), return_inverse=True)
        graph = coo_array((np.ones(ends.size // 2, bool), tuple(ends.reshape(2, -1))), shape=(len(nodes),) * 2)
        groups = connected_components(graph, directed=False)[1]
        outside: dict[str, list[int]] = {}
        for node in nodes[groups == groups[_BORDER]][1:].tolist():
            outside.setdefault(str(boxes[node // per_tile]), []).append(node % per_tile)
        return outside


def _joined(face: np.ndarray, other: np.ndarray | int) -> np.ndarray:
    """Return the (2, N) distinct pairs of nodes that meet where two faces touch. A voxel that is not 0 has -1."""
    pairs = np.stack(np.broadcast_arrays(face, other)).reshape(2, -1)
    pairs = pairs[:, (pairs >= 0).all(axis=0)]
    is_new = np.append(True, (pairs[:, 1:] != pairs[:, :-1]).any(axis=0))[: pairs.shape[1]]  # Sorting all is slow.
    return np.unique(pairs[:, is_new], axis=1)
