"""Draw a written mask over its scan."""

import tempfile
from pathlib import Path

import numpy as np

from lowmem.cache.store import Cache
from lowmem.inference.segment import Segmentation
from lowmem.reporting.overlays import Planes, central_voxel, draw
from lowmem.settings.schema import ResourceSettings
from lowmem.utils.atomic import atomic_write
from lowmem.volumes.files import open_label
from lowmem.volumes.names import split_name, structure_files


def preview_path(mask: Path) -> Path:
    """Return a path beside the mask's file or, for a folder with a file for each structure, within it."""
    return mask / "structures.preview.png" if mask.is_dir() else mask.with_name(f"{split_name(mask)[0]}.preview.png")


def write_preview(scan: Path, result: Segmentation, settings: ResourceSettings) -> Path:
    """Write a PNG of the mask. Its planes meet in the largest label, or in the middle if the mask is empty.

    Where labels overlap, the smaller one is shown.
    """
    names, only = list(result.labels), None
    if result.path.is_dir():
        only = names = [split_name(file)[0] for file in structure_files(result.path, names).values()]
    with Cache(settings.cache_dir, settings.cache_limit) as cache, tempfile.TemporaryDirectory() as folder:
        image, mask = cache.scan(scan), Cache(Path(folder)).label(result.path, only)
        largest = max(mask.voxel_counts, key=mask.voxel_counts.__getitem__, default=None)
        point = np.array(image.geometry.shape) // 2 if largest is None else central_voxel(mask.points(largest))
        sizes, values = mask.label_counts.segment_sizes(), list(result.labels.values())
        files = open_label(result.path, only).segment_names if only else {}
        classes = np.zeros(max(mask.voxel_counts, default=0) + 1, np.uint8)
        for code in mask.voxel_counts:
            segment = min(mask.label_counts.segments_of(code), key=sizes.__getitem__)
            classes[code] = 1 + (names.index(files[segment]) if only else values.index(segment[1]))
        views = [classes[view] for view in Planes.read(mask, point).views()]
        picture = draw(image, point, list(result.labels), views)
    with atomic_write(path := preview_path(result.path)) as file:
        file.write(picture)
    return path
