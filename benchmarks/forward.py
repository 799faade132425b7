"""Compare a whole Run of the stock SegResNet with its forward passes, and those with plain MONAI's."""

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
from benchmarks.models import network_spec, write_model
from lowmem.sliding_window.predictors import TorchPredictor

_CLASSES, _PLAIN_PASSES = 26, 3


def plain_pass_seconds() -> float:
    network = ConfigParser({"network": network_spec("stock", _CLASSES)}).get_parsed_content("network").eval()
    seconds = []
    with torch.no_grad():
        for window in torch.randn(_PLAIN_PASSES, 1, 1, 96, 96, 96):
            start = time.perf_counter()
            network(window)
            seconds.append(time.perf_counter() - start)
    return median(seconds)


def timed_run(scan: Path, model: Path) -> tuple[float, list[float]]:
    """Return the seconds of a whole Run with a cold cache, and those of each of its forward passes."""
    passes, call = [], TorchPredictor.__call__

    def timed(self: TorchPredictor, windows: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        outputs = call(self, windows)
        if outputs.is_cpu:  # the memory plan's dry run gives meta tensors
            passes.append(time.perf_counter() - start)
        return outputs

    loaded = lowmem.load_model(model, {"cache_dir": model.parent / "cache", "device": "cpu"}, model.parent)
    with patch.object(TorchPredictor, "__call__", timed):
        return lowmem.segment(scan, loaded, model.parent / "mask.nrrd").seconds, passes


def main() -> None:
    args = make_parser("benchmarks.forward", __doc__, spacing_mm=1.5, capped=False).parse_args()
    with workspace(args) as (folder, scan):
        whole, passes = timed_run(scan, write_model(folder, "stock", _CLASSES, args.spacing))
    print(f"{whole:.1f} s for {len(passes)} patches: {whole / sum(passes):.3f}× their forward passes", flush=True)
    with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="0"), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        plain = pool.submit(plain_pass_seconds).result()
    print(f"A patch: {median(passes):.2f} s, and {plain:.2f} s in plain MONAI ({plain / median(passes):.2f}×)")


if __name__ == "__main__":
    main()
