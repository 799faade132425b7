"""Choose the crops in which SAM 2 may be shown the object, since a small one is lost in a whole slice."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from lowmem.cache.entry import Entry
from lowmem.inference.sam.choice import choose_mask
from lowmem.inference.sam.predictor import SamPredictor
from lowmem.inference.sam.prompts import SlicePrompts
from lowmem.inference.sam.view import WIDEST_MM, View
from lowmem.inference.sam.window import choose_window
from lowmem.models.sam import SamModel
from lowmem.preprocessing.clicks import Clicks
from lowmem.preprocessing.orientation import Reoriented
from lowmem.settings.sam import STOCK

# A crop is so many times as wide as a box, or as what a click finds in a whole slice, which may be the object's tip.
_AROUND_BOX, _AROUND_FLAT_BOX, _AROUND_CLICK = 1.5, 2.0, 4.0
_LARGE_PIXELS = 100  # An object of this width in the image of a whole slice gains nothing from a crop.
_FEWEST_VOXELS = 32  # A crop has at least so many along each side.
_FEWEST_STEPS = 16  # So many slices of an object are seen, if it has them.


def crops(scan: Entry, prompts: SlicePrompts, model: SamModel, predictor: SamPredictor) -> tuple[list[View], float]:
    """List the views to try, each twice as wide as the one before, and guess the object's width in mm.

    Both follow from the box or the first click alone. So a correction finds the features of its slices in the cache.
    """
    settings, slices = model.run_settings(), Reoriented(scan, prompts.orientation)
    plane = tuple(map(range, prompts.orientation.geometry(scan.geometry).shape[1:]))
    whole = View(slices, plane, choose_window(settings.sam_window, slices, prompts), model.image_size)
    if settings.sam_window == STOCK:
        resampling = Image.Resampling.BICUBIC if model.is_3d else Image.Resampling.BILINEAR
        return [replace(whole, resampling=resampling, is_jpeg=model.is_3d, is_stock=True)], whole.side_mm
    if prompts.box:
        centre, width_mm = _measured(np.array([(span[0], span[-1]) for span in prompts.box[1:]]).T, whole)
        widest = whole.around(centre, max(_AROUND_BOX * width_mm, WIDEST_MM))
        margin = _AROUND_BOX if prompts.has_depth else _AROUND_FLAT_BOX
    else:
        widest, margin = whole.around(prompts.inside[0, 1:], WIDEST_MM), _AROUND_CLICK
        find = partial(_at_click, prompts.inside[0], widest, predictor)
        centre, width_mm = _measured(predictor.kept(widest, f"click {prompts.inside[0]}", find), whole)
    # In a box with a depth, a crop also keeps the neighbours out of sight, into which SAM 2 would stray.
    is_wanted = (model.is_3d and prompts.has_depth) or width_mm / widest.side_mm * widest.size < _LARGE_PIXELS
    narrower = _narrower(widest, centre, margin * width_mm) if settings.sam_crop and is_wanted else ()
    return [*(view for view in narrower if view.holds(prompts.inside)), widest], width_mm


def slice_step(view: View, prompts: SlicePrompts, width_mm: float, step_mm: float) -> int:
    """Return how many slices lie from one that SAM 2 sees to the next. A small object gets smaller steps."""
    mm = view.geometry.spacing_mm[0]
    depth = len(prompts.box[0]) if prompts.box and prompts.has_depth else width_mm / mm
    return max(int(min(step_mm / mm + 1e-3, depth / _FEWEST_STEPS)), 1)


def _at_click(click: np.ndarray, view: View, predictor: SamPredictor) -> np.ndarray:
    """Return the rows and columns of the voxels that a click finds in its slice."""
    index, points = int(click[0]), view.points(Clicks(np.ones(1, int), click[None]), None)
    frame = predictor.decode(view, index, points, choose=partial(choose_mask, view.image(index)))
    return np.concatenate([np.argwhere(view.mask(frame.logits)) + [span.start for span in view.shown], [click[1:]]])


def _measured(voxels: np.ndarray, view: View) -> tuple[np.ndarray, float]:
    """Return the centre of the bounds of these rows and columns, and their longer side in mm."""
    starts, stops = voxels.min(axis=0), voxels.max(axis=0) + 1
    return (starts + stops) / 2, float(max((stops - starts) * view.geometry.spacing_mm[1:]))


def _narrower(widest: View, centre: np.ndarray, side_mm: float) -> Iterator[View]:
    side_mm = max(side_mm, _FEWEST_VOXELS * widest.geometry.spacing_mm[1:].min())
    while side_mm < 0.8 * widest.side_mm:  # One that is nearly as wide would gain nothing.
        yield widest.around(centre, side_mm)
        side_mm *= 2
