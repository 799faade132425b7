"""Gather blocks of a mask into thin slabs, in the order in which a file holds them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from lowmem.inference.restore import Block
from lowmem.memory.shelf import Shelf
from lowmem.volumes.geometry import Box, Geometry, slices, spans

_SLICES = 16
_SHELF_BYTES = 64 * 2**20


def file_slabs(blocks: Iterable[Block], geometry: Geometry, scratch: Path) -> Iterator[np.ndarray]:
    """(I, J, thickness) slabs from the file's first slice to its last.

    `geometry` is the file's. `blocks` come one band of windows after another along its `slab_axis`.
    Each band is passed on once it is whole, unless the file runs the other way and all must wait.
    """
    axis = geometry.slab_axis
    waiting: dict[range, list[tuple[int, Box]]] = defaultdict(list)  # by slices: shelf keys, and places in the slab

    def take_waiting() -> Iterator[np.ndarray]:
        for layer in sorted(waiting, key=lambda layer: layer.start, reverse=geometry.slabs_descend):
            slab = np.empty((*geometry.shape[:2], len(layer)), np.uint8, order="F")
            for key, box in waiting.pop(layer):
                geometry.file_to_ras(slab)[slices(box)] = shelf.take(key).numpy()
            yield slab

    with Shelf(_SHELF_BYTES, scratch) as shelf:
        keys = itertools.count()
        for span, band in itertools.groupby(blocks, key=lambda block: block.box[axis]):
            for block in band:
                for part in spans(len(span), _SLICES):
                    key = next(keys)
                    shelf.put(key, torch.from_numpy(block.classes).narrow(axis, part.start, len(part)))
                    box = (*block.box[:axis], range(len(part)), *block.box[axis + 1 :])
                    waiting[span[part.start : part.stop]].append((key, box))
            if not geometry.slabs_descend:
                yield from take_waiting()
                keys = itertools.count()
        yield from take_waiting()
