"""The one Run path: windows in, finished cells out. A step down goes on from the first window that is not done."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from lowmem.devices.placement import CPU, Placement
from lowmem.errors import NotFiniteError
from lowmem.memory.fallback import OomFallback
from lowmem.memory.spill import SpillBuffer
from lowmem.networks.head import Head
from lowmem.sliding_window.blending import Blender, Cell, Cutter
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.sliding_window.reader import SlidingReader
from lowmem.sliding_window.window_plans import Index, WindowPlan
from lowmem.utils.prefetch import prefetch
from lowmem.volumes.geometry import Box

NOT_FINITE = "The network's output is not finite, so no mask was made. Check the weights, and the setting 'intensity'."
T = TypeVar("T")


@dataclass(frozen=True)
class Stream(Generic[T]):
    windows: WindowPlan
    weights: torch.Tensor | None  # of a window's voxels in the blend; None where each window owns its cell
    read: Callable[[Box, torch.device], torch.Tensor]  # a (C, R, A, S) window
    runner: Callable[[Placement], TorchPredictor]
    finish: Callable[[Cell, Head | None], T]  # must change nothing that a second try would not overwrite
    workers: int = 0
    air_level: float | None = None  # windows with nothing above it all get the mean output of the first such
    with_clicks: Callable[[torch.Tensor, Box], torch.Tensor] = lambda window, _: window

    @torch.no_grad()
    def results(self, fallback: OomFallback, scratch: Path) -> Generator[T, None, None]:
        """What `finish` makes of each window's cell. Close the generator to free the card early."""
        done, total = 0, len(self.windows)
        with SpillBuffer(fallback.plan.spill_bytes, scratch, fallback.plan.gpu_spill_bytes) as spill:
            while done < total:
                with fallback.catching(lambda: f"at window {done + 1} of {total}"):  # noqa: B023
                    spill.restrict(fallback.plan.spill_bytes, fallback.plan.gpu_spill_bytes)
                    with closing(self._from(done, fallback.plan.placement, spill)) as results:
                        for result in results:
                            done += 1
                            yield result

    def _from(self, first: int, placement: Placement, spill: SpillBuffer) -> Generator[T, None, None]:
        runner, windows, work = self.runner(placement), self.windows, placement.work
        blender = Cutter(windows, work) if self.weights is None else Blender(windows, self.weights.to(work), spill)
        reader = SlidingReader(lambda box: self.read(box, placement.work))
        # Reading ahead pays when the CPU would otherwise wait for the card. Workers never touch the card.
        is_shared = placement.work == CPU != placement.network

        def read(batch: list[Index]) -> torch.Tensor:
            return torch.stack([self.with_clicks(reader.read(box), box) for box in map(windows.box, batch)])

        with (
            closing(prefetch(read, self._batches(first, placement.batch), self.workers * is_shared)) as images,
            closing(self._outputs(images, runner)) as computed,
            closing(_a_step_behind(computed) if is_shared else computed) as stream,
        ):
            for batch in self._batches(first, placement.batch):
                outputs = list(next(stream))
                if placement.precision != "fp32":  # a second try in fp32 must find no NaN on the shelf
                    _check_finite(*outputs)
                for index in batch:
                    result = self._finished(blender.add(index, outputs.pop(0)), runner.head)
                    blender.finish(index)
                    yield result

    def _finished(self, cell: Cell, head: Head | None) -> T:
        _check_finite(cell.logits)
        return self.finish(cell, head)

    def _outputs(self, images: Iterator[torch.Tensor], runner: TorchPredictor) -> Generator[torch.Tensor, None, None]:
        of_air = None
        for windows in images:
            if self.air_level is None or windows.amax() > self.air_level:
                yield runner(windows)
            else:
                if of_air is None:
                    of_air = runner(windows).mean(dim=(0, 2, 3, 4), keepdim=True)
                yield of_air.expand(len(windows), -1, *windows.shape[2:])
            del windows

    def _batches(self, first: int, size: int) -> Iterator[list[Index]]:
        indices = itertools.islice(self.windows, first, None)
        while batch := list(itertools.islice(indices, size)):
            yield batch


def _check_finite(*tensors: torch.Tensor) -> None:
    if not all(bound.isfinite() for values in tensors if values.numel() for bound in torch.aminmax(values)):
        raise NotFiniteError(NOT_FINITE)


def _a_step_behind(on_gpu: Iterator[torch.Tensor]) -> Generator[torch.Tensor, None, None]:
    """Copies in RAM, each given once the card has been handed its next batch. So it computes while the CPU blends."""
    outputs: torch.Tensor | None = next(on_gpu)
    assert outputs is not None
    room = torch.empty(outputs.shape, dtype=outputs.dtype)
    while outputs is not None:
        copy = room[: len(outputs)].copy_(outputs)
        del outputs
        outputs = next(on_gpu, None)
        yield copy
