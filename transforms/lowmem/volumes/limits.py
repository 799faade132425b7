"""Limit the size of the volumes that are read. A header past these limits is more likely damaged than true."""

import math
from collections.abc import Sequence
from pathlib import Path

from lowmem.errors import LowmemError

LONGEST_SIDE = 2**16
LARGEST_SLICE = 2**25  # voxels: a little over 5,792²
MOST_VOXELS = 2**36  # 13 times a 1024×1024×5000 scan
MOST_CHANNELS = 256
_LARGEST_SLICE_WITH_CHANNELS = 2**28
LONGEST_HEADER = 2**22  # bytes


def check_size(path: Path, shape: Sequence[int], channels: int) -> None:
    stated = f"The header of {path} states {'x'.join(map(str, shape))} voxels"
    stated += f" in {channels} channels" if channels != 1 else ""
    if min(*shape, channels) < 1:
        raise LowmemError(f"{stated}, so it is empty or damaged. Export it again.")
    for found, limit, what in [
        (max(shape), LONGEST_SIDE, "voxels along an axis"),
        (shape[0] * shape[1], LARGEST_SLICE, "voxels in a slice"),
        (math.prod(shape), MOST_VOXELS, "voxels"),
        (channels, MOST_CHANNELS, "channels"),
        (shape[0] * shape[1] * channels, _LARGEST_SLICE_WITH_CHANNELS, "values in a slice"),
    ]:
        if found > limit:
            raise LowmemError(f"{stated}, which is past the limit of {limit:,} {what}. Export it again, or crop it.")


def slices_at_once(shape: Sequence[int], wanted: int) -> int:
    """Return `wanted`, or fewer where slices are larger than 1024², so that a slab's memory has a ceiling."""
    return min(max(wanted * 2**20 // (shape[0] * shape[1]), 1), wanted)
