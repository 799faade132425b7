"""Read and enlarge the box (region of interest) to which a Run can be kept."""

from collections.abc import Sequence

import numpy as np

from lowmem.errors import LowmemError
from lowmem.preprocessing.orientation import Orientation
from lowmem.volumes.geometry import Box, Geometry
from lowmem.volumes.volume import Volume


def roi_box(roi: Sequence[float], scan: Volume, may_be_flat: bool = False) -> Box:
    """Turn `[i0, i1, j0, j1, k0, k1]` into the box of the scan's voxels that it holds, in RAS order.

    As in MONAI Label, a pair may descend, and its larger index is the first that lies outside.
    If the box `may_be_flat`, one pair may be the same index twice, which names that slice.
    """
    shape = scan.geometry.shape
    try:
        pairs = np.array(roi, float)
    except (TypeError, ValueError, OverflowError):
        pairs = np.zeros(0)
    if pairs.shape != (6,) or not np.isfinite(pairs).all():
        raise LowmemError(f"roi cannot be {roi!r}: give six voxel indices, as in [i0, i1, j0, j1, k0, k1].")
    pairs = np.rint(np.sort(pairs.reshape(3, 2)))
    if may_be_flat and (is_flat := pairs[:, 0] == pairs[:, 1]).sum() == 1:
        pairs[is_flat, 1] += 1
    starts, stops = np.clip(pairs.T, 0, shape).astype(int)
    if (starts == stops).any():
        raise LowmemError(
            f"The roi {list(roi)} holds no voxel of {scan.path}. "
            f"Give pairs of different indices within {[bound for size in shape for bound in (0, size)]}."
        )
    return Orientation.of(scan.geometry, "file").box_to_ras(tuple(map(range, starts.tolist(), stops.tolist())))


def grown(box: Box, mm: float, scan: Geometry) -> Box:
    """Add a margin of `mm` to every side, as far as the scan reaches."""
    margins = np.ceil(mm / scan.spacing_mm).astype(int).tolist()
    return tuple(
        range(max(span.start - margin, 0), min(span.stop + margin, size))
        for span, margin, size in zip(box, margins, scan.shape, strict=True)
    )
