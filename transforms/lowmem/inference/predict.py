"""Predict the blocks of a cached scan's mask, for Run and for validation."""

from collections.abc import Callable
from contextlib import closing

import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.devices.placement import Placement
from lowmem.inference.decoding import decoder_for
from lowmem.inference.grids import Blocks
from lowmem.inference.input_modes import input_mode
from lowmem.inference.planning import run_predictor
from lowmem.memory.fallback import OomFallback
from lowmem.postprocessing.decoders import Decoder
from lowmem.postprocessing.nearest import NearestVoxels, background_around
from lowmem.postprocessing.restore import Block
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.loop import SlidingWindow
from lowmem.sliding_window.predictors import AirSkippingPredictor, Predictor
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, intersection, whole


def predict(
    scan: Entry,
    network: torch.nn.Module,
    settings: RunSettings,
    fallback: OomFallback,
    box: Box | None = None,
    clicks: Clicks = NO_CLICKS,
    memo: Memo | None = None,
    crop: Box | None = None,
    previous: Entry | None = None,
    decoder: Decoder | None = None,
    on_window: Callable[[float], None] = lambda _: None,
) -> Blocks:
    """Yield blocks that cover the scan once, or only `box`. A model that crops covers its crops, which may overlap.

    `box`, `clicks` and the blocks are in RAS order. `memo` must be for this very network and these settings, and
    `network` may lie on any device. `ModelInput.of` explains `crop` and `previous`, and `SlidingWindow`
    `on_window`. Close the generator to free the GPU early.
    """
    mode, image = input_mode(settings), model_input(scan, settings, fallback, crop, previous)
    orientation, air_level = image.view.orientation, mode.air_level(image)

    def make_predictor(placement: Placement) -> Predictor:
        predictor = run_predictor(network, settings, placement, scan.folder.parent)
        return predictor if air_level is None else AirSkippingPredictor(predictor, air_level)

    name = scan.source.name
    loop = SlidingWindow(
        make_predictor, fallback, scan.folder.parent, settings.workers, f"Patches of {name}", on_window
    )
    clicks = clicks.at(orientation.points_from_ras(clicks.voxels))

    def on_view(part: Box | None) -> Blocks:
        grids = mode.grids(image, clicks, part and orientation.box_from_ras(part), memo)
        for grid in with_progress(grids, len(grids), f"Crops of {name}") if len(grids) > 1 else grids:
            with closing(grid.blocks(loop, decoder or decoder_for(settings))) as blocks:
                for block in blocks:
                    yield Block(orientation.box_to_ras(block.box), orientation.to_ras(block.classes))

    scan_box, nearest = whole(scan.geometry.shape), NearestVoxels(*image.view.nearest_voxels())
    inside = intersection(intersection(box or scan_box, nearest.box), mode.needed_box(scan))
    background = background_around(inside, box or scan_box)
    if all(inside):
        with closing(on_view(None if inside == nearest.box and not box else nearest.sources_of(inside))) as blocks:
            for block in blocks:
                # A view that is cropped or zoomed has a grid of its own.
                for on_scan in [block] if image.view.is_whole_scan else nearest.to_scan(block):
                    if (wanted := on_scan.cropped(inside)).classes.size:
                        yield wanted
                        # Slabs would wait for the background. But a caller that takes one block must see a network run.
                        yield from background
    yield from background


def model_input(
    scan: Entry, settings: RunSettings, fallback: OomFallback, crop: Box | None = None, previous: Entry | None = None
) -> ModelInput:
    """Measure the scan's intensities on the device that the plan allows, unless they are cached."""
    return fallback.attempt(
        "while measuring intensities", lambda plan: ModelInput.of(scan, settings, plan.placement.work, crop, previous)
    )
