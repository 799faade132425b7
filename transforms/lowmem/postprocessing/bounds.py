"""Find the bounding box of a mask that comes piece by piece."""

import numpy as np

from lowmem.volumes.geometry import Box, Size


class Bounds:
    """It keeps, along each axis of a volume of `shape`, the planes in which the mask has a voxel."""

    def __init__(self, shape: Size) -> None:
        self.voxels = 0  # A voxel that is in two pieces counts twice.
        self._is_used = [np.zeros(size, bool) for size in shape]

    def add(self, box: Box, mask: np.ndarray) -> None:
        """Take the piece of the mask that lies in `box`. Every value but 0 counts."""
        if voxels := int(np.count_nonzero(mask)):
            self.voxels += voxels
            for axis, (planes, span) in enumerate(zip(self._is_used, box, strict=True)):
                planes[span.start : span.stop] |= mask.any(axis=tuple({0, 1, 2} - {axis}))

    def box(self) -> Box | None:
        """Return the bounding box, or None if the mask is empty."""
        places = [np.flatnonzero(planes).tolist() for planes in self._is_used]
        return tuple(range(used[0], used[-1] + 1) for used in places) if self.voxels else None
