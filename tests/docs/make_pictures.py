"""Follow the tutorial, and save what the product draws in docs/pictures: `python -m tests.docs.make_pictures`."""

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from lowmem.cache.store import Cache
from lowmem.reporting.overlays import Planes, central_voxel, draw
from tests.docs.pages import DOCS
from tests.docs.tutorial import Reader

PICTURES = DOCS / "pictures"
_WIDTH, _HEIGHT, _TITLE = 470, 222, 30  # of one of the report's charts, in pixels


def save_scan_and_label(folder, names):
    """Draw a training phantom as `--preview` would, with and without its label."""
    with Cache(folder / "cache") as cache:
        scan = cache.scan(folder / "practice/scans/phantom_000.nii.gz")
        label = cache.label(folder / "practice/scans/labels/final/phantom_000.nii.gz")
        point = central_voxel(label.points(1))
        views = Planes.of(label, point).views()
        (PICTURES / "scan.png").write_bytes(draw(scan, point, names, [np.zeros_like(view) for view in views]))
        (PICTURES / "label.png").write_bytes(draw(scan, point, names, views))


def save_curves(report):
    """Cut the first two charts out of the report, and set them side by side on white."""
    charts = re.findall(r"<figcaption>([^<]*)</figcaption>\s*<svg (.*?</svg>)", report.read_text("utf-8"), re.DOTALL)
    parts = [
        f'<text x="{n * _WIDTH + 60}" y="20">{title}</text>'
        f'<svg x="{n * _WIDTH}" y="{_TITLE}" width="{_WIDTH}" height="{_HEIGHT}" {chart}'
        for n, (title, chart) in enumerate(charts[:2])
    ]
    (PICTURES / "curves.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _WIDTH}" height="{_TITLE + _HEIGHT}" color="black" '
        'font-family="sans-serif" font-size="15"><rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "</svg>\n",
        "utf-8",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        reader = Reader(Path(temporary)).follow()
        PICTURES.mkdir(exist_ok=True)
        save_scan_and_label(reader.folder, reader.info["labels"])
        save_curves(Path(reader.info["train_stats"]["phantom"]["report"]))
        shutil.copy(reader.folder / "practice/masks/phantom_007.preview.png", PICTURES / "mask.png")
