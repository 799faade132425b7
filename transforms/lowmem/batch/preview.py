"""Draw a mask over its scan."""

import io
from pathlib import Path

from PIL import Image

from lowmem.postprocessing.summary import MaskSummary
from lowmem.reporting.overlays import Planes, draw_planes, labels_in
from lowmem.volumes.names import split_name

_JPEG_QUALITY = 80


def preview_path(mask: Path) -> Path:
    """Return a path beside the mask's file or, for a folder with a file for each structure, within it."""
    return mask / "structures.preview.png" if mask.is_dir() else mask.with_name(f"{split_name(mask)[0]}.preview.png")


def draw_preview(summary: MaskSummary) -> tuple[bytes, dict[str, int]]:
    """Return a PNG and its legend. The planes meet in the largest label, or in the middle if the mask is empty."""
    sizes = [0, *(structure.voxels for structure in summary.statistics())]
    point = summary.thumbnail.middle_of(sizes.index(max(sizes)))
    views = Planes.read(summary.thumbnail, point).views()
    return draw_planes(summary.scan, point, views), labels_in(views, summary.names)


def as_jpeg(png: bytes) -> bytes:
    """Make a preview small enough that a thousand fit in one page."""
    file = io.BytesIO()
    Image.open(io.BytesIO(png)).save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()
