"""Whether a model can take a scan, from its header alone."""

import math
from pathlib import Path

import numpy as np

from lowmem.errors import LowmemError
from lowmem.preprocessing.grid import checked_shape, layout_of
from lowmem.settings.layers import as_text
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.fast import overlap_of
from lowmem.sliding_window.window_plans import window_starts
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume

MOST_WINDOWS = 2**23
_FINEST_RATIO = 100  # scan voxels to one of the model's, along every axis


def check_scan(scan: Volume, settings: RunSettings) -> None:
    if scan.channels != settings.channels:
        raise LowmemError(
            f"{scan.path} has {scan.channels} channel(s), and the model takes {settings.channels}. "
            f"Use a scan with {settings.channels}, or train a model with network.in_channels={scan.channels}."
        )
    check_grid(scan.path, scan.geometry, settings)


def check_grid(path: Path, file: Geometry, settings: RunSettings) -> None:
    geometry, spacing = layout_of(file, settings)
    shape = checked_shape(path, geometry, spacing)
    if np.min(spacing / geometry.spacing_mm) > _FINEST_RATIO:
        raise LowmemError(
            f"{path} has {geometry}, over {_FINEST_RATIO} times finer than the model's spacing of "
            f"{as_text(settings.spacing)} mm. Check the units in its header, and the setting 'spacing'."
        )
    if settings.is_resized:
        return
    if settings.blending == "none" and min(settings.roi_size) == 1:
        raise LowmemError("Windows that are one voxel thick need blending. Set blending=constant.")
    windows = math.prod(
        len(window_starts(*along, overlap_of(settings))) for along in zip(shape, settings.roi_size, strict=True)
    )
    if windows > MOST_WINDOWS:
        raise LowmemError(
            f"{path} would take {windows:,} windows, which is past the limit of {MOST_WINDOWS:,}. "
            "Check the spacing in its header, raise 'roi_size' or lower 'overlap'."
        )
