"""Run the stock app's own inference tasks, and describe its models.

Its `lib` has the name of ours, so this is a process of its own.
"""

import importlib
import json
import shutil
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest.mock import patch

import torch
from monai.networks import nets
from monai.networks.blocks import Convolution
from monailabel.interfaces.config import TaskConfig

from benchmarks.apps import STOCK_APP
from tests.support.helpers import layers_of


def without_stock_asserts(loader, name, get_code=SourceFileLoader.get_code):
    """`sw_fastedit` asserts that its tensors are on a GPU, but works without one."""
    if name.split(".")[0] != "lib":  # `python -O` would compile every library anew
        return get_code(loader, name)
    return loader.source_to_code(loader.get_data(loader.path), loader.path, _optimize=1)


SourceFileLoader.get_code = without_stock_asserts
sys.path.insert(0, str(STOCK_APP))
from lib import infers  # noqa: E402
from lib.configs import deepedit  # noqa: E402


def settings_as_text(name, conf):
    """With the name that current MONAI has for an argument of UNETR."""
    deepedit.UNETR = lambda pos_embed, **arguments: nets.UNETR(proj_type=pos_embed, **arguments)
    module = importlib.import_module(f"lib.configs.{name}")
    (kind,) = (each for each in TaskConfig.__subclasses__() if each.__module__ == module.__name__)
    with torch.device("meta"), patch.object(module, "download_file") as download:
        (config := kind()).init(name, "model", conf, None)
    labels = config.labels if isinstance(config.labels, dict) else dict.fromkeys(config.labels)
    return {
        "layers": layers_of(config.network),
        "labels": [label for label in labels if label != "background"],
        "url": download.call_args[0][0],
        "files": [Path(path).name for path in config.path],
    }


jobs = json.loads(Path(sys.argv[1]).read_text())
models = {name: settings_as_text(*each) for name, each in jobs["models"].items()}
Path(sys.argv[1]).with_name("models.json").write_text(json.dumps(models))
for job in jobs["runs"]:
    outputs, inputs, *kernel = (state := torch.load(job["weights"]))["conv.weight"].shape
    network = Convolution(len(kernel), inputs, outputs, kernel_size=kernel[0], conv_only=True)
    network.load_state_dict(state)
    task = getattr(infers, job["task"])(path=None, network=network, **job["arguments"])
    mask, _ = task(job["request"] | {"device": "cpu", "result_extension": ".nii", "logging": "ERROR"})
    shutil.move(mask, job["mask"])
