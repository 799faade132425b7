"""Compare the time of a click with that of a whole Run, for a served model with clicks at full resolution."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import apps
from benchmarks.common import equal_share, label_path, make_parser, make_studies, read_voxels, workspace
from benchmarks.models import write_model
from benchmarks.server import Server


def time_run(server: Server, clicks: dict[str, Any], mask: Path) -> float:
    """Return the seconds until the client has the mask."""
    start = time.monotonic()
    apps.run(server, extension="".join(mask.suffixes), **clicks).replace(mask)
    return time.monotonic() - start


def main() -> None:
    parser = make_parser("benchmarks.clicks", __doc__, spacing_mm=1.5, capped=False)
    parser.add_argument("--clicks", type=int, default=10, help="the number of clicks, each on the next label")
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        label, random = read_voxels(label_path(scan)), np.random.default_rng(0)
        values = np.flatnonzero(np.bincount(label.ravel("K")))[1:]
        model = write_model(folder, "small", len(values) + 1, args.spacing, clicks="labels")
        with apps.ours(model, make_studies(folder / "studies", scan)) as server:
            first = time_run(server, {}, folder / "first.nrrd")
            print(f"The first Run, which caches the scan: {first:.1f} s", flush=True)
            clicks: dict[str, list[list[int]]] = {}
            seconds = []
            for number in np.arange(args.clicks) % len(values):
                voxel = random.choice(np.argwhere(label == values[number])).tolist()
                clicks.setdefault(f"label_{number + 1}", []).append(voxel)
                seconds.append(time_run(server, clicks, folder / "mask.nrrd"))
            time_run(server, clicks, updated := folder / "updated.nii.gz")
            (folder / "bench.pt").touch()  # the weights look new, so no cached patch mask is reused
            whole = time_run(server, clicks, computed := folder / "computed.nii.gz")
        print(f"A whole Run with all the clicks, on the cached scan: {whole:.1f} s")
        for name, click in {"median": median(seconds), "slowest": max(seconds)}.items():
            print(f"A click, {name}: {click:.2f} s, {whole / click:.1f}× faster")
        print(f"{equal_share(updated, computed):.4%} of the updated mask's voxels equal that Run's")


if __name__ == "__main__":
    main()
