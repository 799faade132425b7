"""Install the peers in an environment of their own, and measure one of them under a memory cap."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import yaml

from benchmarks.common import label_path
from benchmarks.measurement import Measurement, capped_sampler, is_out_of_ram, on_python_path
from benchmarks.peers.job import DONE, READY, Job
from benchmarks.server import kill_tree, user_environment
from lowmem.settings.schema import Settings

ROOT = Path(__file__).resolve().parents[2]
_VENV = ROOT / ".venv-peers"
PYTHON = _VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PACKAGES = ("nnunetv2==2.8.1", "konfai==1.8.7")
BACKENDS = ("openvino==2026.5.1", "nncf==3.4.0", "onnx==1.24.0", "onnxruntime==1.32.0")


def install(packages: Sequence[str] = PACKAGES) -> None:
    """Install peers once. Their environment falls back on ours, so that all compute with the same torch and NumPy."""
    stamp = _VENV / "installed.txt"
    installed = set(stamp.read_text().split()) if stamp.exists() else set()
    if installed.issuperset(packages):
        return
    subprocess.run([sys.executable, "-m", "venv", _VENV], check=True)
    site_packages = sysconfig.get_path("purelib", vars={"base": str(_VENV)})
    Path(site_packages, "base.pth").write_text(sysconfig.get_path("purelib"))
    wanted = [*packages, f"numpy=={version('numpy')}"]
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *wanted], check=True)
    stamp.write_text(" ".join(installed.union(packages)))


def measure(peer: str, model_file: Path, scan: Path, mask: Path, cap_gib: float) -> Measurement:
    """Measure the peer, which is a module of this package, while it writes `mask`, a `.nii.gz` file."""
    model = yaml.safe_load(model_file.read_text())
    settings, weights = Settings.model_validate(model), model_file.parent / model["weights"]
    job = Job(
        scan=str(scan),
        label=str(label_path(scan)),
        mask=str(mask),
        network=model["network"],
        weights=str(weights),
        spacing_mm=settings.spacing[0],
        patch_side=settings.roi_size[0],
        overlap=settings.overlap,
    )
    with tempfile.TemporaryDirectory(dir=model_file.parent) as folder:
        Path(folder, "job.json").write_text(json.dumps(asdict(job)))
        return _measure_program([PYTHON, "-m", f"benchmarks.peers.{peer}", "job.json"], Path(folder), cap_gib)


def _measure_program(command: Sequence[object], folder: Path, cap_gib: float) -> Measurement:
    """Measure a program that works in `folder`, and that does its work through `job.serve`."""
    with on_python_path(ROOT):
        environment = user_environment()
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            return _follow(" ".join(map(str, command)), process, cap_gib)
        finally:
            kill_tree(process.pid)


def _follow(peer: str, process: subprocess.Popen[str], cap_gib: float) -> Measurement:
    """Wait until the peer is ready, tell it to start, and measure it until it is done."""
    printed: list[str] = []

    def wait_for(words: str) -> str | None:
        for line in process.stdout or ():
            if line.startswith(words):
                return line.removeprefix(words)
            printed.append(line)
        return None

    if wait_for(READY) is not None:
        memory, start = capped_sampler(process.pid, cap_gib), time.monotonic()
        with memory:
            print(file=process.stdin, flush=True)
            result = wait_for(DONE)
        if (capped := memory.gib_above_idle > cap_gib or is_out_of_ram("".join(printed))) or result is not None:
            return Measurement(memory.gib_above_idle, time.monotonic() - start, capped, json.loads(result or "null"))
    raise RuntimeError(f"{peer} has failed:\n{''.join(printed)[-3000:]}")
