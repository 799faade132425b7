"""How much memory a job may take."""

import math
from dataclasses import dataclass

from lowmem.memory.card import Card
from lowmem.memory.ram import free_ram
from lowmem.models.settings import Settings
from lowmem.units import GIB, MIB

CONTEXT_BYTES = 384 * MIB  # that the driver takes from the card for each process
# Left free on a card: for Slicer's views, and for the kernels that CUDA loads on their first use.
HEADROOM_BYTES = 512 * MIB
_RAM_HEADROOM_SHARE = 0.1


@dataclass(frozen=True)
class Budget:
    card: Card | None  # None for a job on the CPU
    gpu_bytes: float
    ram_bytes: float  # above the idle process
    is_shared: bool = False  # whether training holds a part of the card, which `gpu_bytes` leaves out


def find_budget(settings: Settings, card: Card | None, card_is_idle: bool = False) -> Budget:
    """The stated budgets, or else what is free now.

    With `card_is_idle` the card is taken to be empty, which spares this process a CUDA context.
    """
    ram_bytes = settings.ram_budget or free_ram() - min(int(_RAM_HEADROOM_SHARE * free_ram()), GIB)
    if card is None:
        return Budget(None, math.inf, ram_bytes)
    if settings.gpu_budget:
        return Budget(card, settings.gpu_budget, ram_bytes)
    free = card.total_bytes - CONTEXT_BYTES if card_is_idle else card.free_bytes()
    return Budget(card, max(free - HEADROOM_BYTES, 0), ram_bytes)
