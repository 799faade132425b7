"""The one Run path: windows in, finished cells out. A step down goes on from the window that failed."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from lowmem.errors import NotFiniteError
from lowmem.inference.blending import Blender, Cell
from lowmem.inference.restore import NOT_FINITE
from lowmem.inference.runner import Runner
from lowmem.inference.windows import Index, WindowPlan
from lowmem.memory.ladder import Ladder
from lowmem.memory.placement import CPU, Placement
from lowmem.memory.shelf import Shelf
from lowmem.models.head import Head
from lowmem.prefetch import prefetch
from lowmem.volumes.geometry import Box

T = TypeVar("T")


@dataclass(frozen=True)
class Stream(Generic[T]):
    windows: WindowPlan
    weights: torch.Tensor  # of a window's voxels in the blend
    read: Callable[[Box, torch.device], torch.Tensor]  # a (C, R, A, S) window
    runner: Callable[[Placement], Runner]
    finish: Callable[[Cell, Head | None], T]  # must change nothing that a second try would not overwrite
    workers: int = 0

    @torch.no_grad()
    def results(self, ladder: Ladder, scratch: Path) -> Generator[T, None, None]:
        """What `finish` makes of each window's cell. Close the generator to free the card early."""
        done, total = 0, len(self.windows)
        with Shelf(ladder.plan.shelf_bytes, scratch, ladder.plan.card_shelf_bytes) as shelf:
            while done < total:
                with ladder.catching(lambda: f"at window {done + 1} of {total}"):  # noqa: B023
                    shelf.restrict(ladder.plan.shelf_bytes, ladder.plan.card_shelf_bytes)
                    with closing(self._from(done, ladder.plan.placement, shelf)) as results:
                        for result in results:
                            done += 1
                            yield result

    def _from(self, first: int, placement: Placement, shelf: Shelf) -> Generator[T, None, None]:
        runner, blender = self.runner(placement), None
        # Reading ahead pays when the CPU would otherwise wait for the card. Workers never touch the card.
        workers = self.workers if placement.work == CPU != placement.network else 0

        def read(batch: list[Index]) -> torch.Tensor:
            return torch.stack([self.read(self.windows.box(index), placement.work) for index in batch])

        with closing(prefetch(read, self._batches(first, placement.batch), workers)) as images:
            for batch in self._batches(first, placement.batch):
                outputs = runner(next(images))
                if not all(bound.isfinite() for bound in torch.aminmax(outputs)):
                    raise NotFiniteError(NOT_FINITE)
                blender = blender or Blender(self.windows, outputs.shape[1], self.weights.to(placement.work), shelf)
                for number, index in enumerate(batch):
                    result = self.finish(blender.add(index, outputs[number]), runner.head)
                    blender.finish(index)
                    yield result
                del outputs  # or they would lie beside the next batch's activations

    def _batches(self, first: int, size: int) -> Iterator[list[Index]]:
        indices = itertools.islice(self.windows, first, None)
        while batch := list(itertools.islice(indices, size)):
            yield batch
