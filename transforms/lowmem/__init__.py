"""Train and run segmentation models in memory that follows the window, not the scan.

The names in `__all__` are the public interface. The subpackages are internal.
"""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowmem.errors import LowmemError as LowmemError

if TYPE_CHECKING:
    from lowmem.bundle.argmax import SlabArgmax as SlabArgmax
    from lowmem.bundle.argmax import SlabArgmaxd as SlabArgmaxd
    from lowmem.bundle.devices import OnDevice as OnDevice
    from lowmem.bundle.devices import OnDeviced as OnDeviced
    from lowmem.bundle.devices import ToDeviceIfFits as ToDeviceIfFits
    from lowmem.bundle.devices import ToDeviceIfFitsd as ToDeviceIfFitsd
    from lowmem.bundle.inferer import StreamingInferer as StreamingInferer
    from lowmem.bundle.patches import CachedPatchDataset as CachedPatchDataset
    from lowmem.bundle.patches import LoadCachedPatch as LoadCachedPatch
    from lowmem.bundle.patches import LoadCachedPatchd as LoadCachedPatchd
    from lowmem.bundle.spacing import SlabSpacing as SlabSpacing
    from lowmem.bundle.spacing import SlabSpacingd as SlabSpacingd
    from lowmem.inference.segment import segment as segment
    from lowmem.models.loading import load_model as load_model
    from lowmem.models.pipeline import load_pipeline as load_pipeline
    from lowmem.training.cases import find_cases as find_cases
    from lowmem.training.evaluation import evaluate as evaluate
    from lowmem.training.trainer import train as train

# Torch maps each large tensor anew, and in pages of 4 KiB that takes as long as the arithmetic on it. It reads this
# variable once, when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Imported on first use: `lowmem doctor` and run.py have to work where torch or MONAI is broken or missing.
_HOMES = {
    "segment": "inference.segment",
    "load_model": "models.loading",
    "load_pipeline": "models.pipeline",
    "find_cases": "training.cases",
    "train": "training.trainer",
    "evaluate": "training.evaluation",
    "SlabArgmax": "bundle.argmax",
    "SlabArgmaxd": "bundle.argmax",
    "OnDevice": "bundle.devices",
    "OnDeviced": "bundle.devices",
    "ToDeviceIfFits": "bundle.devices",
    "ToDeviceIfFitsd": "bundle.devices",
    "StreamingInferer": "bundle.inferer",
    "CachedPatchDataset": "bundle.patches",
    "LoadCachedPatch": "bundle.patches",
    "LoadCachedPatchd": "bundle.patches",
    "SlabSpacing": "bundle.spacing",
    "SlabSpacingd": "bundle.spacing",
}
__all__ = ["LowmemError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowmem' has no attribute {name!r}")
    return getattr(import_module(f"lowmem.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
