"""Run a predictor on one window after another. Every model, validation and the MONAI inferer use this one loop."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from lowmem.devices.placement import CPU, Placement
from lowmem.errors import NotFiniteError
from lowmem.memory.fallback import OomFallback
from lowmem.memory.spill import SpillBuffer
from lowmem.networks.head import Head
from lowmem.sliding_window.cells import Cell
from lowmem.sliding_window.predictors import Predictor
from lowmem.sliding_window.reader import SlidingReader
from lowmem.sliding_window.window_plans import Index, WindowPlan
from lowmem.utils.prefetch import prefetch
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box

NOT_FINITE = "The network's output is not finite, so no mask was made. Check the weights, and the setting 'intensity'."
T = TypeVar("T")


@dataclass(frozen=True)
class WindowSource:
    """A source says where the windows lie and how to get the network's input for each."""

    plan: WindowPlan
    read: Callable[[Box, torch.device], torch.Tensor]  # It gives the (C, R, A, S) image in a box.
    add_clicks: Callable[[torch.Tensor, Box], torch.Tensor] = lambda image, _: image


@dataclass(frozen=True)
class SlidingWindow:
    """If the GPU runs out of memory, the loop falls back and goes on from the first window that is not done."""

    make_predictor: Callable[[Placement], Predictor]
    fallback: OomFallback
    scratch: Path  # Overlap that does not fit in memory waits in this folder.
    workers: int = 0
    title: str = ""  # Progress is logged under this title, if there is one.

    def run(self, source: WindowSource, finish: Callable[[Cell], T]) -> Generator[T, None, None]:
        """Yield what `finish` makes of each window's cell. Close the generator to free the GPU early.

        A fallback may call `finish` again for the same cell, so it must change nothing that this would not overwrite.
        """
        with closing(self._with_fallback(source, finish)) as results:
            yield from with_progress(results, len(source.plan), self.title) if self.title else results

    @torch.no_grad()
    def _with_fallback(self, source: WindowSource, finish: Callable[[Cell], T]) -> Generator[T, None, None]:
        done, total, fallback = 0, len(source.plan), self.fallback
        with SpillBuffer(fallback.plan.spill_bytes, self.scratch, fallback.plan.gpu_spill_bytes) as spill:
            while done < total:
                with fallback.catching(lambda: f"at patch {done + 1} of {total}"):  # noqa: B023
                    spill.restrict(fallback.plan.spill_bytes, fallback.plan.gpu_spill_bytes)
                    with closing(self._results_from(done, source, finish, spill)) as results:
                        for result in results:
                            done += 1
                            yield result

    def _results_from(
        self, first: int, source: WindowSource, finish: Callable[[Cell], T], spill: SpillBuffer
    ) -> Generator[T, None, None]:
        plan, placement = source.plan, self.fallback.plan.placement
        predictor, aggregator = self.make_predictor(placement), plan.aggregator(placement.work, spill)
        reader = SlidingReader(lambda box: source.read(box, placement.work))
        # Reading ahead pays when the CPU would otherwise wait for the GPU. Workers never touch the GPU.
        is_pipelined = placement.work == CPU != placement.network

        def read(batch: list[Index]) -> torch.Tensor:
            return torch.stack([source.add_clicks(reader.read(box), box) for box in map(plan.box, batch)])

        with closing(prefetch(read, _batches(plan, first, placement.batch), self.workers * is_pipelined)) as images:
            predictions = _one_batch_behind(map(predictor, images)) if is_pipelined else map(predictor, images)
            for batch in _batches(plan, first, placement.batch):
                outputs = list(next(predictions))
                if placement.precision != "fp32":  # A second try in fp32 must find no NaN in the spill buffer.
                    _check_finite(*outputs)
                for index in batch:
                    result = finish(_checked(aggregator.add(index, outputs.pop(0)), predictor.head))
                    aggregator.finish(index)
                    yield result


def _batches(plan: WindowPlan, first: int, size: int) -> Iterator[list[Index]]:
    indices = itertools.islice(plan, first, None)
    while batch := list(itertools.islice(indices, size)):
        yield batch


def _checked(cell: Cell, head: Head | None) -> Cell:
    _check_finite(cell.values)
    return replace(cell, head=head)


def _check_finite(*tensors: torch.Tensor) -> None:
    if not all(bound.isfinite() for values in tensors if values.numel() for bound in torch.aminmax(values)):
        raise NotFiniteError(NOT_FINITE)


def _one_batch_behind(on_gpu: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield a copy in RAM of each output once the GPU has its next batch, so that it computes while the CPU blends."""
    outputs: torch.Tensor | None = next(on_gpu)
    assert outputs is not None
    buffer = torch.empty(outputs.shape, dtype=outputs.dtype)
    while outputs is not None:
        copy = buffer[: len(outputs)].copy_(outputs)
        del outputs
        outputs = next(on_gpu, None)
        yield copy
