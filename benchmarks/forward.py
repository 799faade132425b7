"""A whole Run of the stock SegResNet against its own forward passes, and those against the stock app's."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from monai.bundle import ConfigParser

import lowmem
from benchmarks.common import make_parser, workspace
from benchmarks.models import NETWORKS, write_model
from lowmem.sliding_window.predictors import TorchPredictor

_CLASSES, _PLAIN_PASSES = 26, 3


def plain_pass_seconds() -> float:
    spec = NETWORKS["stock"] | {"spatial_dims": 3, "in_channels": 1, "out_channels": _CLASSES}
    network, seconds = ConfigParser({"network": spec}).get_parsed_content("network").eval(), []
    with torch.no_grad():
        for window in torch.randn(_PLAIN_PASSES, 1, 1, 96, 96, 96):
            start = time.perf_counter()
            network(window)
            seconds.append(time.perf_counter() - start)
    return median(seconds)


def timed_run(scan: Path, model: Path) -> tuple[float, list[float]]:
    """With a cold cache: the seconds of all, and of each forward pass."""
    passes, call = [], TorchPredictor.__call__

    def timed(self: TorchPredictor, windows: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        outputs = call(self, windows)
        if outputs.is_cpu:  # and not the plan's rehearsal
            passes.append(time.perf_counter() - start)
        return outputs

    loaded = lowmem.load_model(model, {"cache_dir": model.parent / "cache", "device": "cpu"}, model.parent)
    with patch.object(TorchPredictor, "__call__", timed):
        return lowmem.segment(scan, loaded, model.parent / "mask.nrrd").seconds, passes


def main() -> None:
    args = make_parser("forward", __doc__, spacing_mm=1.5, in_ram=False).parse_args()
    with workspace(args) as (folder, scan):
        whole, passes = timed_run(scan, write_model(folder, "stock", _CLASSES, args.spacing))
    print(f"{whole:.1f} s for {len(passes)} windows: {whole / sum(passes):.3f}× their forward passes", flush=True)
    with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="0"), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        plain = pool.submit(plain_pass_seconds).result()
    print(f"A window: {median(passes):.2f} s, and {plain:.2f} s in plain MONAI ({plain / median(passes):.2f}×)")


if __name__ == "__main__":
    main()
