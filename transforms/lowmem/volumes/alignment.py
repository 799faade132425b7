"""Tell from their headers whether a label file lies on the grid of its scan."""

import itertools

import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import LPS_TO_RAS
from lowmem.volumes.volume import Volume


def shares_grid(label: Volume, scan: Volume) -> bool:
    """Return True if their voxels pair off in RAS order, or False if the label needs resampling. Refuse a stray one."""
    pairs = itertools.product((scan.geometry, scan.slicer_geometry), (label.geometry, label.slicer_geometry))
    for grid, other in pairs:
        # Slicer squares the axes when it saves the label of a tilted scan as NIfTI, and leaves the voxels as they are.
        if grid.in_ras_order().coincides_with(other.in_ras_order()) or grid.is_tilted_form_of(other):
            return True
    grids = f"{label.path} ({label.slicer_geometry}) and its scan {scan.path} ({scan.slicer_geometry})"
    advice = "Export the label with the scan as its reference volume."
    if not label.slicer_geometry.overlaps(scan.slicer_geometry):
        raise LowmemError(f"The label does not overlap its scan: {grids} lie apart. {advice}")
    is_blank = any(np.allclose(label.slicer_geometry.voxel_to_world, blank) for blank in (np.eye(4), LPS_TO_RAS))
    if is_blank and label.geometry.shape == scan.geometry.shape:
        raise LowmemError(f"{grids} have the same shape, but the label has lost its spacing and position. {advice}")
    return False
