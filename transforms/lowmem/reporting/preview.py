"""Draw a written mask over its scan."""

import tempfile
from pathlib import Path

import numpy as np

from lowmem.cache.store import Cache
from lowmem.inference.segment import Segmentation
from lowmem.reporting.overlays import Planes, central_voxel, draw
from lowmem.settings.schema import ResourceSettings
from lowmem.utils.atomic import atomic_write
from lowmem.volumes.names import split_name


def preview_path(mask: Path) -> Path:
    return mask.with_name(f"{split_name(mask)[0]}.preview.png")


def write_preview(scan: Path, result: Segmentation, settings: ResourceSettings) -> Path:
    """Write a PNG beside the mask. Its planes meet in the largest label, or in the middle if the mask is empty."""
    with Cache(settings.cache_dir, settings.cache_limit) as cache, tempfile.TemporaryDirectory() as folder:
        image, mask = cache.scan(scan), Cache(Path(folder)).label(result.path)
        largest = max(mask.voxel_counts, key=mask.voxel_counts.__getitem__, default=None)
        point = np.array(image.geometry.shape) // 2 if largest is None else central_voxel(mask.points(largest))
        classes = np.zeros(max(result.labels.values()) + 1, np.uint8)
        classes[list(result.labels.values())] = range(1, len(result.labels) + 1)
        views = [classes[view] for view in Planes.read(mask, point).views()]
        picture = draw(image, point, list(result.labels), views)
    with atomic_write(path := preview_path(result.path)) as file:
        file.write(picture)
    return path
