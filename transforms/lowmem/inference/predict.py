"""From a cached scan to blocks of its mask, for Run and for validation."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.devices.placement import Placement
from lowmem.inference.input_modes import Sight, crops
from lowmem.inference.planning import blended_head
from lowmem.inference.roi import cropped
from lowmem.memory.fallback import OomFallback
from lowmem.models.model import Served
from lowmem.networks.build import build_network, meta_network
from lowmem.networks.head import Head
from lowmem.postprocessing.restore import Block, region_for, restore, restored_box
from lowmem.postprocessing.stretching import Nearest, ResizedLogits, labels_of, largest_of
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.blending import Cell
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.sliding_window.window_plans import Index
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, Size, whole

T = TypeVar("T")
Blocks = Generator[Block, None, None]


def load_network(served: Served) -> torch.nn.Module:
    """On the CPU."""
    served.checkpoint.require_fit(meta_network(served.settings))  # before a mistyped size takes the memory
    network = build_network(served.settings)
    served.checkpoint.load_into(network)
    return network


def predict(
    scan: Entry,
    network: torch.nn.Module,
    settings: RunSettings,
    fallback: OomFallback,
    box: Box | None = None,
    clicks: Clicks = NO_CLICKS,
    memo: Memo | None = None,
) -> Blocks:
    """Blocks that cover the scan once, or only `box`. Those of a model that crops cover its crops, and may overlap.

    `box` and `clicks` are in RAS order. `memo` is for this very network and these settings. `largest_cc` applies
    here if the model `stretches_labels`. `network` may lie on any device. Close the generator to free the card early.
    """
    image = model_input(scan, settings, fallback)
    orientation, run = image.orientation, _Run(image, network, settings, fallback)
    with closing(
        run.blocks(box and orientation.box_from_ras(box), clicks.at(orientation.points_from_ras(clicks.voxels)), memo)
    ) as own:
        for block in (Block(orientation.box_to_ras(each.box), orientation.to_ras(each.classes)) for each in own):
            if (inside := cropped(block, box) if box else block).classes.size:
                yield inside


def model_input(scan: Entry, settings: RunSettings, fallback: OomFallback) -> ModelInput:
    return fallback.attempt(
        "while measuring intensities", lambda plan: ModelInput.of(scan, settings, plan.placement.work)
    )


@dataclass(frozen=True)
class _Run:
    """Its boxes, clicks and blocks have the model's order of axes."""

    image: ModelInput
    network: torch.nn.Module
    settings: RunSettings
    fallback: OomFallback

    def blocks(self, box: Box | None, clicks: Clicks, memo: Memo | None) -> Blocks:
        image, settings, grid = self.image, self.settings, self.image.grid
        if settings.is_cropped:
            return self._of_crops(clicks)
        if settings.resize:
            return self._of_resized_scan(Sight.of(image, settings, clicks))
        if settings.stretches_labels:
            nearest = Nearest.of(grid, whole(grid.shape), grid.shape)
            region = box and nearest.region_for(box, grid.shape)
            return self._stretched(Sight.of(image, settings, clicks, region), grid.shape, nearest)
        sight = Sight.of(image, settings, clicks, box and region_for(box, grid))
        return self._remembered(sight, memo) if memo and sight.windows.owned else self._restored(sight)

    def _restored(self, sight: Sight) -> Blocks:
        return self._results(sight, lambda cell, head: restore(cell, self.image.grid, sight.windows.window, head))

    def _remembered(self, sight: Sight, memo: Memo) -> Blocks:
        """A window that owns its cell gives the same block for as long as it holds the same clicks."""
        windows, missing = sight.windows, []

        def question(index: Index) -> str:
            return f"{windows.own(index)} {sight.clicks.within(windows.box(index)).distinct()}"

        for index in windows:
            if (classes := memo.recall(question(index))) is None:
                missing.append(index)
            else:
                yield Block(restored_box(windows.own(index), self.image.grid), classes)
        with closing(self._restored(replace(sight, windows=replace(windows, chosen=missing)))) as blocks:
            for index, block in zip(missing, blocks, strict=True):
                memo.keep(question(index), block.classes)
                yield block

    def _of_resized_scan(self, sight: Sight) -> Blocks:
        (shrunk,) = self._results(sight, lambda cell, head: ResizedLogits.of(cell, head, self.image.grid.scan_shape))
        yield from shrunk.blocks(self.fallback)

    def _of_crops(self, clicks: Clicks) -> Blocks:
        passes = list(crops(self.image, self.settings, clicks))
        for number, view, sight in with_progress(passes, len(passes), f"Crops of {self.image.scan.source.name}"):
            nearest = Nearest.of(self.image.grid, view.crop, view.shape, view.is_exact)
            with closing(self._stretched(sight, view.shape, nearest)) as blocks:
                yield from (Block(block.box, block.classes * np.uint8(number)) for block in blocks)

    def _stretched(self, sight: Sight, shape: Size, nearest: Nearest) -> Blocks:
        region = sight.windows.region
        with ExitStack() as stack:
            finish = partial(labels_of, region=region, window=sight.windows.window)
            blocks: Iterator[Block] = stack.enter_context(closing(self._results(sight, finish)))
            if self.settings.largest_cc:
                blocks = stack.enter_context(closing(largest_of(blocks, shape, region, self.image.scan.folder.parent)))
            for block in blocks:
                yield from nearest.stretch(block)

    def _results(self, sight: Sight, finish: Callable[[Cell, Head | None], T]) -> Generator[T, None, None]:
        scan = self.image.scan
        with closing(sight.stream(self._runner, finish).results(self.fallback, scan.folder.parent)) as results:
            yield from with_progress(results, len(sight.windows), f"Windows of {scan.source.name}")

    def _runner(self, placement: Placement) -> TorchPredictor:
        return TorchPredictor(self.network.eval(), placement, blended_head(self.settings), self.settings.classes)
