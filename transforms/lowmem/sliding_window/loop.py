"""Run a predictor on one window after another. Every model, validation and the MONAI inferer use this one loop."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from lowmem.devices import gpu
from lowmem.devices.placement import CPU, Placement
from lowmem.devices.transfers import Downloads, download, one_behind
from lowmem.errors import NotFiniteError
from lowmem.memory.fallback import OomFallback
from lowmem.memory.spill import SpillBuffer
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
    on_window: Callable[[float], None] = lambda _: None  # It gets the share of the windows that is done.

    def run(
        self, source: WindowSource, finish: Callable[[Cell], T], defer_downloads: bool = False
    ) -> Generator[T, None, None]:
        """Yield what `finish` makes of each window's cell. Close the generator to free the GPU early.

        A fallback may call `finish` again for the same cell, so it must change nothing that this would not overwrite.
        With `defer_downloads`, a GPU is waited for only once for each window. What `finish` downloads then arrives
        just before its result is yielded, so it must not read the labels of the block that it makes.
        """
        with closing(self._with_fallback(source, finish, defer_downloads)) as results:
            yield from with_progress(results, len(source.plan), self.title) if self.title else results

    @torch.no_grad()
    def _with_fallback(
        self, source: WindowSource, finish: Callable[[Cell], T], defers: bool
    ) -> Generator[T, None, None]:
        done, total, fallback = 0, len(source.plan), self.fallback
        with SpillBuffer(fallback.plan.spill_bytes, self.scratch, fallback.plan.gpu_spill_bytes) as spill:
            while done < total:
                with fallback.catching(lambda: f"at patch {done + 1} of {total}"):  # noqa: B023
                    spill.restrict(fallback.plan.spill_bytes, fallback.plan.gpu_spill_bytes)
                    with closing(self._results_from(done, source, finish, defers, spill)) as results:
                        for result in results:
                            done += 1
                            self.on_window(done / total)
                            yield result

    def _results_from(
        self, first: int, source: WindowSource, finish: Callable[[Cell], T], defers: bool, spill: SpillBuffer
    ) -> Generator[T, None, None]:
        plan, placement = source.plan, self.fallback.plan.placement
        predictor, aggregator = self.make_predictor(placement), plan.aggregator(placement.work, spill)
        reader = SlidingReader(lambda box: source.read(box, placement.work))
        # Reading ahead pays when the CPU would otherwise wait for the GPU. Workers never touch the GPU.
        is_pipelined = placement.work == CPU and placement.network.type == gpu.KIND
        downloads = Downloads()
        unfinished: list[tuple[Index, T]] = []  # The GPU may still be at work on this one window.

        def read(batch: list[Index]) -> torch.Tensor:
            return torch.stack([source.add_clicks(reader.read(box), box) for box in map(plan.box, batch)])

        def blend(index: Index, output: torch.Tensor) -> Cell:
            if placement.precision != "fp32":  # A second try in fp32 must find no NaN in the spill buffer.
                _check_finite(output)
            cell = aggregator.add(index, output)
            _check_finite(cell.values)
            return replace(cell, head=predictor.head)

        def settle() -> Iterator[T]:
            while unfinished:
                downloads.synchronize()
                aggregator.finish(unfinished[0][0])
                yield unfinished.pop()[1]

        with closing(prefetch(read, _batches(plan, first, placement.batch), self.workers * is_pipelined)) as images:
            predictions: Iterator[torch.Tensor] = map(predictor, images)
            if is_pipelined:
                predictions = one_behind(predictions, placement.network, placement.copy_stream)
            for batch in _batches(plan, first, placement.batch):
                # A GPU gets the next batch before the last window is waited for, so it computes while the CPU writes
                # that window's labels and reads the batch after it.
                outputs = list(next(predictions))
                for index in batch:
                    yield from settle()
                    with downloads.collecting() if defers else nullcontext():
                        unfinished.append((index, finish(blend(index, outputs.pop(0)))))
                    if placement.work == CPU or not defers:
                        yield from settle()
            yield from settle()


def _batches(plan: WindowPlan, first: int, size: int) -> Iterator[list[Index]]:
    indices = itertools.islice(plan, first, None)
    while batch := list(itertools.islice(indices, size)):
        yield batch


def _check_finite(values: torch.Tensor) -> None:
    if values.numel():  # `aminmax` would copy a strided cell whole.
        download(torch.stack([values.amin(), values.amax()]), require_finite)


def require_finite(bounds: torch.Tensor) -> None:
    """Raise `NotFiniteError` unless these few values in RAM are all finite."""
    if not bounds.isfinite().all():
        raise NotFiniteError(NOT_FINITE)
