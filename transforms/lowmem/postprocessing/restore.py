"""Restore a cell's logits to labels on the scan's own grid.

The result is that of interpolating every logit and then decoding. But where the eight model voxels around a scan
voxel share a label, every linear mix of them has it too, so a CPU interpolates only the voxels at borders.

A cell on a GPU fills its block through `download`. So within `Downloads.collecting`, the block must not be read yet.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from lowmem.devices.transfers import download_into
from lowmem.postprocessing.decoders import Activation, Decoder, argmax, overlapping
from lowmem.postprocessing.dense import dense_voxels, restore_densely
from lowmem.postprocessing.label_masks import LABELS_A_BYTE, bits_dtype, bytes_of
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import Box, Size, intersection, slices_within, spans, tiles

_BORDER = -1
_VOXELS_AT_ONCE = 2**20  # These are voxels of the scan, of which a cell can cover any number.
_LOGITS_AT_ONCE = 2**19


class Coordinates(Protocol):
    """Coordinates say where a scan's voxels lie on the grid of a network's logits, which has `shape`."""

    @property
    def shape(self) -> Size: ...

    def scan_to_model(self, axis: int) -> np.ndarray:
        """Return the coordinate on that grid of every scan voxel along `axis`, in ascending order."""


@dataclass(frozen=True)
class Block:
    """A block is a finished part of a mask."""

    box: Box  # It lies on the scan's grid and in RAS order, unless its maker says otherwise.
    classes: np.ndarray  # These have the shape of `box`. They are uint8 or, as `label_masks` explains, bits.

    def cropped(self, box: Box) -> "Block":
        inside = intersection(self.box, box)
        return Block(inside, self.classes[slices_within(inside, self.box)])


@dataclass(frozen=True)
class RestoreLimits:
    """These limits keep what is restored at once within a window's worth, whatever the scan and the classes."""

    window: Size
    channels: int  # A cell has this many.
    classes: int

    @property
    def scan_voxels(self) -> int:
        return min(_VOXELS_AT_ONCE, math.prod(self.window))

    @property
    def logit_voxels(self) -> int:
        return max(min(_LOGITS_AT_ONCE // self.classes, math.prod(self.window) // 16), 1)

    def most_bytes(self, scan_plane_voxels: int) -> int:
        """Bound the memory beside the cell itself, given the largest plane of scan voxels that a cell covers."""
        sides = sorted(size + 1 for size in self.window)
        cell, logit_bytes = math.prod(sides), 4 * (self.channels + 2 * self.classes + 4)
        decoding = 8 * cell + logit_bytes * max(4 * self.logit_voxels, sides[1] * sides[2])
        # A voxel at a border has eight corners, each with an index, a weight and the kernel's own bookkeeping.
        borders = (280 + logit_bytes) * self.logit_voxels
        return max(decoding, (4 * self.channels + 2) * cell + 14 * max(self.scan_voxels, scan_plane_voxels) + borders)


@dataclass(frozen=True)
class _AxisSamples:
    """These are some scan voxels along one axis, and where they lie between the planes of a cell."""

    span: range
    lower: torch.Tensor  # This plane lies before each voxel.
    fraction: torch.Tensor  # Each voxel lies this share of the way from there to the next plane.
    is_on_planes: bool  # Each voxel lies on the plane of its own number.

    def part(self, part: range) -> "_AxisSamples":
        cut = slice(part.start, part.stop)
        return _AxisSamples(self.span[cut], self.lower[cut], self.fraction[cut], self.is_on_planes)


def restore(
    cell: Cell, grid: Coordinates, window: Size, decoder: Decoder = argmax, activation: Activation | None = None
) -> Block:
    """Label the scan voxels that lie between the cell's planes, if any. Over all cells, each voxel comes once."""
    limits = RestoreLimits(window, len(cell.values), cell.classes)
    axes = [_samples(grid, axis, planes) for axis, planes in enumerate(cell.box)]
    mask, parts = _empty_mask(cell, [len(axis.span) for axis in axes], decoder)
    for own, byte in parts:
        if all(axis.is_on_planes for axis in axes):  # The grid is the scan's own, so there is nothing to interpolate.
            inside = slices_within(tuple(axis.span for axis in axes), cell.box)
            download_into(byte, _decode(own, limits, decoder)[inside].to(torch.uint8))
            continue
        if not own.values.is_cpu:
            samples = [(axis.lower.numpy(), axis.fraction.numpy()) for axis in axes]
            at_once = dense_voxels(window, limits.channels, limits.classes)
            restore_densely(byte, own, samples, at_once, decoder, activation)
            continue
        agreed = _agreed_class(_decode(own, limits, decoder))
        rows = own.values.permute(1, 2, 3, 0)
        if agreed.amin() == _BORDER:  # Without a border, nothing is interpolated.
            rows = rows.contiguous()
        for part in spans(len(byte), max(limits.scan_voxels // byte[0].size, 1)):
            layer = _restore_layer(own, agreed, rows, [axes[0].part(part), *axes[1:]], limits, decoder, activation)
            byte[part.start : part.stop] = layer.to(torch.uint8).numpy()
        del agreed, rows  # The next part must not lie beside them.
    return Block(tuple(axis.span for axis in axes), mask)


def _empty_mask(cell: Cell, shape: list[int], decoder: Decoder) -> tuple[np.ndarray, list[tuple[Cell, np.ndarray]]]:
    """Return a mask to be filled, and each of its uint8 parts with the outputs of the cell that are decoded into it."""
    if decoder is not overlapping:
        mask = np.empty(shape, np.uint8)
        return mask, [(cell, mask)] if mask.size else []
    mask = np.empty(shape, bits_dtype(cell.classes))
    cells = map(cell.of_outputs, spans(cell.classes, LABELS_A_BYTE))
    return mask, list(zip(cells, bytes_of(mask), strict=True)) if mask.size else []


def _restore_layer(
    cell: Cell,
    agreed: torch.Tensor,
    rows: torch.Tensor,
    axes: list[_AxisSamples],
    limits: RestoreLimits,
    decoder: Decoder,
    activation: Activation | None,
) -> torch.Tensor:
    """Copy the `agreed` classes to the scan voxels of `axes`, and interpolate the cell's `rows` at the borders."""
    first, second, third = (axis.lower for axis in axes)
    planes = agreed[first[0] : first[-1] + 1]
    classes = planes.index_select(2, third).index_select(1, second).index_select(0, first - first[0])
    borders = (classes.flatten() == _BORDER).nonzero()[:, 0]
    for part in spans(len(borders), limits.logit_voxels):
        places = borders[part.start : part.stop]
        classes.view(-1)[places] = decoder(_interpolate(cell, rows, axes, places, activation))
    return classes


def decode_block(cell: Cell, window: Size, decoder: Decoder = argmax) -> Block:
    """Label the cell's own voxels, if it has any. The block lies on the model's grid."""
    limits = RestoreLimits(window, len(cell.values), cell.classes)
    mask, parts = _empty_mask(cell, [len(span) for span in cell.box], decoder)
    for own, byte in parts:
        download_into(byte, _decode(own, limits, decoder).to(torch.uint8))
    return Block(cell.box, mask)


def decode(cell: Cell, window: Size, decoder: Decoder = argmax) -> torch.Tensor:
    """Return the cell's (R, A, S) int16 labels on the model's grid, for a decoder that gives each voxel one class."""
    return _decode(cell, RestoreLimits(window, len(cell.values), cell.classes), decoder)


def _decode(cell: Cell, limits: RestoreLimits, decoder: Decoder) -> torch.Tensor:
    """Only a few planes of logits exist at a time."""
    classes = cell.values.new_empty(cell.values.shape[1:], dtype=torch.int16)
    voxels_at_once = 4 * limits.logit_voxels
    for part in spans(len(classes), max(voxels_at_once // classes[0].numel(), 1)):
        planes = _flattened(cell.values[:, part.start : part.stop])
        classes[part.start : part.stop] = decoder(cell.logits(planes)).view(-1, *classes.shape[1:])
    return classes


def _flattened(values: torch.Tensor) -> torch.Tensor:
    """Turn (channels, R, A, S) into (channels, N). If that takes a copy, channels that lie last in memory stay so."""
    return values.movedim(0, -1).flatten(0, 2).T if values.stride(0) == 1 else values.flatten(1)


def region_for(box: Box, grid: Coordinates) -> Box:
    """Return the box of the model's grid from which `box` of the scan is restored."""
    ends = (_lower_planes(grid, axis)[[span[0], span[-1]]].tolist() for axis, span in enumerate(box))
    return tuple(range(first, min(last + 2, size)) for (first, last), size in zip(ends, grid.shape, strict=True))


def restored_box(cell: Box, grid: Coordinates) -> Box:
    """Return the box of the scan that `restore` makes of a cell."""
    return tuple(_span(_lower_planes(grid, axis), planes, grid.shape[axis]) for axis, planes in enumerate(cell))


def cut_into_cells(shape: Size, piece: Size) -> Iterator[Box]:
    """Cut a grid into cells, for logits that are held whole but whose block would be too large."""
    return (tuple(range(max(span.start - 1, 0), span.stop) for span in tile) for tile in tiles(shape, piece))


def _lower_planes(grid: Coordinates, axis: int) -> np.ndarray:
    """Return the plane of the model's grid that lies before each scan voxel along `axis`."""
    return np.clip(grid.scan_to_model(axis).astype(int), 0, max(grid.shape[axis] - 2, 0))


def _span(lower: np.ndarray, planes: range, size: int) -> range:
    """A cell's last plane is the next one's first, so the voxels past it are left to that one."""
    start, stop = np.searchsorted(lower, [planes.start, planes.stop - (size > 1)]).tolist()
    return range(start, max(start, stop))


def _samples(grid: Coordinates, axis: int, planes: range) -> _AxisSamples:
    positions, lower = grid.scan_to_model(axis), _lower_planes(grid, axis)
    span = _span(lower, planes, grid.shape[axis])
    return _AxisSamples(
        span,
        torch.from_numpy(lower[span.start : span.stop] - planes.start),
        torch.from_numpy((positions - lower)[span.start : span.stop].astype(np.float32)),
        np.array_equal(positions[span.start : span.stop], span),
    )


def _agreed_class(classes: torch.Tensor) -> torch.Tensor:
    """Give each 2×2×2 neighbourhood the class that all of it has, or else `_BORDER`."""
    for axis, size in enumerate(classes.shape):
        if size > 1:
            before, after = classes.narrow(axis, 0, size - 1), classes.narrow(axis, 1, size - 1)
            classes = before.masked_fill(before != after, _BORDER)
    return classes


def _interpolate(
    cell: Cell, rows: torch.Tensor, axes: list[_AxisSamples], places: torch.Tensor, activation: Activation | None
) -> torch.Tensor:
    """Interpolate a cell's (R, A, S, channels) `rows` at N flat `places` in the box of `axes`, to (classes, N)."""
    _, height, depth, channels = rows.shape
    strides = (height * depth, depth, 1)
    base, weights = torch.zeros_like(places), torch.ones((1, len(places)))
    for axis, stride in zip(axes[::-1], strides[::-1], strict=True):
        rest = places.div(len(axis.span), rounding_mode="trunc")
        voxel, places = places - rest * len(axis.span), rest
        base += axis.lower.index_select(0, voxel) * stride
        far = weights * axis.fraction.index_select(0, voxel)
        weights = torch.cat([weights - far, far])
    steps = ((0, stride if size > 1 else 0) for stride, size in zip(strides, rows.shape[:3], strict=True))
    corners = torch.tensor([sum(corner) for corner in itertools.product(*steps)])
    rows = rows.view(-1, channels)
    if activation:  # It is not linear, so each corner needs its own logits.
        total = rows.new_zeros((cell.classes, len(base)))
        for corner, weight in zip(corners, weights, strict=True):
            total.addcmul_(activation(cell.logits(rows.index_select(0, base + corner).T)), weight)
        return total
    bags, shares = base[:, None] + corners, weights.T.contiguous()
    return cell.logits(torch.nn.functional.embedding_bag(bags, rows, per_sample_weights=shares, mode="sum").T)
