"""Convolve by Winograd's minimal filtering, which needs an eighth of the multiplications of a 3×3×3 kernel.

Along an axis, a tile of 4 outputs is a fixed mix of 6 products, each of a fixed mix of 6 inputs and one of 3 weights
(Lavin and Gray, Fast Algorithms for Convolutional Neural Networks, 2016). So a tile of 4³ voxels takes 6³ products, and
over all channels each is a product of matrices. A few tiles at a time go through all three steps in the CPU's cache.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import torch

from lowmem.networks.backend.choice import TILES_AT_ONCE, thread_count
from lowmem.networks.backend.jit import Compiled, Kernel, Value, in_threads, register_floats
from lowmem.volumes.geometry import spans

# The mixes evaluate polynomials at these points and at infinity. They give less rounding error than 0, ±1 and ±2.
_POINTS = (0, 0.75, -0.75, 1.5, -1.5)
_ROWS = 6  # The sums of this many tiles stay in registers during a product of matrices.
_CACHE_LINE = 16  # floats


@dataclass(frozen=True)
class _Axis:
    """These are the three mixes along one axis."""

    inputs: np.ndarray  # (products, products)
    weights: np.ndarray  # (products, size of the kernel)
    outputs: np.ndarray  # (size of the tile, products)

    @classmethod
    def of(cls, kernel_size: int) -> "_Axis":
        if kernel_size == 1:
            return cls(*[np.ones((1, 1))] * 3)

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

        inputs = np.linalg.inv(powers(6)).T
        scales = np.array([[row[abs(row) > 1e-9][-1]] for row in inputs])  # A factor of 1 saves an instruction.
        return cls((inputs / scales).round(9), powers(3) * scales, powers(4).T)

    @property
    def tile(self) -> int:
        return len(self.outputs)

    @property
    def products(self) -> int:
        return len(self.inputs)


def convolve(
    parts: Sequence[torch.Tensor], weight: torch.Tensor, bias: torch.Tensor | None, result: torch.Tensor
) -> None:
    """Convolve the channels of all `parts` as if they were joined, with a stride of 1 and zeros around them.

    The parts and the `result` to be filled are contiguous (D, H, W, channels). `weight` is a `Conv3d`'s, with
    sides of 1 or 3.
    """
    size, inputs = parts[0].shape[:3], tuple(part.shape[3] for part in parts)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    fits = all(part.shape[:-1] == size for part in parts) and result.shape == (*size, *bias.shape)
    if not (
        fits and weight.shape[:2] == (*bias.shape, sum(inputs)) and weight.ndim == 5 and {*weight.shape[2:]} <= {1, 3}
    ):
        raise ValueError(f"weights of {tuple(weight.shape)} cannot convolve {[tuple(part.shape) for part in parts]}")
    convolution = _convolution(tuple(weight.shape[2:]), inputs, len(weight), 2 * register_floats())
    weights = convolution.mixed_weights(weight)
    counts = [math.ceil(length / axis.tile) for length, axis in zip(size, convolution.axes, strict=True)]

    def work(runs: Iterator[range]) -> None:
        scratch = [weight.new_zeros(floats) for floats in convolution.scratch_floats]
        for run in runs:
            tensors = [weights, bias, result, *scratch, *parts]
            convolution.compiled(tensors, [run.start, run.stop, *size, *counts[1:]])

    tiles = math.prod(counts)
    share = _ROWS * math.ceil(tiles / thread_count() / _ROWS)
    in_threads(work, spans(tiles, min(share, 8 * TILES_AT_ONCE)))


class _Convolution:
    """This is the code for one size of kernel and one number of channels."""

    def __init__(self, kernel_size: tuple[int, ...], inputs: tuple[int, ...], outputs: int, columns: int) -> None:
        self.axes = [_Axis.of(size) for size in kernel_size]
        self._products = math.prod(axis.products for axis in self.axes)
        self._parts, self._inputs, self._outputs, self._columns = inputs, sum(inputs), outputs, columns
        self._padded_outputs = columns * math.ceil(outputs / columns)
        # A tile has (products, channels) floats. A gap keeps tiles from competing for the same lines of the cache.
        self._factors, self._sums = (
            self._products * count + _CACHE_LINE for count in (self._inputs, self._padded_outputs)
        )
        # The last two stand for any voxel outside the tensor: one is read and stays 0, the other is only written.
        self.scratch_floats = TILES_AT_ONCE * self._factors, TILES_AT_ONCE * self._sums, self._inputs, outputs
        self.compiled = Compiled(self._write, pointers=7 + len(inputs), integers=7)

    def mixed_weights(self, weight: torch.Tensor) -> torch.Tensor:
        """Return (products, groups of outputs, inputs, outputs of a group), flattened."""
        padded = torch.nn.functional.pad(weight.flatten(2), (0, 0, 0, 0, 0, self._padded_outputs - self._outputs))
        taps = padded.unflatten(0, (-1, self._columns)).permute(3, 0, 2, 1).flatten(1)
        return torch.from_numpy(reduce(np.kron, [axis.weights for axis in self.axes])).float() @ taps

    def _write(self, kernel: Kernel, *arguments: Value) -> None:
        weights, bias, result, factors, sums, zeros, nowhere, *parts = arguments[:-7]
        first, stop, *size, across, along = arguments[-7:]

        def corner_of(tile: Value) -> list[Value]:
            rest, third = divmod(tile, along)
            return [number * axis.tile for number, axis in zip((*divmod(rest, across), third), self.axes, strict=True)]

        for start in kernel.range(first, stop, TILES_AT_ONCE):
            count = (stop - start).at_most(TILES_AT_ONCE)
            for row in kernel.range(0, count):
                volumes = [_Volume(part, size, own, zeros) for part, own in zip(parts, self._parts, strict=True)]
                self._mix_inputs(kernel, volumes, corner_of(start + row), factors + row * self._factors)
            self._multiply(kernel, factors, weights, sums, count)
            for row in kernel.range(0, count):
                volume = _Volume(result, size, self._outputs, nowhere)
                self._mix_outputs(kernel, sums + row * self._sums, bias, volume, corner_of(start + row))

    def _line(self, tile: Value, channels: int, axis: int, place: Sequence[Value]) -> list[Value]:
        """Point to a tile's products along `axis`, at `place` along the other two."""
        strides = [channels * math.prod(each.products for each in self.axes[later:]) for later in (1, 2, 3)]
        step = strides.pop(axis)
        start = tile + place[0] * strides[0] + place[1] * strides[1]
        return [start + number * step for number in range(self.axes[axis].products)]

    def _mix_inputs(self, kernel: Kernel, parts: list["_Volume"], corner: list[Value], tile: Value) -> None:
        corner = [at - (axis.products - axis.tile) // 2 for at, axis in zip(corner, self.axes, strict=True)]
        for number in (2, 1, 0):
            axis, others = self.axes[number], self.axes[:number] + self.axes[number + 1 :]
            for place in _plane(kernel, *(each.products for each in others)):
                line = self._line(tile, self._inputs, number, place)
                if number < 2:
                    _mix(kernel, axis.inputs, line, line, self._inputs)
                    continue
                for part in parts:
                    voxels = part.line(corner, place, axis.products)
                    _prefetch(kernel, voxels[-1] + part.channels, axis.tile * part.channels)
                    _mix(kernel, axis.inputs, voxels, line, part.channels)
                    line = [each + part.channels for each in line]

    def _mix_outputs(self, kernel: Kernel, tile: Value, bias: Value, result: "_Volume", corner: list[Value]) -> None:
        for number, axis in enumerate(self.axes):
            counts = [each.tile for each in self.axes[:number]] + [each.products for each in self.axes[number + 1 :]]
            for place in _plane(kernel, *counts):
                line = self._line(tile, self._padded_outputs, number, place)
                if number < 2:
                    _mix(kernel, axis.outputs, line, line[: axis.tile], self._outputs)
                    continue
                with_bias = np.hstack([np.ones((axis.tile, 1)), axis.outputs])
                voxels = result.line(corner, place, axis.tile)
                _prefetch(kernel, voxels[-1] + self._outputs, axis.tile * self._outputs)
                _mix(kernel, with_bias, [bias, *line], voxels, self._outputs)

    def _multiply(self, kernel: Kernel, factors: Value, weights: Value, sums: Value, tiles: Value) -> None:
        """For each product, multiply (tiles, inputs) by (inputs, outputs). Rows past `tiles` are never used."""
        inputs, columns = self._inputs, self._columns
        for product in kernel.range(0, self._products):
            for column in kernel.range(0, self._padded_outputs, columns):
                output = product * self._padded_outputs + column
                for first in kernel.range(0, tiles, _ROWS):
                    rows = factors + first * self._factors + product * inputs
                    totals = [kernel.zeros(columns) for _ in range(_ROWS)]
                    for channel in kernel.range(0, inputs):
                        weight = (weights + output * inputs + channel * columns).load(columns)
                        for row, total in enumerate(totals):
                            factor = (rows + channel + row * self._factors).broadcast(columns)
                            total.store(total.load(columns) + factor * weight)
                    for row, total in enumerate(totals):
                        (sums + first * self._sums + output + row * self._sums).store(total.load(columns))


_convolution = cache(_Convolution)


@dataclass(frozen=True)
class _Volume:
    start: Value
    size: Sequence[Value]
    channels: int
    outside: Value

    def line(self, corner: Sequence[Value], place: Sequence[Value], length: int) -> list[Value]:
        """Point to `length` voxels along the last axis, from `place` along the other two of the tile at `corner`."""
        (depth, height, width), first, second = self.size, corner[0] + place[0], corner[1] + place[1]
        is_inside = first.is_within(depth) & second.is_within(height)
        start = self.start + ((first * height + second) * width + corner[2]) * self.channels
        return [
            (is_inside & (corner[2] + step).is_within(width)).choose(start + step * self.channels, self.outside)
            for step in range(length)
        ]


def _plane(kernel: Kernel, height: int, width: int) -> Iterator[tuple[Value, Value]]:
    return ((first, second) for first in kernel.range(0, height) for second in kernel.range(0, width))


def _prefetch(kernel: Kernel, start: Value, floats: int) -> None:
    """The next tile lies in more rows than the CPU can follow by itself."""
    for offset in kernel.range(0, floats, _CACHE_LINE):
        (start + offset).prefetch()


def _mix(kernel: Kernel, matrix: np.ndarray, sources: list[Value], targets: list[Value], channels: int) -> None:
    """Give each of `targets` its row's weighted sum of `sources`, which may be the same places."""
    for start, width in kernel.vectors(channels):
        vectors = [(source + start).load(width) for source in sources]
        for row, target in zip(matrix.tolist(), targets, strict=True):
            terms = [vector * factor for vector, factor in zip(vectors, row, strict=True) if factor]
            ones_first = sorted(zip(filter(None, row), terms, strict=True), key=lambda term: term[0] != 1)
            (target + start).store(reduce(Value.__add__, (term for _, term in ones_first)))
