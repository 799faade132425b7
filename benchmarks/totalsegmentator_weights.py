"""Write seeded weights for TotalSegmentator's tasks, in a folder that takes the place of its home."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.nnunet_results import write_results
from benchmarks.totalsegmentator_runs import results_in
from lowmem.models.importers.totalsegmentator_tasks import Network, Task, table

INTENSITIES = {"mean": 0.0, "std": 300.0, "percentile_00_5": -1024.0, "percentile_99_5": 1300.0}
_SLOPE = 60  # With this, one HU still tells two logits apart in nnU-Net's fp16 sums, and none overflows.


def write_task(home: Path, name: str, **options: Any) -> list[Path]:
    task = table().tasks[name]
    return [write_network(home, task, network, **options) for network in task.networks]


def write_network(home: Path, task: Task, network: Network, auxiliary: int = 0, **options: Any) -> Path:
    """Write one network of a task, with `auxiliary` more outputs. The names in dataset.json are not the task's."""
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
    return write_results(results_in(home), **defaults | options)


@contextmanager
def edited_checkpoint(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the content of a checkpoint that `write_task` has written, and then save it again."""
    content = torch.load(file := folder / "fold_0" / "checkpoint_final.pth", weights_only=False)
    yield content
    torch.save(content, file)


def write_probes(home: Path, name: str, borders_hu: Mapping[str, int], patch_side: int) -> None:
    """Write 1×1×1 networks that give a voxel the last of these structures whose border its intensity exceeds."""
    shape: dict[str, Any] = {"features": (1, 1), "kernel": 1, "strides": [[1, 1, 1]] * 2, "convolutions": 1}
    shape["patch"] = (patch_side,) * 3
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
