"""Choose the build of torch for an NVIDIA GPU. run.py asks before it installs, so use only the standard library."""

import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass

# This is the last release with a build for Pascal GPUs.
_TORCH, _TORCHVISION = "2.14.1", "0.29.1"


@dataclass(frozen=True)
class Build:
    tag: str
    architectures: tuple[str, ...]
    oldest_driver: int

    @property
    def pip_arguments(self) -> list[str]:
        """Return pip's arguments. With the tag in the version, pip replaces another build of the same release."""
        packages = [f"torch=={_TORCH}+{self.tag}", f"torchvision=={_TORCHVISION}+{self.tag}"]
        return ["install", *packages, "--index-url", f"https://download.pytorch.org/whl/{self.tag}"]

    @property
    def is_on_pypi(self) -> bool:
        return self == BUILDS[0] and sys.platform == "linux"


BUILDS = (
    Build("cu130", ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"), 580),
    Build("cu126", ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"), 528),
)


@dataclass(frozen=True)
class InstalledGpu:
    name: str
    capability: tuple[int, int] | None  # A driver that is too old for every build does not tell it.
    driver: int


def ask_driver(fields: str, *options: str) -> str:
    """Return nvidia-smi's line of `fields` for each GPU, or nothing without that tool. This makes no CUDA context."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", *options]
    try:
        return subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def installed_gpus() -> list[InstalledGpu]:
    """List the GPUs that the driver knows, whatever torch can see."""
    if rows := re.findall(r"^(.+), *(\d+)\.(\d+), *(\d+)", ask_driver("name,compute_cap,driver_version"), re.M):
        return [InstalledGpu(name, (int(major), int(minor)), int(driver)) for name, major, minor, driver in rows]
    rows = re.findall(r"^([^,\n]+), *(\d+)\.", ask_driver("name,driver_version"), re.M)
    return [InstalledGpu(name, None, int(driver)) for name, driver in rows]


def supports_gpu(architectures: Iterable[str], capability: tuple[int, int]) -> bool:
    """Return whether a build suits a GPU. `sm_` code runs on later GPUs of its generation, `compute_` on any later."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def suitable_build(gpus: list[InstalledGpu]) -> Build | None:
    """Return the build that supports the most of `gpus`, if need be after an update of the driver."""

    def merit(build: Build) -> tuple[int, int]:
        driven = [gpu for gpu in gpus if not gpu.capability or supports_gpu(build.architectures, gpu.capability)]
        return len(driven), min([0, *(gpu.driver - build.oldest_driver for gpu in driven)])

    best = max(BUILDS, key=merit)
    return best if merit(best)[0] else None
