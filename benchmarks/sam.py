"""Compare SAM 2 in our server with the stock app's, on the same weights and the structures of a labelled scan.

`box` times one structure from its box in sam_3d, and scores it. `agreement` gives both the same prompts, with the stock
window and direction in ours. `clicks` times the first and the second click on a slice in our sam_2d.
"""

import argparse
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
import torch
from safetensors.torch import load_file

from benchmarks.apps import STOCK_APP
from benchmarks.common import cpu_name, make_studies, read_voxels, scratch_folder
from benchmarks.sam_accuracy import add_labelled_scan, bounds, deepest, dice
from benchmarks.server import Server, copy_app, serving
from lowmem.models.sam_weights import fetch_weights
from lowmem.networks.sam_names import in_metas_names
from lowmem.settings.sam import DEFAULT_WEIGHTS

_AS_STOCK = {"sam_window": "stock", "sam_direction": "forward"}
_CONFIG = "sam2.1_hiera_t.yaml"


@contextmanager
def ours(folder: Path, studies: Path, **settings: object) -> Iterator[Server]:
    """Serve SAM 2 alone from a copy of our app, with an empty cache."""
    fetch_weights(DEFAULT_WEIGHTS)
    with scratch_folder(folder) as own:
        conf = {"models": "sam_2d,sam_3d", "cache_dir": own / "cache", **settings}
        with serving(copy_app(own / "app"), studies, conf) as server:
            yield server


@contextmanager
def stock(folder: Path, studies: Path) -> Iterator[Server]:
    """Serve SAM 2 from a copy of the stock app, which finds our default weights in place of its own."""
    (models := copy_app(folder / "stock", STOCK_APP) / "model").mkdir()
    torch.save({"model": in_metas_names(load_file(fetch_weights(DEFAULT_WEIGHTS)))}, models / "sam.pt")
    shutil.copy(str(resources.files("sam2") / "configs" / "sam2.1" / _CONFIG), models)
    conf = {"models": "segmentation_spleen", "use_pretrained_model": "false", "scribbles": "false"}
    variables = {"MONAI_SAM_MODEL_PT": "sam.pt", "MONAI_SAM_MODEL_CFG": _CONFIG}
    with (
        patch.dict(os.environ, variables, MONAI_LABEL_DATASTORE_CACHE_PATH=str(folder / "frames")),
        patch.dict(os.environ, MONAI_LABEL_INFER_TIMEOUT="86400"),
        serving(models.parent, studies, conf) as server,
    ):
        yield server


def ask(server: Server, model: str, **prompts: Any) -> tuple[Path, float]:
    """Send a request as Slicer does. Return the mask's file, and the seconds until the client had it."""
    request = {"result_extension": ".nrrd", "result_dtype": "uint8", "label": "object", "reset_state": True}
    start = time.monotonic()
    mask = server.client.infer(
        model, "scan0", request | {"foreground": [], "background": [], "device": "cpu"} | prompts
    )
    return Path(mask[0]), time.monotonic() - start


def mask_of(server: Server, model: str, **prompts: Any) -> tuple[np.ndarray, float]:
    path, seconds = ask(server, model, **prompts)
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path))).T > 0, seconds


def as_stock_reads(roi: list[int]) -> list[int]:
    """The stock app reads `[i0, j0, i1, j1, k0, k1]`, though Slicer sends pairs. It gets the box that is meant."""
    return [roi[0], roi[2], roi[1], *roi[3:]]


def click_in(truth: np.ndarray, index: int) -> list[int]:
    """Return the voxel that lies deepest in the structure, within one slice."""
    thick = np.repeat(truth[..., index, None], 2 * min(truth.shape[:2]) // 8 + 1, axis=2)
    return [*deepest(thick)[1][:2], index]


def compare_boxes(own: Server, peer: Server, name: str, truth: np.ndarray) -> None:
    mask, seconds = mask_of(own, "sam_3d", roi=(roi := bounds(truth)))
    theirs, their_seconds = mask_of(peer, "sam_3d", roi=as_stock_reads(roi))
    print(
        f"{name} from its box: ours {dice(mask, truth):.3f} in {seconds:.0f} s, "
        f"stock {dice(theirs, truth):.3f} in {their_seconds:.0f} s, {their_seconds / seconds:.1f}× as long"
    )


def compare_masks(own: Server, peer: Server, name: str, truth: np.ndarray) -> None:
    *sides, first, stop = bounds(truth)
    index = (first + 3 * stop) // 4  # The stock app takes long over each slice after it.
    click, flat = {"foreground": [click_in(truth, index)]}, [*sides, index, index + 1]
    for model, kind in [("sam_2d", "click"), ("sam_2d", "box"), ("sam_3d", "click"), ("sam_3d", "box")]:
        prompts = [click, click] if kind == "click" else [{"roi": flat}, {"roi": as_stock_reads(flat)}]
        mask, theirs = mask_of(own, model, **prompts[0], **_AS_STOCK)[0], mask_of(peer, model, **prompts[1])[0]
        print(
            f"{name}, {model} from a {kind}: Dice {dice(mask, theirs):.4f} with the stock app's {theirs.sum():,} voxels"
        )


def time_clicks(own: Server, name: str, truth: np.ndarray) -> None:
    firsts, seconds = [], []
    start, stop = bounds(truth)[4:]
    for index in np.linspace(start, stop, 7)[1:-1].astype(int).tolist():
        i, j, k = click = click_in(truth, index)
        firsts.append(ask(own, "sam_2d", foreground=[click], slice=k)[1])
        seconds.append(ask(own, "sam_2d", foreground=[click, [i + 2, j, k]], slice=k)[1])
    first, second = median(firsts), median(seconds)
    print(f"{name}, median of 5 slices: first click {first:.2f} s, second {second:.3f} s, {first / second:.1f}×")


def main() -> None:
    jobs = {"box": compare_boxes, "agreement": compare_masks}
    parser = argparse.ArgumentParser("python -m benchmarks.sam", description=__doc__)
    parser.add_argument("job", choices=[*jobs, "clicks"])
    add_labelled_scan(parser)
    args = parser.parse_args()
    labels = read_voxels(args.labels)
    print(cpu_name())
    with scratch_folder() as folder, ours(folder, studies := make_studies(folder / "studies", args.scan)) as own:
        # Each server first loads its network and reads the scan, which is not timed.
        warm_up = {"roi": [0, labels.shape[0], 0, labels.shape[1], labels.shape[2] - 1, labels.shape[2]]}
        ask(own, "sam_2d", **warm_up)
        if args.job == "clicks":
            for name, value in args.structures:
                time_clicks(own, name, labels == value)
            return
        with stock(folder, studies) as peer:
            ask(peer, "sam_3d", roi=as_stock_reads(warm_up["roi"]))
            for name, value in args.structures:
                jobs[args.job](own, peer, name, labels == value)


if __name__ == "__main__":
    main()
