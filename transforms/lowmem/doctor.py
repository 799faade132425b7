"""Check an installation. Torch and MONAI are imported with care, since they are among the suspects."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import psutil
from packaging.requirements import Requirement

from lowmem.cache.location import cache_folder
from lowmem.devices.ram import free_ram
from lowmem.devices.torch_builds import BUILDS, InstalledGpu, installed_gpus, suitable_build, supports_gpu
from lowmem.utils.disk import nearest_existing
from lowmem.utils.units import GIB, size_text

_DISTRIBUTION = "radiology-lowmem"
_REINSTALL = ("numpy<2", "--force-reinstall")  # Reinstalling takes NumPy along, and MONAI Label needs NumPy 1.
_RESTART = "a restart, or else a new install of the NVIDIA driver"
_LEAST_RAM = 2 * GIB  # a Run of the built-in model on the CPU
_LEAST_DISK = 5 * GIB  # a Run's scratch data, and some twenty CTs with their labels


@dataclass(frozen=True)
class Finding:
    """A finding is the result of one check. It is a fault if it has a remedy."""

    text: str
    remedy: str = ""

    @property
    def is_fault(self) -> bool:
        return bool(self.remedy)

    def __str__(self) -> str:
        return f"FAULT {self.text}\n      Mend it with: {self.remedy}" if self.is_fault else f"ok    {self.text}"


def examine(cache_dirs: Iterable[Path | None], try_gpus: bool = False) -> Iterator[Finding]:
    """Run every check. `try_gpus` also computes on each GPU, which leaves this process with a CUDA context there."""
    yield from _check_packages()
    yield from check_torch(try_gpus)
    yield _check_launcher()
    yield check_ram()
    yield from (_check_disk(cache_folder(stated)) for stated in cache_dirs)


def _pip(*arguments: str) -> str:
    return _python("-m", "pip", *arguments)


def _python(*arguments: str) -> str:
    command = [sys.executable, *arguments]
    if os.name == "nt":  # list2cmdline would leave < and > to the shell.
        return " ".join(f'"{word}"' if set(word) & set(" <>,") else word for word in command)
    return shlex.join(command)


def _check_packages() -> Iterator[Finding]:
    try:
        requirements = [Requirement(line) for line in metadata.requires(_DISTRIBUTION) or []]
    except metadata.PackageNotFoundError:
        yield Finding(f"{_DISTRIBUTION} is not installed.", "python run.py install, in its checkout")
        return
    needed = [each for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    versions = {each.name: installed_version(each.name) for each in needed}
    wrong = [each for each in needed if not (found := versions[each.name]) or not each.specifier.contains(found, True)]
    for each in wrong:
        yield Finding(f"{each} is needed, but it is {versions[each.name] or 'missing'}.", _pip("install", str(each)))
    if not wrong:
        yield Finding("Packages: " + ", ".join(f"{name} {versions[name]}" for name in ("monailabel", "monai", "torch")))


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_torch(try_gpus: bool) -> Iterator[Finding]:
    """Check that torch and MONAI can be imported, and that this build of torch drives each GPU."""
    gpus = installed_gpus()
    try:
        torch = import_module("torch")
        import_module("monai")
    except Exception as error:  # A broken installation can raise anything.
        build = suitable_build(gpus)
        command = build.pip_arguments if build else ["install", "torch<2.15", "torchvision", "monai>=1.6,<1.7"]
        yield Finding(f"Torch and MONAI cannot be imported ({error}).", _pip(*command, *_REINSTALL))
        return
    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        seen = [torch.cuda.get_device_properties(index) for index in range(count)]
    except Exception as error:  # Torch raises several types here.
        yield Finding(f"torch cannot start CUDA ({error}).", f"{_RESTART}; until then, --conf device cpu")
        return
    # nvidia-smi may be missing where torch sees a GPU all the same.
    gpus = gpus or [InstalledGpu(each.name, (each.major, each.minor), BUILDS[0].oldest_driver) for each in seen]
    if not gpus:
        yield Finding("No NVIDIA GPU or driver was found, so Run and Train use the CPU.")
    yield from (_check_gpu(torch, gpu, gpus) for gpu in gpus)
    for number, each in enumerate(seen):
        if try_gpus and supports_gpu(torch.cuda.get_arch_list(), (each.major, each.minor)):
            yield _try_gpu(torch, number, gpus)


def _check_gpu(torch: Any, gpu: InstalledGpu, gpus: list[InstalledGpu]) -> Finding:
    if gpu.capability is None:
        update = f"an update of the NVIDIA driver to {BUILDS[-1].oldest_driver} or later, then 'lowmem doctor' again"
        return Finding(f"Driver {gpu.driver} of the {gpu.name} is too old.", update)
    subject = f"{gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"
    build = suitable_build(gpus)
    if not (build and supports_gpu(build.architectures, gpu.capability)):
        build = suitable_build([gpu])
    sees_gpus = torch.cuda.is_available()
    if sees_gpus and (torch.version.hip or supports_gpu(torch.cuda.get_arch_list(), gpu.capability)):
        return Finding(f"torch {torch.__version__} drives the {subject}.")
    if build is None:
        return Finding(f"No build of torch that MONAI supports drives the {subject}.", "--conf device cpu")
    if not sees_gpus and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Finding(f"CUDA_VISIBLE_DEVICES hides the {subject}, so Run and Train use the CPU.")
    install = _pip(*build.pip_arguments)
    if gpu.driver < build.oldest_driver:
        update = f"an update of the NVIDIA driver to {build.oldest_driver} or later, then {install}"
        return Finding(f"Driver {gpu.driver} of the {subject} is too old.", update)
    if torch.version.cuda is None:
        return Finding(f"torch {torch.__version__} is a build without CUDA, so the {subject} is idle.", install)
    if sees_gpus:
        return Finding(f"torch {torch.__version__} has no code for the {subject}.", install)
    if f"cu{torch.version.cuda.replace('.', '')}" != build.tag:
        text = f"torch {torch.__version__} cannot start CUDA on the {subject} with driver {gpu.driver}."
        return Finding(text, install)
    return Finding(f"torch cannot start CUDA on the {subject}.", _RESTART)


def _try_gpu(torch: Any, number: int, gpus: list[InstalledGpu]) -> Finding:
    try:
        ones = torch.ones((1, 8, 3, 3, 3), device=f"cuda:{number}")
        torch.nn.functional.conv3d(ones, ones).item()
        free, total = torch.cuda.mem_get_info(number)
    except RuntimeError as error:
        build = suitable_build(gpus)
        otherwise = f"; or else {_pip(*build.pip_arguments, *_REINSTALL)}" if build else ""
        return Finding(f"A convolution on cuda:{number} failed ({error}).", f"closing what fills the GPU{otherwise}")
    return Finding(f"cuda:{number} computes, and has {size_text(free)} free of {size_text(total)}.")


def _check_launcher() -> Finding:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))]
    found = shutil.which("monailabel", path=os.pathsep.join(folders))
    if not found:
        package = f"monailabel=={installed_version('monailabel') or '0.8.5'}"
        reinstall = _pip("install", "--force-reinstall", "--no-deps", package)
        remedy = f"{_python('-m', 'ensurepip')}\n      and then: {reinstall}"
        return Finding("There is no 'monailabel' command, as after an install by uv.", remedy)
    on_path = shutil.which("monailabel")
    if on_path and Path(on_path).samefile(found):
        return Finding(f"The 'monailabel' command is {found}")
    return Finding(f"The 'monailabel' command is {found}. Activate its environment to use it.")


def check_ram() -> Finding:
    free = free_ram()
    text = f"RAM: {size_text(free)} free of {size_text(psutil.virtual_memory().total)}."
    remedy = "closing other programs. 'lowmem plan --model NAME' shows what a model needs."
    return Finding(text, remedy if free < _LEAST_RAM else "")


def _check_disk(folder: Path) -> Finding:
    elsewhere = "--conf cache_dir FOLDER, on a disk with room"
    existing = nearest_existing(folder)
    try:
        tempfile.TemporaryFile(dir=existing).close()
        free = shutil.disk_usage(existing).free
    except OSError as error:
        return Finding(f"The cache cannot be written in {folder} ({error.strerror}).", elsewhere)
    mounts = [each for each in psutil.disk_partitions(all=True) if existing.resolve().is_relative_to(each.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs"):
        return Finding(f"The cache in {folder} is on a RAM disk, so it takes memory.", elsewhere)
    text = f"The cache in {folder} has {size_text(free)} of free disk."
    return Finding(text, f"'lowmem cache clear', or {elsewhere}" if free < _LEAST_DISK else "")
