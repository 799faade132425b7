"""A model with clicks at full resolution, through a server: the time of a click against that of a whole Run."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import nibabel as nib
import numpy as np

from benchmarks import apps
from benchmarks.common import label_of, make_parser, make_studies, workspace
from benchmarks.comparison import equal_share
from benchmarks.models import write_model
from benchmarks.server import Server


def timed(server: Server, clicks: dict[str, Any], mask: Path) -> float:
    """Until the client has the mask."""
    start = time.monotonic()
    path, _ = server.client.infer(apps.MODEL, "scan0", {"result_extension": "".join(mask.suffixes)} | clicks)
    seconds = time.monotonic() - start
    Path(path).replace(mask)
    return seconds


def main() -> None:
    parser = make_parser("clicks", __doc__, spacing_mm=1.5, in_ram=False)
    parser.add_argument("--clicks", type=int, default=10, help="each on another of the scan's labels")
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        label, random = np.asanyarray(nib.Nifti1Image.from_filename(label_of(scan)).dataobj), np.random.default_rng(0)
        values = np.flatnonzero(np.bincount(label.ravel("K")))[1:]
        model = write_model(folder, "small", len(values) + 1, args.spacing, clicks="labels")
        with apps.ours(model, make_studies(folder / "studies", scan)) as server:
            print(f"The first Run, which caches the scan: {timed(server, {}, folder / 'first.nrrd'):.1f} s", flush=True)
            clicks: dict[str, list[list[int]]] = {}
            seconds = []
            for number in np.arange(args.clicks) % len(values):
                voxel = random.choice(np.argwhere(label == values[number])).tolist()
                clicks.setdefault(f"label_{number + 1}", []).append(voxel)
                seconds.append(timed(server, clicks, folder / "mask.nrrd"))
            timed(server, clicks, updated := folder / "updated.nii.gz")
            (folder / "bench.pt").touch()  # so that no window is recalled
            whole = timed(server, clicks, computed := folder / "computed.nii.gz")
        print(f"A whole Run with all the clicks, on the cached scan: {whole:.1f} s")
        for name, each in {"median": median(seconds), "slowest": max(seconds)}.items():
            print(f"A click, {name}: {each:.2f} s, {whole / each:.1f}× faster")
        print(f"{equal_share(updated, computed):.4%} of the updated mask's voxels equal that Run's")


if __name__ == "__main__":
    main()
