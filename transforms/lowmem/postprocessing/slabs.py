"""Gather blocks of a mask into thin slabs, in the order in which a file holds them."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np
import torch

from lowmem.memory.spill import SpillBuffer
from lowmem.postprocessing.restore import Block
from lowmem.volumes.geometry import Box, Geometry, intersection, slices, spans, whole, with_span
from lowmem.volumes.limits import slices_at_once

_SLICES = 16


def slab_bytes(geometry: Geometry) -> int:
    """Return the memory of a slab, with the copy that renumbers it."""
    return 4 * slices_at_once(geometry.shape, _SLICES) * geometry.shape[0] * geometry.shape[1]


def file_slabs(
    blocks: Iterable[Block],
    geometry: Geometry,
    scratch: Path,
    spill_bytes: int,
    box: Box | None = None,
    may_overlap: bool = False,
) -> Generator[np.ndarray, None, None]:
    """Yield (I, J, thickness) slabs from the file's first slice to its last, each as soon as it is whole.

    `geometry` is the file's. `blocks` cover the scan once, or only `box`, around which is background. They come in
    any order; those that come early wait in a spill buffer. Blocks that `may_overlap` may also leave gaps: all of
    them wait, and the later one's labels win.
    """
    axis, (columns, rows, depth) = geometry.slab_axis, geometry.shape
    thickness = slices_at_once(geometry.shape, _SLICES)
    layers = spans(depth, thickness)
    due = list(range(len(layers)))[:: 1 if geometry.slabs_descend else -1]  # The next one is last.
    pieces: dict[int, list[tuple[int, Box]]] = defaultdict(list)
    scan = whole(geometry.in_ras_order().shape)
    inside = (intersection(box or scan, with_span(scan, axis, layer)) for layer in layers)
    missing = [math.prod(map(len, part)) for part in inside]

    def slab_of(number: int) -> np.ndarray:
        slab = np.zeros((columns, rows, len(layers[number])), np.uint8, order="F")
        in_ras = geometry.file_to_ras(slab)
        for key in pieces.pop(number, ()):
            piece = spill.get((number, key)).numpy()
            np.copyto(in_ras[slices(key[1])], piece, where=piece != 0 if may_overlap else True)
            spill.drop((number, key))
        return slab

    with SpillBuffer(spill_bytes, scratch) as spill:
        for order, block in enumerate(blocks):
            span = block.box[axis]
            for number in range(span.start // thickness, span[-1] // thickness + 1):
                layer = layers[number]
                start, stop = max(span.start, layer.start), min(span.stop, layer.stop)
                piece = torch.from_numpy(block.classes).narrow(axis, start - span.start, stop - start)
                in_slab = with_span(block.box, axis, range(start - layer.start, stop - layer.start))
                if piece.amax():  # Most of a scan is background, which need not wait.
                    spill.put((number, (order, in_slab)), piece)
                    pieces[number].append((order, in_slab))
                missing[number] -= piece.numel()

            while due and not (may_overlap or missing[due[-1]]):
                yield slab_of(due.pop())
        while due and may_overlap:
            yield slab_of(due.pop())
