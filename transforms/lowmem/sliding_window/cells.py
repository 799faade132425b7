"""Define the cell, which is the finished output that one window hands on."""

from dataclasses import dataclass, replace

import torch

from lowmem.networks.head import Head
from lowmem.volumes.geometry import Box, slices_within


@dataclass(frozen=True)
class Cell:
    """A cell is a box of the model's grid that no later window changes.

    Interpolating between two cells needs a plane of both, so a cell starts with the last plane of the one before it.
    """

    box: Box
    values: torch.Tensor  # (channels, R, A, S) logits, or the features that `head` turns into logits
    head: Head | None = None

    @property
    def classes(self) -> int:
        return len(self.head.weight if self.head else self.values)

    def logits(self, values: torch.Tensor) -> torch.Tensor:
        """Turn (channels, N) of the cell's values into (classes, N) logits."""
        return self.head(values) if self.head else values

    def of_outputs(self, outputs: range) -> "Cell":
        """Return a view of the cell that gives only these of its logits."""
        cut = slice(outputs.start, outputs.stop)
        if self.head:
            return replace(self, head=Head(self.head.weight[cut], self.head.bias[cut]))
        return replace(self, values=self.values[cut])

    def without_repeats(self, region: Box) -> "Cell":
        """Drop the last planes, where the next cells of `region` repeat them."""
        own = tuple(span[:-1] if span.stop < outer.stop else span for span, outer in zip(self.box, region, strict=True))
        return replace(self, box=own, values=view_of(self.values, self.box, own))


def view_of(values: torch.Tensor, box: Box, part: Box) -> torch.Tensor:
    """Return a view of `part` of (channels, R, A, S) values that cover `box`."""
    return values[(slice(None), *slices_within(part, box))]
