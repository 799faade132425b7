"""Predict the blocks of a cached scan's mask, for Run and for validation."""

from contextlib import closing

import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.devices.placement import Placement
from lowmem.inference.grids import Blocks
from lowmem.inference.input_modes import input_mode
from lowmem.inference.planning import torch_predictor
from lowmem.memory.fallback import OomFallback
from lowmem.models.model import Served
from lowmem.networks.build import build_network, meta_network
from lowmem.postprocessing.decoders import Decoder, argmax
from lowmem.postprocessing.restore import Block
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.loop import SlidingWindow
from lowmem.sliding_window.predictors import AirSkippingPredictor, Predictor
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box


def load_network(served: Served) -> torch.nn.Module:
    """Build the network on the CPU, and load the served weights into it."""
    served.checkpoint.require_fit(meta_network(served.settings))  # A mistyped size must not get to take the memory.
    network = build_network(served.settings, served.settings.seed)  # It may draw tensors that are no weights.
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
    decoder: Decoder = argmax,
) -> Blocks:
    """Yield blocks that cover the scan once, or only `box`. A model that crops covers its crops, which may overlap.

    `box`, `clicks` and the blocks are in RAS order. `memo` must be for this very network and these settings, and
    `network` may lie on any device. Close the generator to free the GPU early.
    """
    mode, image = input_mode(settings), model_input(scan, settings, fallback)
    orientation, air_level = image.orientation, mode.air_level(image)

    def make_predictor(placement: Placement) -> Predictor:
        predictor = torch_predictor(network, settings, placement)
        return predictor if air_level is None else AirSkippingPredictor(predictor, air_level)

    name = scan.source.name
    loop = SlidingWindow(make_predictor, fallback, scan.folder.parent, settings.workers, f"Patches of {name}")
    clicks = clicks.at(orientation.points_from_ras(clicks.voxels))
    grids = mode.grids(image, clicks, box and orientation.box_from_ras(box), memo)
    for grid in with_progress(grids, len(grids), f"Crops of {name}") if len(grids) > 1 else grids:
        with closing(grid.blocks(loop, decoder)) as blocks:
            for block in blocks:
                in_ras = Block(orientation.box_to_ras(block.box), orientation.to_ras(block.classes))
                if (wanted := in_ras.cropped(box) if box else in_ras).classes.size:
                    yield wanted


def model_input(scan: Entry, settings: RunSettings, fallback: OomFallback) -> ModelInput:
    """Measure the scan's intensities on the device that the plan allows, unless they are cached."""
    return fallback.attempt(
        "while measuring intensities", lambda plan: ModelInput.of(scan, settings, plan.placement.work)
    )
