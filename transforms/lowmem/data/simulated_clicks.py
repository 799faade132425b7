"""A user's clicks, simulated: first inside an object, and then where the network is wrong."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from lowmem.data.batch import Batch
from lowmem.devices.placement import Placement
from lowmem.inference.planning import blended_head
from lowmem.postprocessing.restore import classes_of
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.settings.schema import TrainSettings
from lowmem.sliding_window.blending import Cell
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.volumes.geometry import whole

CORRECTED_SHARE = 0.5  # of the patches. The others teach what to do before there is anything to correct.
_MOST_CORRECTIONS = 5
_SEEN_AT_ONCE = 5  # voxels a side, over which a region's thickness is judged
_PREFERENCE = 6  # for thick parts, as a power
_CENTRE_JITTER = 0.02  # of the window


def first_clicks(is_object: np.ndarray, number: int, settings: TrainSettings, random: np.random.Generator) -> Clicks:
    """What a model that crops is given for a start. `number` is the object's class."""
    if settings.clicks == "object" or not is_object.any():
        voxels = _well_inside(is_object, 1, random)
        return Clicks(np.ones(len(voxels), int), voxels)
    centre = ndimage.center_of_mass(is_object) + random.normal(0, _CENTRE_JITTER, 3) * is_object.shape
    return Clicks(np.array([number]), np.clip(np.rint(centre), 0, np.array(is_object.shape) - 1).astype(int)[None])


@torch.no_grad()
def corrected(batch: Batch, network: torch.nn.Module, settings: TrainSettings, placement: Placement) -> Batch:
    """With further clicks on some patches, at the cost of a forward pass for each. `network` is left in eval mode."""
    if settings.clicks not in ("labels", "object"):
        return batch
    random, clicks = np.random.default_rng(batch.seed), list(batch.clicks)
    on_network = replace(placement, work=placement.network)
    runner = TorchPredictor(network.eval(), on_network, blended_head(settings), settings.classes)
    for n in np.flatnonzero(random.random(len(clicks)) < CORRECTED_SHARE):
        (output,) = runner(batch.part(slice(n, n + 1), placement, settings)[0]).float()
        found = classes_of(Cell(whole(settings.roi_size), output), settings.roi_size, runner.head).cpu().numpy()
        del output
        truth = batch.classes[n, 0].numpy()
        is_wrong = (found != truth) & (truth <= settings.classes - 1)  # nothing is wrong where the label is ignored
        voxels = _well_inside(is_wrong, random.integers(1, _MOST_CORRECTIONS + 1), random)
        clicks[n] += Clicks(truth[tuple(voxels.T)].astype(int), voxels)
    return replace(batch, clicks=tuple(clicks))


def _well_inside(region: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` of its voxels, as (N, 3). People click where a region is thick, and not on its specks."""
    if not len(places := np.flatnonzero(region)):
        return NO_CLICKS.voxels
    filled = ndimage.uniform_filter(region, _SEEN_AT_ONCE, np.float32, mode="nearest").ravel()[places]
    odds = filled.astype(float) ** _PREFERENCE
    chosen = random.choice(places, min(count, len(places)), replace=False, p=odds / odds.sum())
    return np.column_stack(np.unravel_index(chosen, region.shape))
