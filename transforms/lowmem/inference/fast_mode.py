"""Say where `speed=fast` lays its windows, how it weighs them, and which it skips. All of this can change the mask."""

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.inference.body import body_box
from lowmem.inference.roi import grown
from lowmem.postprocessing.bounds import Bounds
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.schema import RunSettings
from lowmem.volumes.geometry import Box, Geometry, Size, intersection, whole

_FAST_OVERLAP = 0.125
_AIR_HU = -800  # This lies above the noise of air, and below the vessels of a lung.
_LOWEST_OF_A_CT = -900
_LEAST_FOUND_ML = 30  # A coarse model that has found less of a part may have missed the rest.


def effective_overlap(settings: RunSettings) -> float:
    return min(settings.overlap, _FAST_OVERLAP) if settings.speed == "fast" else settings.overlap


def broad_weights(window: Size) -> torch.Tensor:
    """Return (R, A, S) weights that are nearly flat but for the window's rim.

    Under a narrow Gaussian, one window all but decides each voxel of a small overlap. With these weights both count,
    which evens out their errors. `benchmarks.fast_mode` measures the cost that is left.
    """
    first, second, third = (torch.sin((torch.arange(size) + 0.5) * torch.pi / size).sqrt() for size in window)
    return first[:, None, None] * second[:, None] * third


def needed_box(scan: Entry, settings: RunSettings) -> Box:
    """Return the box, in RAS order, outside of which the mask is taken to be background."""
    return body_box(scan) if _skips_air(scan, settings) else whole(scan.geometry.shape)


def air_level(image: ModelInput, settings: RunSettings) -> float | None:
    """Return the densest air as the network sees it, or None if no window may be skipped."""
    if not _skips_air(image.scan, settings):
        return None
    (steps,) = image.intensities
    return steps.rescale(steps.standardise(torch.tensor(float(_AIR_HU)))).item()


def part_box(own: Bounds, of_all_parts: Bounds, margin_mm: float, scan: Geometry, settings: RunSettings) -> Box | None:
    """Return the box for a part of whose structures a coarse model has found `own`, or None for the whole scan.

    A coarse model misses small structures, and these must still lie in the box. So it keeps all slices, reaches as far
    to the patient's left as to the right, and is as wide as one window where that costs nothing.
    """
    found, trunk = own.box(), of_all_parts.box()
    if not (found and trunk) or own.voxels * scan.spacing_mm.prod() < 1000 * _LEAST_FOUND_ML:
        return None
    twice_the_middle = trunk[0].start + trunk[0].stop
    start = min(found[0].start, twice_the_middle - found[0].stop)
    box = grown((range(start, twice_the_middle - start), *found[1:]), margin_mm, scan)
    # Restoring takes a few planes around the box, which must fit into the window too.
    window_mm = min((size - 5) * mm for size, mm in zip(settings.roi_size, settings.spacing, strict=True))
    more = np.maximum(window_mm / scan.spacing_mm - [len(span) for span in box], 0).astype(int) // 2
    widened = (range(span.start - by, span.stop + by) for span, by in zip(box[:2], more.tolist(), strict=False))
    return intersection(whole(scan.shape), (*widened, range(scan.shape[2])))


def _skips_air(scan: Entry, settings: RunSettings) -> bool:
    """Only a CT tells air by its value. A click may ask for a label anywhere."""
    is_mr = "MR" in (settings.modality, scan.modality)
    is_ct = not is_mr and [low < _LOWEST_OF_A_CT for low, _ in scan.ranges] == [True]
    return settings.speed == "fast" and is_ct and not settings.click_channels
