"""Run the stock app's own inference tasks. Its `lib` has the name of ours, so this is a process of its own.

Start it with `python -O`: `sw_fastedit` asserts that its tensors are on a GPU, but works without one.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from monai.networks.blocks import Convolution

from benchmarks.apps import STOCK_APP

sys.dont_write_bytecode = True
sys.path.insert(0, str(STOCK_APP))
from lib import infers  # noqa: E402

for job in json.loads(Path(sys.argv[1]).read_text()):
    outputs, inputs, *kernel = (state := torch.load(job["weights"]))["conv.weight"].shape
    network = Convolution(len(kernel), inputs, outputs, kernel_size=kernel[0], conv_only=True)
    network.load_state_dict(state)
    task = getattr(infers, job["task"])(path=None, network=network, **job["arguments"])
    mask, _ = task(job["request"] | {"device": "cpu", "result_extension": ".nii", "logging": "ERROR"})
    shutil.move(mask, job["mask"])
