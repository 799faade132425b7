"""Describe the machine for a bug report. This works where torch cannot be imported."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

from lowmem.devices.torch_builds import ask_driver
from lowmem.doctor import check_ram, installed_version

_PACKAGES = ("radiology-lowmem", "torch", "monai", "numpy", "scipy", "nibabel", "blosc2", "llvmlite", "monailabel")


def describe_machine() -> Iterator[str]:
    """Yield a line each for the system, the packages, the CPU, the RAM, every GPU and the build of torch."""
    yield f"System: {platform.platform()}, Python {platform.python_version()}"
    yield "Packages: " + ", ".join(f"{name} {installed_version(name) or 'not installed'}" for name in _PACKAGES)
    yield f"CPU: {_cpu_name()}, {psutil.cpu_count(logical=False)} cores"
    yield check_ram().text
    for line in ask_driver("name,memory.total,memory.free,driver_version").splitlines():
        with suppress(ValueError):  # nvidia-smi prints its complaints in the place of the answer.
            name, total, free, driver = line.rsplit(", ", 3)
            yield f"GPU: {name}, {free} MiB free of {total} MiB, driver {driver}"
    with suppress(Exception):  # A broken installation can raise anything, which the first check reports.
        torch = import_module("torch")
        cpu = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
        yield f"Torch: {torch.__version__}, {cpu}, CUDA {torch.version.cuda or 'none'}"
        yield f"cuDNN: {torch.backends.cudnn.version() or 'none'}"


def _cpu_name() -> str:
    with suppress(OSError):  # Python knows only the architecture on Linux.
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
