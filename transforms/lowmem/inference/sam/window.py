"""Choose the range of a scan's values that SAM 2 sees as black to white."""

import numpy as np

from lowmem.inference.sam.prompts import SlicePrompts
from lowmem.models.training_ranges import is_in_hu
from lowmem.preprocessing.orientation import Reoriented
from lowmem.settings.sam import STOCK, WINDOWS
from lowmem.volumes.geometry import Box, intersection, whole

Window = tuple[float, float]

# Tissue gets the first window whose limit it lies below, in HU. So it is never shown as black.
_CT_LIMITS = {"lung": -150, "soft_tissue": 150, "contrast": 350, "bone": np.inf}
_CLICK_MM = 3.0  # The tissue at a click is the median within this distance.
_SURROUNDINGS_MM = 50.0


def choose_window(asked: str | Window, scan: Reoriented, prompts: SlicePrompts) -> Window:
    """Follow the setting `sam_window`. Only the box or the first click counts, so a correction keeps the window."""
    if isinstance(asked, tuple):
        return asked
    if asked != "auto":
        return (0.0, 255.0) if asked == STOCK else WINDOWS[asked]
    tissue, surroundings = (_values(scan, box) for box in _samples(scan, prompts))
    level = float(np.median(tissue))
    if is_in_hu(scan.entry.modality, scan.entry.ranges[0][0]):
        return WINDOWS[next(name for name, limit in _CT_LIMITS.items() if level < limit)]
    # Other modalities have no fixed scale. A small bright object must not be cut off with the brightest hundredth.
    low, high = np.percentile(surroundings, (1, 99)).tolist()
    low, high = min(low, level), max(high, level)
    return (low, high) if low < high else (float(surroundings.min()), float(surroundings.max()) + 1)


def _samples(scan: Reoriented, prompts: SlicePrompts) -> tuple[Box, Box]:
    """Return a part of one slice that lies in the object, and a part that holds it with what is around it."""
    if prompts.box:
        depth, *sides = prompts.box
        middle = depth[len(depth) // 2 :][:1]
        return (middle, *(side[len(side) // 4 : len(side) - len(side) // 4] for side in sides)), (middle, *sides)
    geometry = scan.orientation.geometry(scan.entry.geometry)

    def around(mm: float) -> Box:
        reach = [0, *np.ceil(mm / geometry.spacing_mm[1:]).astype(int).tolist()]
        spans = zip(prompts.inside[0].tolist(), reach, strict=True)
        return intersection(whole(geometry.shape), tuple(range(at - more, at + more + 1) for at, more in spans))

    return around(_CLICK_MM), around(_SURROUNDINGS_MM)


def _values(scan: Reoriented, box: Box) -> np.ndarray:
    return scan.read(box).astype(np.float32) * scan.slope + scan.intercept
