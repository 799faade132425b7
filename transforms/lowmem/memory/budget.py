"""Find how much memory a job may take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowmem.devices.gpu import CONTEXT_BYTES, Gpu
from lowmem.devices.ram import free_ram
from lowmem.memory.claims import Claim
from lowmem.settings.schema import ResourceSettings
from lowmem.utils.units import GIB, MIB

# This much stays free on a GPU, for Slicer's views and for the kernels that CUDA loads on their first use.
HEADROOM_BYTES = 512 * MIB
_RAM_HEADROOM_SHARE = 0.1


@dataclass(frozen=True)
class Budget:
    gpu: Gpu | None  # None for a job on the CPU
    gpu_bytes: float
    ram_bytes: float  # above the idle process
    is_stated: bool = False  # whether `gpu_budget` is what limits `gpu_bytes`, and not the GPU
    claimed_bytes: int = 0  # by other jobs, which `gpu_bytes` leaves out
    free_bytes: int = 0  # on the GPU, beside their claims


def find_budget(settings: ResourceSettings, gpu: Gpu | None, free_bytes: int, others: Sequence[Claim] = ()) -> Budget:
    """Return the stated budgets, or else what is free now. `free_bytes` is what is free on the GPU."""
    ram = free_ram()
    ram_bytes = settings.ram_budget or ram - min(int(_RAM_HEADROOM_SHARE * ram), GIB)
    if gpu is None:
        return Budget(None, math.inf, ram_bytes)
    # A trainer holds less than its share between its steps, so what is free now says too little.
    free = min([free_bytes, *(claim.left_bytes - CONTEXT_BYTES for claim in others)])
    claimed = sum(claim.share_bytes for claim in others)
    wanted = settings.gpu_budget - claimed if settings.gpu_budget else free - HEADROOM_BYTES
    is_stated = bool(settings.gpu_budget) and wanted <= free
    return Budget(gpu, max(min(wanted, free), 0), ram_bytes, is_stated, claimed, free)
