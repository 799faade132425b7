"""Measure the Dice of sam_3d on a labelled scan: from one box, after corrections, and from one click.

The box is the structure's bounds. Each correction clicks the deepest voxel of the error that is thickest.
"""

import argparse
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import lowmem
from benchmarks.common import add_settings_option, cpu_name, read_voxels, scratch_folder


def structure(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, int(value)


def add_labelled_scan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scan", type=Path, help="a NIfTI file")
    parser.add_argument("labels", type=Path, help="a NIfTI file on its grid")
    parser.add_argument("structures", nargs="+", type=structure, metavar="NAME=VALUE")


def dice(first: np.ndarray, second: np.ndarray) -> float:
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def bounds(mask: np.ndarray, margin: int = 0) -> list[int]:
    """Return the box around a mask as Slicer sends one."""
    spans = ndimage.find_objects(mask.astype(np.uint8))[0]
    return [end for span in spans for end in (span.start - margin, span.stop + margin)]


def deepest(mask: np.ndarray) -> tuple[float, list[int]]:
    """Return the greatest distance of a voxel in the mask from its edge, and that voxel."""
    depths = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1, 1:-1]
    return depths.max(), [int(index) for index in np.unravel_index(depths.argmax(), mask.shape)]


def segmented(scan: Path, model: Any, mask: Path, clicks: Mapping[str, Any], roi: list[int] | None) -> np.ndarray:
    """Return the mask, which is empty if SAM 2 finds nothing."""
    try:
        lowmem.segment(scan, model, mask, clicks=clicks, roi=roi)
    except lowmem.LowmemError as error:
        if "found nothing" not in str(error):
            raise
        return np.zeros(read_voxels(scan).shape, bool)
    return read_voxels(mask) > 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sam_accuracy", description=__doc__)
    add_labelled_scan(parser)
    parser.add_argument("--corrections", type=int, default=5, help="the number of clicks that follow the box")
    parser.add_argument("--margin", type=int, default=0, help="widen the box by so many voxels on each side")
    parser.add_argument("--skip-click", action="store_true", help="leave out the Run from one click")
    add_settings_option(parser)
    args = parser.parse_args()
    logging.getLogger("lowmem").setLevel(logging.ERROR)
    labels = read_voxels(args.labels)
    print(f"{cpu_name()}. Dice from the box, and after each correction:")
    with scratch_folder() as folder:
        model = lowmem.load_model("sam_3d", {"cache_dir": folder / "cache", **dict(args.set)}, folder)
        for name, value in args.structures:
            truth, path, scores, seconds = labels == value, folder / "mask.nii.gz", [], []
            clicks: dict[str, list[list[int]]] = {name: [], "background": []}
            for _ in range(1 + args.corrections):
                start = time.monotonic()
                mask = segmented(args.scan, model, path, clicks, bounds(truth, args.margin))
                seconds.append(f"{time.monotonic() - start:.0f}")
                scores.append(f"{dice(mask, truth):.3f}")
                errors = {name: deepest(truth & ~mask), "background": deepest(mask & ~truth)}
                kind = max(errors, key=lambda each: errors[each][0])
                clicks[kind].append(errors[kind][1])
            line = f"{name}: {' '.join(scores)} ({' '.join(seconds)} s)"
            if not args.skip_click:
                mask = segmented(args.scan, model, path, {name: [deepest(truth)[1]]}, None)
                line += f"; from one click {dice(mask, truth):.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
