"""Refuse a scan that a model cannot take, from its header alone."""

import numpy as np

from lowmem.errors import LowmemError
from lowmem.inference.input_modes import input_mode
from lowmem.preprocessing.grid import checked_shape, oriented_scan
from lowmem.preprocessing.zoom import zoom_factors
from lowmem.settings.layers import as_text
from lowmem.settings.schema import RunSettings
from lowmem.volumes.volume import Volume

MOST_WINDOWS = 2**23
_FINEST_RATIO = 100  # A scan may have this many voxels to one of the model's, along every axis.


def check_scan(scan: Volume, settings: RunSettings) -> None:
    if scan.channels != settings.channels:
        raise LowmemError(
            f"{scan.path} has {scan.channels} channel(s), and the model takes {settings.channels}. "
            f"Use a scan with {settings.channels}, or train a model with network.in_channels={scan.channels}."
        )
    geometry, spacing = oriented_scan(scan.geometry, settings)
    shape = checked_shape(scan.path, geometry, spacing)
    if any(settings.zoom):
        in_ras = scan.geometry.in_ras_order()
        checked_shape(scan.path, in_ras, (in_ras.spacing_mm / zoom_factors(in_ras.spacing_mm, settings.zoom)).tolist())
    if np.min(spacing / geometry.spacing_mm) > _FINEST_RATIO:
        raise LowmemError(
            f"{scan.path} has {geometry}, over {_FINEST_RATIO} times finer than the model's spacing of "
            f"{as_text(settings.spacing)} mm. Check the units in its header, and the setting 'spacing'."
        )
    if (windows := len(input_mode(settings).windows(shape))) > MOST_WINDOWS:
        raise LowmemError(
            f"{scan.path} would take {windows:,} patches, which is past the limit of {MOST_WINDOWS:,}. "
            "Check the spacing in its header, raise 'roi_size' or lower 'overlap'."
        )
