"""From a cached scan to blocks of its mask, for Run and for validation."""

from collections.abc import Callable, Generator
from contextlib import closing

import torch
from monai.data.utils import compute_importance_map

from lowmem.cache.entry import Entry
from lowmem.inference.planning import blended_head
from lowmem.inference.restore import Block, region_for, restore
from lowmem.inference.roi import cropped
from lowmem.inference.runner import Runner
from lowmem.inference.shortcuts import air_level, overlap_of
from lowmem.inference.stream import Stream
from lowmem.inference.windows import WindowPlan
from lowmem.memory.ladder import Ladder
from lowmem.models.model import Served
from lowmem.models.network import build_network
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.transforms.grid import ModelGrid
from lowmem.transforms.model_input import ModelInput
from lowmem.volumes.geometry import Box


def load_network(served: Served) -> torch.nn.Module:
    """On the CPU."""
    network = build_network(served.settings)
    served.checkpoint.load_into(network)
    return network


def predict(
    scan: Entry, network: torch.nn.Module, settings: Settings, ladder: Ladder, box: Box | None = None
) -> Generator[Block, None, None]:
    """Blocks that cover the scan once, or only `box`.

    `network` may lie on any device. Close the generator to free the card early.
    """
    image = model_input(scan, settings, ladder)
    windows = _windows(image.grid, settings, box)
    stream = Stream(
        windows,
        weights=compute_importance_map(windows.window, settings.blending),
        read=window_reader(image, settings),
        runner=lambda placement: Runner(network.eval(), placement, blended_head(settings), settings.classes),
        finish=lambda cell, head: restore(cell, image.grid, windows.window, head),
        workers=settings.workers,
        air_level=air_level(image, settings),
    )
    with closing(stream.results(ladder, scan.folder.parent)) as blocks:
        for block in with_progress(blocks, len(windows), f"Windows of {scan.source.name}"):
            if (inside := cropped(block, box) if box else block).classes.size:
                yield inside


def model_input(scan: Entry, settings: Settings, ladder: Ladder) -> ModelInput:
    return ladder.attempt(
        "while measuring intensities", lambda plan: ModelInput.of(scan, settings, plan.placement.work)
    )


def window_reader(image: ModelInput, settings: Settings) -> Callable[[Box, torch.device], torch.Tensor]:
    return image.read_with_zeros if settings.padding == "zero" else image.read


def _windows(grid: ModelGrid, settings: Settings, box: Box | None) -> WindowPlan:
    if box and settings.speed == "fast":
        return WindowPlan.around(region_for(box, grid), grid.shape, settings.roi_size, overlap_of(settings))
    windows = WindowPlan.over(grid.shape, settings.roi_size, overlap_of(settings))
    return windows.within(region_for(box, grid)) if box else windows
