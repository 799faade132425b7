"""Run one patch in one back end, for benchmarks.backends. Each back end is imported on its own clock."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

Forward = Callable[[torch.Tensor], Any]


def _network(folder: Path) -> torch.nn.Module:
    return torch.load(folder / "network.pt", weights_only=False)


def plain(folder: Path, patch: torch.Tensor) -> Forward:
    return _network(folder)


def ours(folder: Path, patch: torch.Tensor) -> Forward:
    import lowmem
    from lowmem.inference.planning import run_predictor
    from lowmem.inference.run import start_run
    from lowmem.models.networks import load_network
    from lowmem.volumes.geometry import Geometry

    stated = json.loads((folder / "settings.json").read_bytes())
    model = lowmem.load_model(stated.pop("model"), stated | {"device": "cpu", "cache_dir": folder / "cache"}, folder)
    (served,) = model.served().networks()
    scan = Geometry((patch.shape[-1],) * 3, np.diag([*served.settings.spacing, 1]))
    with start_run(served, [scan]) as (_, job):
        return run_predictor(load_network(served), served.settings, job.plan.placement, folder)


def torch_bf16(folder: Path, patch: torch.Tensor) -> Forward:
    network: Any = _network(folder)
    return torch.autocast("cpu", torch.bfloat16)(network.to(memory_format=torch.channels_last_3d).forward)


def compiled(folder: Path, patch: torch.Tensor) -> Forward:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TORCHINDUCTOR_FREEZING": "1"}
    return torch.compile(_network(folder))


def openvino(folder: Path, patch: torch.Tensor, precision: str) -> Forward:
    # OpenVINO and NNCF send usage statistics as soon as they are imported, unless they cannot import this package.
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None
    import openvino as ov

    model = ov.convert_model(_network(folder), example_input=patch, input=list(patch.shape))
    if precision == "int8":
        import nncf

        # It is calibrated on the very patch that it is judged on, which favours it.
        model = nncf.quantize(model, nncf.Dataset([patch.numpy()]), subset_size=1)
    hint = "bf16" if precision == "bf16" else "f32"
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": hint}
    runner = ov.Core().compile_model(model, "CPU", options)
    return lambda patch: runner(patch.numpy(), share_outputs=True)[0]


def onnx_runtime(folder: Path, patch: torch.Tensor) -> Forward:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its function for this comes too late for the first event.
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # Some builds for Windows ignore the variable.
    torch.onnx.export(_network(folder), (patch,), file := folder / "network.onnx", input_names=["patch"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda patch: session.run(None, {"patch": patch.numpy()})[0]


BACKENDS: dict[str, Callable[[Path, torch.Tensor], Forward]] = {
    "torch": plain,
    "ours": ours,
    "torch-bf16": torch_bf16,
    "openvino": partial(openvino, precision="fp32"),
    "openvino-bf16": partial(openvino, precision="bf16"),
    "openvino-int8": partial(openvino, precision="int8"),
    "onnxruntime": onnx_runtime,
    "torch.compile": compiled,
}


@torch.no_grad()
def main() -> None:
    """Write the patch's classes, and the seconds until the first pass has ended and those of each further one."""
    name, folder, repeats, clock_name = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    if name == "ours":
        import lowmem  # noqa: F401  It sets up torch's allocator, which must be done before the first tensor is made.
    clock = time.perf_counter if clock_name == "wall" else lambda: sum(os.times()[:4])
    patch, ends = torch.load(folder / "patch.pt"), [clock()]
    forward = BACKENDS[name](folder, patch)
    for _ in range(1 + repeats):
        logits = None  # The last pass's output would add to this one's peak.
        logits = forward(patch)
        ends.append(clock())
    classes = torch.as_tensor(logits)[0].max(dim=0).indices.byte().numpy()
    np.savez(folder / f"{name}.npz", classes=classes, seconds=np.diff(ends))


if __name__ == "__main__":
    main()
