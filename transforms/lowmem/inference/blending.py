"""Blend overlapping windows without ever holding more than one of them whole.

A window's *cell* is its part up to where the next window starts, along each axis. No later window
touches it, so each window finishes exactly one cell. The rest of the window is cut off, one axis
after another, and shelved until the next window along that axis adds it to its own front.

Interpolating between two cells needs a plane of both. So every window gets an empty plane in
front, and what is cut off starts one plane early: the cell's last plane fills the next cell's first.
"""

from dataclasses import dataclass

import torch
from monai.data.utils import compute_importance_map

from lowmem.inference.windows import Index, WindowPlan
from lowmem.memory.shelf import Shelf
from lowmem.volumes.geometry import Box


@dataclass(frozen=True)
class Cell:
    """Finished logits, as (classes, R, A, S)."""

    box: Box  # on the model's grid; includes the last plane of the cells before it
    logits: torch.Tensor


class Blender:
    """Gives the logits of MONAI's Gaussian sliding window. Windows must come in the plan's order."""

    def __init__(self, plan: WindowPlan, classes: int, device: torch.device, shelf: Shelf) -> None:
        self._plan = plan
        self._shelf = shelf
        self._weights = compute_importance_map(plan.window, mode="gaussian").to(device)
        # The weighted sums of the classes, and last the sum of the weights.
        self._sums = torch.empty((classes + 1, *(size + 1 for size in plan.window)), device=device)

    def add(self, index: Index, logits: torch.Tensor) -> Cell:
        """Take a window's (classes, R, A, S) logits and return its cell."""
        sums = self._sums
        for axis in range(3):
            sums.select(axis + 1, 0).zero_()
        torch.mul(logits.to(sums.device), self._weights, out=sums[:-1, 1:, 1:, 1:])
        sums[-1, 1:, 1:, 1:] = self._weights

        place: tuple[int, ...] = ()  # the window's index along the axes that are already cut
        for axis in reversed(self._plan.axes):
            starts, n, dim = self._plan.starts[axis], index[axis], axis + 1
            if n > 0:
                carried = self._shelf.take(place)
                sums.narrow(dim, 0, carried.shape[dim]).add_(carried)
            if n + 1 < len(starts):
                step = starts[n + 1] - starts[n]
                self._shelf.put(place, sums.narrow(dim, step, sums.shape[dim] - step))
                sums = sums.narrow(dim, 0, step + 1)
            place += (n,)

        box = []
        for axis, span in enumerate(self._plan.box(index)):
            first = span.start - 1
            inside = range(max(first, 0), min(first + sums.shape[axis + 1], self._plan.shape[axis]))
            sums = sums.narrow(axis + 1, inside.start - first, len(inside))
            box.append(inside)
        return Cell(tuple(box), sums[:-1] / sums[-1])
