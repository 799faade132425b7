"""Which device runs the network, and which one does the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lowmem.errors import LowmemError
from lowmem.models.settings import Settings, as_text


@dataclass(frozen=True)
class Placement:
    network: torch.device
    work: torch.device  # preprocessing, blending and restoring in Run; augmentation in Train

    @classmethod
    def of(cls, settings: Settings) -> "Placement":
        device = choose_device(settings.device)
        return cls(device, device if settings.all_in_gpu else torch.device("cpu"))


def choose_device(name: str) -> torch.device:
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if cards else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= cards:
        raise LowmemError(f"device cannot be {name!r}: this torch sees {cards} CUDA cards. Use 'auto' or 'cpu'.")
    return device


@contextmanager
def using_device(settings: Settings) -> Iterator[None]:
    """Explain a full card, and hand its cached blocks back afterwards, for Slicer or the trainer."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LowmemError(
            f"The GPU ran out of memory with roi_size {as_text(settings.roi_size)}. Close other programs that use "
            "it, turn 'all_in_gpu' off, set 'device' to cpu, or train with a smaller 'batch_size' or 'roi_size'."
        ) from error
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
