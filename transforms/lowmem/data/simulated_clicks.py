"""Simulate a user's clicks: first inside an object, and then where the network is wrong."""

from dataclasses import replace
from functools import singledispatch

import numpy as np
import torch
from scipy import ndimage

from lowmem.data.batch import Batch
from lowmem.devices.placement import Placement
from lowmem.inference.input_modes import CentreCrops, Crops, InputMode
from lowmem.inference.planning import torch_predictor
from lowmem.postprocessing.restore import decode
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.settings.schema import TrainSettings
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import whole

CORRECTED_SHARE = 0.5  # The other patches teach what to do before there is anything to correct.
_MOST_CORRECTIONS = 5
_SEEN_AT_ONCE = 5  # A region's thickness is judged over a cube with this many voxels a side.
_PREFERENCE = 6  # The odds of a click grow with this power of the thickness.
_CENTRE_JITTER = 0.02  # This is a share of the patch.


@singledispatch
def first_clicks(mode: InputMode, classes: np.ndarray, number: int, random: np.random.Generator) -> Clicks:
    """Draw the clicks that a patch with these (R, A, S) classes starts with. A crop's object has class `number`."""
    return NO_CLICKS


@first_clicks.register
def _inside_object(mode: Crops, classes: np.ndarray, number: int, random: np.random.Generator) -> Clicks:
    voxels = _well_inside(classes == 1, 1, random)
    return Clicks(np.ones(len(voxels), int), voxels)


@first_clicks.register
def _near_centre(mode: CentreCrops, classes: np.ndarray, number: int, random: np.random.Generator) -> Clicks:
    if not (is_object := classes == 1).any():
        return NO_CLICKS
    centre = ndimage.center_of_mass(is_object) + random.normal(0, _CENTRE_JITTER, 3) * is_object.shape
    return Clicks(np.array([number]), np.clip(np.rint(centre), 0, np.array(is_object.shape) - 1).astype(int)[None])


@torch.no_grad()
def corrected(batch: Batch, network: torch.nn.Module, settings: TrainSettings, placement: Placement) -> Batch:
    """Add corrective clicks to some patches, at a forward pass each. `network` is left in eval mode."""
    if settings.clicks not in ("labels", "object"):
        return batch
    random, clicks = np.random.default_rng(batch.seed), list(batch.clicks)
    predictor = torch_predictor(network, settings, replace(placement, work=placement.network))
    for n in np.flatnonzero(random.random(len(clicks)) < CORRECTED_SHARE):
        (output,) = predictor(batch.part(slice(n, n + 1), placement, settings)[0]).float()
        found = decode(Cell(whole(settings.roi_size), output, predictor.head), settings.roi_size).cpu().numpy()
        del output
        truth = batch.classes[n, 0].numpy()
        is_wrong = (found != truth) & (truth <= settings.classes - 1)  # Nothing is wrong where the label is ignored.
        voxels = _well_inside(is_wrong, random.integers(1, _MOST_CORRECTIONS + 1), random)
        clicks[n] += Clicks(truth[tuple(voxels.T)].astype(int), voxels)
    return replace(batch, clicks=tuple(clicks))


def _well_inside(region: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Draw up to `count` (N, 3) voxels of a mask. People click where a region is thick, and not on its specks."""
    if not len(places := np.flatnonzero(region)):
        return NO_CLICKS.voxels
    filled = ndimage.uniform_filter(region, _SEEN_AT_ONCE, np.float32, mode="nearest").ravel()[places]
    odds = filled.astype(float) ** _PREFERENCE
    chosen = random.choice(places, min(count, len(places)), replace=False, p=odds / odds.sum())
    return np.column_stack(np.unravel_index(chosen, region.shape))
