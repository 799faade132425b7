"""Seed weights in a folder that takes the place of TotalSegmentator's home, and run its code or ours on them."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import lowmem
from benchmarks.common import read_voxels
from benchmarks.nnunet_results import write_results
from benchmarks.peers.job import timed
from lowmem.models.importers.totalsegmentator_tasks import table

INTENSITIES = {"mean": 0.0, "std": 300.0, "percentile_00_5": -1024.0, "percentile_99_5": 1300.0}
_SLOPE = 60  # With this, one HU still tells two logits apart in nnU-Net's fp16 sums, and none overflows.


def results_in(home: Path) -> Path:
    return home / "nnunet" / "results"


def write_task(home: Path, name: str, auxiliary: int = 0, **options: Any) -> list[Path]:
    """Write each network of a task, with `auxiliary` more outputs. The names in dataset.json are not the task's."""
    task, folders = table().tasks[name], []
    for network in task.networks:
        defaults = {
            "dataset": network.folder,
            "trainer": task.trainer,
            "configuration": task.configuration,
            "labels": [f"class {number}" for number in range(len(network.structures) + auxiliary)],
            "channels": (task.modality,),
            "spacing": np.broadcast_to(task.zoom or 1.5, 3)[::-1].tolist(),
            "reader": "NibabelIOWithReorient",
            "old_plans": True,
            "seed": int(network.folder.removeprefix("Dataset")[:3]),
        }
        folders.append(write_results(results_in(home), **defaults | options))
    return folders


@contextmanager
def edited_checkpoint(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the content of a checkpoint that `write_task` has written, and then save it again."""
    content = torch.load(file := folder / "fold_0" / "checkpoint_final.pth", weights_only=False)
    yield content
    torch.save(content, file)


def write_probes(home: Path, name: str, borders_hu: Mapping[str, int], patch_side: int) -> None:
    """Write 1×1×1 networks that give a voxel the last of these structures whose border its intensity exceeds."""
    shape = {"features": (1, 1), "kernel": 1, "strides": [[1, 1, 1]] * 2, "convolutions": 1, "patch": (patch_side,) * 3}
    folders = write_task(home, name, channels=("CT",), old_plans=False, intensities=INTENSITIES, **shape)
    for folder, network in zip(folders, table().tasks[name].networks, strict=True):
        plans = json.loads((folder / "plans.json").read_bytes())
        plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"] |= {"norm_op": None, "nonlin": None}
        (folder / "plans.json").write_text(json.dumps(plans), encoding="utf-8")
        with edited_checkpoint(folder) as content:
            # The intensity passes unchanged through the skip connection, and is the head's one feature.
            content["network_weights"] = state = {
                key: torch.full_like(tensor, key.endswith("weight") and "transpconvs" not in key)
                for key, tensor in content["network_weights"].items()
                if ".norm." not in key and ".all_modules.1." not in key
            }
            weight, bias = state["decoder.seg_layers.0.weight"].zero_(), state["decoder.seg_layers.0.bias"]
            bias[1:], before = -_SLOPE, 0
            for structure in filter(network.structures.__contains__, borders_hu):
                label, border = (
                    network.structures.index(structure) + 1,
                    (borders_hu[structure] + 0.5) / INTENSITIES["std"],
                )
                weight[label], bias[label], before = weight[before] + _SLOPE, bias[before] - _SLOPE * border, label


@contextmanager
def at_home(home: Path) -> Iterator[None]:
    """Have both programs look for weights in `home`, and have TotalSegmentator send no usage statistics."""
    config = {"send_usage_stats": False, "prediction_counter": 0, "statistics_disclaimer_shown": True}
    (home / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with patch.dict(os.environ, TOTALSEG_HOME_DIR=str(home), TOTALSEG_WEIGHTS_PATH=str(results_in(home))):
        yield


def import_theirs() -> Any:
    """Import its predictor without its reader of DICOM, which needs the pydicom 3 that MONAI Label rules out."""
    sys.modules.setdefault("dicom2nifti", ModuleType("dicom2nifti"))
    import_module("totalsegmentator.python_api")
    return import_module("totalsegmentator.nnunet").nnUNetPredictor


def run_theirs(home: Path, scan: Path, mask: Path, **arguments: Any) -> None:
    """Write one mask with all structures. Weights that `home` lacks are an error, and are never downloaded."""
    from totalsegmentator import python_api

    with at_home(home), patch.object(python_api, "download_pretrained_weights"):
        python_api.totalsegmentator(scan, mask, ml=True, device="cpu", quiet=True, **arguments)


def totalsegmentator_mask(home: Path, scan: Path, **arguments: Any) -> np.ndarray:
    """Return its (I, J, K) mask. nnU-Net's worker processes, which take seconds to start, are left out."""

    def in_this_process(predictor: Any, scans: str, masks: str, **_: Any) -> None:
        torch.set_num_threads(threads)
        predictor.predict_from_files_sequential(scans, masks)

    threads, mask = torch.get_num_threads(), home / "theirs.nii.gz"
    with patch.object(import_theirs(), "predict_from_files", in_this_process):
        run_theirs(home, scan, mask, **arguments)
    return read_voxels(mask)


def main() -> None:
    """Make one Run for `launch.measure_program`. All imports come before its clock starts."""
    program, (home, scan, mask), options = sys.argv[1], map(Path, sys.argv[2:5]), json.loads(sys.argv[5])
    with at_home(home), ExitStack() as stack:
        if program == "theirs":
            import_theirs()
            timed(lambda: run_theirs(home, scan, mask, **options))
            return
        if options.pop("blends_logits", False):
            stack.enter_context(patch("lowmem.inference.planning.blended_head", lambda _: None))
        load_model, segment = lowmem.load_model, lowmem.segment
        timed(lambda: segment(scan, load_model(program, options), mask).memory)


if __name__ == "__main__":
    main()
