"""Find the box around the patient in a CT, without the air and the table."""

import numpy as np
from scipy import ndimage

from lowmem.cache.arrays import BLOCK
from lowmem.cache.entry import Entry
from lowmem.inference.roi import grown
from lowmem.postprocessing.bounds import Bounds
from lowmem.volumes.geometry import Box, spans, whole
from lowmem.volumes.limits import slices_at_once

_SOLID_HU = -500  # Fat lies far above this, and the foam of a mattress far below.
_STEP_MM = 3.0  # The scan is sampled about this finely.
_THICK_MM = 11.0  # A finger is thicker than this, and the shell of a table is thinner.
_REACH_MM = 30.0  # What is thinner, such as an ear, is followed this far from what is thick.
_NARROWEST_MM = 300.0  # A narrower field of view may end within a lung, which would then pass for the air outside.


def body_box(scan: Entry) -> Box:
    """Return a box in RAS order that holds all of the patient, with every limb. In doubt, it is the whole scan."""
    geometry = scan.geometry
    if (geometry.spacing_mm * geometry.shape)[:2].min() < _NARROWEST_MM:
        return whole(geometry.shape)
    ends = scan.load_or_compute(f"patient {_SOLID_HU} {_STEP_MM} {_THICK_MM} {_REACH_MM}", lambda: _ends(scan))
    if not ends:
        return whole(geometry.shape)
    # The skin may lie between two samples. A wider margin would only fill the outer windows with air. But what is thin
    # has been followed only within each slab.
    box = tuple(range(*pair) for pair in ends)
    return (*grown(box, _STEP_MM, geometry)[:2], grown(box, _REACH_MM, geometry)[2])


def _ends(scan: Entry) -> list[list[int]]:
    """Return the body's start and stop along each axis, or nothing if there is none. One axial slab is held."""
    shape, spacing_mm = scan.geometry.shape, scan.geometry.spacing_mm
    steps = np.maximum(_STEP_MM // spacing_mm[:2], 1).astype(int)
    step_mm = steps * spacing_mm[:2]
    thick = np.maximum(np.rint(_THICK_MM / step_mm), 1).astype(int)
    sampled = whole((*(-(-np.array(shape[:2]) // steps)), shape[2]))
    bounds = Bounds(tuple(map(len, sampled)))
    for slab in spans(shape[2], slices_at_once(shape, BLOCK)):
        stored = scan.read((*whole(shape[:2]), slab))[:: steps[0], :: steps[1]]
        is_solid = stored * np.float32(scan.slope) + np.float32(scan.intercept) > _SOLID_HU
        is_thick = ndimage.minimum_filter(is_solid, (*thick, 1), mode="constant").any(axis=2)
        reach = round(_REACH_MM / step_mm.min())
        outline = ndimage.binary_dilation(is_thick, iterations=max(reach, 1), mask=is_solid.any(axis=2))
        bounds.add((*sampled[:2], slab), is_solid & outline[..., None])
        bounds.add((*sampled[:2], slab[:1]), _cut_off_sides(is_thick, step_mm)[..., None])
    along = zip(bounds.box() or (), [*steps.tolist(), 1], strict=False)
    return [[span.start * step, span[-1] * step + 1] for span, step in along]


def _cut_off_sides(is_thick: np.ndarray, step_mm: np.ndarray) -> np.ndarray:
    """Mark the slice's edges where the patient reaches the rim of a round field of view, since a lung may lie open."""
    places, middle = np.argwhere(is_thick), (np.array(is_thick.shape) - 1) / 2
    radii = (places - middle) / (middle - _THICK_MM / step_mm)
    is_at_rim, edges = np.square(radii).sum(axis=1) >= 1, np.zeros_like(is_thick)
    for axis in range(2):
        outer = places[is_at_rim & (abs(radii[:, axis]) > 0.5)]
        outer[:, axis] = np.where(outer[:, axis] < middle[axis], 0, -1)
        edges[tuple(outer.T)] = True
    return edges
