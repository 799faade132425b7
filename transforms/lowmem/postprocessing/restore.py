"""From a cell's logits to labels on the scan's own grid.

The result is that of interpolating every logit and taking the argmax. But where the eight model
voxels around a scan voxel share an argmax, every linear mix of them has it too, so only the
voxels at borders are interpolated.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from lowmem.errors import NotFiniteError
from lowmem.networks.head import Head
from lowmem.sliding_window.blending import Cell
from lowmem.sliding_window.loop import NOT_FINITE
from lowmem.volumes.geometry import Box, Size, spans, tiles

_BORDER = -1
_VOXELS_AT_ONCE = 2**20  # of the scan, of which a cell can cover any number
_LOGITS_AT_ONCE = 2**19
_POOLED_PARTS = 16


class Grid(Protocol):
    """Of a network's logits, over a scan."""

    @property
    def shape(self) -> Size: ...

    def scan_to_model(self, axis: int) -> np.ndarray:
        """The coordinate on this grid of every scan voxel along `axis`, in ascending order."""


@dataclass(frozen=True)
class Block:
    """Finished labels."""

    box: Box  # on the scan's grid and in RAS order, unless its maker says otherwise
    classes: np.ndarray  # uint8


@dataclass(frozen=True)
class Pieces:
    """How much is restored at once: never more than a window's worth, whatever the scan and the classes."""

    window: Size
    channels: int  # of a cell
    classes: int

    @property
    def scan_voxels(self) -> int:
        return min(_VOXELS_AT_ONCE, math.prod(self.window))

    @property
    def logit_voxels(self) -> int:
        return max(min(_LOGITS_AT_ONCE // self.classes, math.prod(self.window) // 16), 1)

    def most_bytes(self, scan_plane_voxels: int) -> int:
        """An upper bound beside the cell itself, given the largest plane of scan voxels that a cell covers."""
        sides = sorted(size + 1 for size in self.window)
        cell, logit_bytes = math.prod(sides), 4 * (self.channels + 2 * self.classes + 4)
        argmax = 8 * cell + logit_bytes * max(4 * self.logit_voxels, sides[1] * sides[2])
        # A voxel at a border has eight corners, each with an index, a weight and the kernel's own bookkeeping.
        borders = (280 + logit_bytes) * self.logit_voxels
        return max(argmax, (4 * self.channels + 2) * cell + 14 * max(self.scan_voxels, scan_plane_voxels) + borders)


@dataclass(frozen=True)
class _Between:
    """Along one axis: scan voxels, and where they lie between the planes of a cell."""

    span: range
    lower: torch.Tensor  # the plane before each voxel
    fraction: torch.Tensor  # of the way from there to the next plane

    def part(self, part: range) -> "_Between":
        cut = slice(part.start, part.stop)
        return _Between(self.span[cut], self.lower[cut], self.fraction[cut])


def restore(cell: Cell, grid: Grid, window: Size, head: Head | None = None) -> Block:
    """The scan voxels that lie between the cell's planes, if any. Over all cells, each voxel comes once.

    With a `head`, the cell holds that head's input instead of logits.
    """
    pieces = _pieces(cell, window, head)
    axes = [_between(grid, axis, planes, cell.logits.device) for axis, planes in enumerate(cell.box)]
    mask = np.empty([len(axis.span) for axis in axes], np.uint8)
    if mask.size:
        agreed = _agreed_class(classes_of(cell, window, head))
        rows = cell.logits.permute(1, 2, 3, 0).contiguous()
        for part in spans(len(mask), max(pieces.scan_voxels // mask[0].size, 1)):
            layer = _restore_layer(agreed, rows, [axes[0].part(part), *axes[1:]], head, pieces)
            mask[part.start : part.stop] = layer.to(torch.uint8).cpu().numpy()
    return Block(tuple(axis.span for axis in axes), mask)


def _pieces(cell: Cell, window: Size, head: Head | None) -> Pieces:
    return Pieces(window, len(cell.logits), len(head.weight if head else cell.logits))


def classes_of(cell: Cell, window: Size, head: Head | None = None) -> torch.Tensor:
    """The argmax on the model's grid, as int16."""
    classes = cell.logits.new_empty(cell.logits.shape[1:], dtype=torch.int16)
    for part in spans(len(classes), max(4 * _pieces(cell, window, head).logit_voxels // classes[0].numel(), 1)):
        planes = cell.logits[:, part.start : part.stop].flatten(1)
        classes[part.start : part.stop] = _argmax(head(planes) if head else planes).view(-1, *classes.shape[1:])
    return classes


def _restore_layer(
    agreed: torch.Tensor, rows: torch.Tensor, axes: list[_Between], head: Head | None, pieces: Pieces
) -> torch.Tensor:
    first, second, third = (axis.lower for axis in axes)
    planes = agreed[first[0] : first[-1] + 1]
    classes = planes.index_select(2, third).index_select(1, second).index_select(0, first - first[0])
    borders = (classes.flatten() == _BORDER).nonzero()[:, 0]
    for part in spans(len(borders), pieces.logit_voxels):
        places = borders[part.start : part.stop]
        mixed = _interpolate(rows, axes, places)
        classes.view(-1)[places] = _argmax(head(mixed.T)) if head else mixed.argmax(dim=1).to(classes.dtype)
    return classes


def region_for(box: Box, grid: Grid) -> Box:
    """The voxels of the model's grid from which those of `box`, on the scan's, are restored."""
    ends = (_places(grid, axis)[1][[span[0], span[-1]]].tolist() for axis, span in enumerate(box))
    return tuple(range(first, min(last + 2, size)) for (first, last), size in zip(ends, grid.shape, strict=True))


def _places(grid: Grid, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """For each scan voxel along `axis`: where it lies on the model's grid, and the plane before it."""
    positions = grid.scan_to_model(axis)
    return positions, np.clip(positions.astype(int), 0, max(grid.shape[axis] - 2, 0))


def restored_box(cell: Box, grid: Grid) -> Box:
    """That of the block that `restore` makes of a cell."""
    return tuple(_span(_places(grid, axis)[1], planes, grid.shape[axis]) for axis, planes in enumerate(cell))


def cells_of(shape: Size, piece: Size) -> Iterator[Box]:
    """For logits that are held whole, but whose block would be too large."""
    return (tuple(range(max(span.start - 1, 0), span.stop) for span in tile) for tile in tiles(shape, piece))


def _span(lower: np.ndarray, planes: range, size: int) -> range:
    """A cell's last plane is the next one's first, so the voxels past it are left to that one."""
    start, stop = np.searchsorted(lower, [planes.start, planes.stop - (size > 1)]).tolist()
    return range(start, max(start, stop))


def _between(grid: Grid, axis: int, planes: range, device: torch.device) -> _Between:
    positions, lower = _places(grid, axis)
    span = _span(lower, planes, grid.shape[axis])
    return _Between(
        span,
        torch.from_numpy(lower[span.start : span.stop] - planes.start).to(device),
        torch.from_numpy((positions - lower)[span.start : span.stop].astype(np.float32)).to(device),
    )


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    """Of (classes, N). On a CPU, `argmax` is not vectorised along N, but pooling is, if N stands for its channels."""
    if logits.is_cpu:
        classes, count = logits.shape
        parts = math.gcd(count, _POOLED_PARTS)  # for the threads
        image = logits.contiguous().view(1, classes, parts, -1).permute(0, 3, 1, 2)
        top, places = torch.nn.functional.max_pool2d(image, (classes, 1), return_indices=True)
        best = places.permute(0, 2, 3, 1).flatten() >> parts.bit_length() - 1
    else:
        top, best = logits.max(dim=0)
    if not (top.amax() - top.amin()).isfinite():
        raise NotFiniteError(NOT_FINITE)
    return best.to(torch.int16)


def _agreed_class(classes: torch.Tensor) -> torch.Tensor:
    """For each 2×2×2 neighbourhood, the class that all of it has, or `_BORDER`."""
    for axis, size in enumerate(classes.shape):
        if size > 1:
            before, after = classes.narrow(axis, 0, size - 1), classes.narrow(axis, 1, size - 1)
            classes = before.masked_fill(before != after, _BORDER)
    return classes


def _interpolate(rows: torch.Tensor, axes: list[_Between], places: torch.Tensor) -> torch.Tensor:
    """(N, classes) logits at flat `places` in the box of `axes`. `rows` is (R, A, S, classes)."""
    _, height, depth, classes = rows.shape
    strides = (height * depth, depth, 1)
    base, weights = torch.zeros_like(places), torch.ones((1, len(places)), device=rows.device)
    for axis, stride in zip(axes[::-1], strides[::-1], strict=True):
        rest = places.div(len(axis.span), rounding_mode="trunc")
        voxel, places = places - rest * len(axis.span), rest
        base += axis.lower.index_select(0, voxel) * stride
        far = weights * axis.fraction.index_select(0, voxel)
        weights = torch.cat([weights - far, far])
    steps = ((0, stride if size > 1 else 0) for stride, size in zip(strides, rows.shape[:3], strict=True))
    corners = torch.tensor([sum(corner) for corner in itertools.product(*steps)]).to(rows.device)
    return torch.nn.functional.embedding_bag(
        base[:, None] + corners, rows.view(-1, classes), per_sample_weights=weights.T.contiguous(), mode="sum"
    )
