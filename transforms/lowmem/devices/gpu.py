"""Find a GPU, and measure and cap its memory. Every question to its driver and its allocator is asked here."""

import gc
import platform
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lowmem.devices.out_of_memory import is_out_of_memory
from lowmem.devices.torch_builds import ask_driver, supports_gpu
from lowmem.errors import LowmemError
from lowmem.utils.units import MIB

KIND = "cuda"  # A simulated GPU puts its own device type here.
CONTEXT_BYTES = 384 * MIB  # about what the driver takes from the GPU for each process
_START_ERRORS = (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError)

_caps: dict[torch.device, list[int]] = defaultdict(list)  # the bytes of each job that this process is running
_uncapped: dict[torch.device, tuple[float, int]] = {}  # the limit and the bytes in use before the first cap
_caps_lock = threading.Lock()


def driver() -> Any:
    """Return `torch.cuda`, or what stands in for it."""
    return getattr(torch, KIND)


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: tuple[int, int]
    total_bytes: int
    uuid: str

    @property
    def identity(self) -> str:
        """Return a name for this GPU that is the same in every process, whichever GPUs that process can see."""
        return f"{socket.gethostname()}-{self.uuid}"

    def free_for_a_new_process(self) -> int:
        """Return the free bytes without making a CUDA context. If nvidia-smi is silent, the GPU counts as empty."""
        return self._free_by_nvidia_smi() - CONTEXT_BYTES

    def _free_by_nvidia_smi(self) -> int:
        answer = ask_driver("memory.free", f"--id=GPU-{self.uuid}").strip()
        return int(answer) * MIB if answer.isdigit() else self.total_bytes

    def free_bytes(self) -> int:
        """Return what a new tensor could take now. This makes the process's CUDA context, which counts as used."""
        try:
            free, _ = driver().mem_get_info(self.device)
        except RuntimeError as error:
            if is_out_of_memory(error):
                return 0
            raise
        if _windows_pages_the_gpu():
            free = min(free, self._free_by_nvidia_smi())
        # Our own caps limit their jobs, not what is free.
        is_capped = bool(_caps[self.device])
        limit = _uncapped[self.device][0] if is_capped else driver().get_per_process_memory_fraction(self.device)
        allowed = min(free + driver().memory_reserved(self.device), int(limit * self.total_bytes))
        return allowed - driver().memory_allocated(self.device)

    def reset_peaks(self) -> None:
        driver().reset_peak_memory_stats(self.device)

    def peaks(self) -> tuple[int, int]:
        """Return the peak bytes in tensors and workspace, and the peak bytes that the allocator has reserved."""
        return driver().max_memory_allocated(self.device), driver().max_memory_reserved(self.device)

    @contextmanager
    def capped(self, size: int) -> Iterator[None]:
        """Let the block take `size` more bytes.

        At the cap the allocator frees its cache and cuDNN picks leaner algorithms. Without one they would
        take a neighbour's room, and Windows would page the GPU's memory to RAM, which is many times slower.
        """
        with ExitStack() as stack:
            with _caps_lock:
                if not _caps[self.device]:
                    limit = driver().get_per_process_memory_fraction(self.device)
                    _uncapped[self.device] = limit, driver().memory_reserved(self.device)
                _caps[self.device].append(size)
                stack.callback(self._uncap, size)
                self._apply_caps()
            yield

    def _uncap(self, size: int) -> None:
        with _caps_lock:
            _caps[self.device].remove(size)
            self._apply_caps()
            # Each thread's cuBLAS keeps a workspace, which pins the allocator's block that it lies in.
            if KIND == "cuda" and not any(_caps.values()):
                torch._C._cuda_clearCublasWorkspaces()
        release_cache()

    def _apply_caps(self) -> None:
        limit, in_use = _uncapped[self.device]
        if _caps[self.device]:
            limit = min(limit, (in_use + sum(_caps[self.device])) / self.total_bytes)
        driver().set_per_process_memory_fraction(float(limit), self.device)


def _windows_pages_the_gpu() -> bool:
    """Detect WDDM, under which CUDA counts as free what Windows could page out of other programs. WSL uses it too."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def _gpu_count() -> int:
    return driver().device_count() if driver().is_available() else 0


def gpu_names() -> list[str]:
    """Name the GPUs in the order of their indices. If CUDA cannot start there are none, whatever torch counts."""
    try:
        return [driver().get_device_properties(n).name for n in range(_gpu_count())]
    except _START_ERRORS:
        return []


def find_gpu(name: str) -> Gpu | None:
    """Return the GPU that the setting `device` names, or None for the CPU."""
    if name == "cpu" or (name == "auto" and not _gpu_count()):
        return None
    try:
        return _gpu_named(name)
    except _START_ERRORS as error:
        raise NoGpuError(f"CUDA cannot start ({error}). Run 'lowmem doctor', or set 'device' to cpu.") from error


def _gpu_named(name: str) -> Gpu:
    count = _gpu_count()
    index = int(name.partition(":")[2] or (driver().current_device() if count else 0))
    if index >= count:
        raise NoGpuError(
            f"device cannot be {name!r}: this torch sees {count} GPUs. Use 'auto' or 'cpu', or run 'lowmem doctor'."
        )
    properties = driver().get_device_properties(index)
    capability = (properties.major, properties.minor)
    if not torch.version.hip and not supports_gpu(driver().get_arch_list(), capability):
        raise NoGpuError(
            f"torch {torch.__version__} has no code for the {properties.name}. "
            "'lowmem doctor' prints the command that mends this. Until then, set 'device' to cpu."
        )
    return Gpu(torch.device(KIND, index), properties.name, capability, properties.total_memory, str(properties.uuid))


class NoGpuError(LowmemError):
    """The GPU that was asked for cannot be used."""


def release_cache(collect: bool = False) -> None:
    """Hand unused blocks back to the GPU, for Slicer or another job. `collect` frees dead reference cycles first."""
    if driver().is_initialized():
        if collect:
            gc.collect()
        driver().empty_cache()
        if KIND == "cuda":  # Torch keeps pinned RAM for reuse too.
            torch._C._host_emptyCache()
