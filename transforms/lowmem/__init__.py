"""Train and run segmentation models in memory that follows the window, not the scan.

The names in `__all__` are the public interface. The subpackages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowmem.errors import LowmemError as LowmemError

if TYPE_CHECKING:
    from lowmem.inference.segment import segment as segment
    from lowmem.models.loading import load_model as load_model
    from lowmem.training.cases import find_cases as find_cases
    from lowmem.training.trainer import train as train
    from lowmem.training.validation import evaluate as evaluate

# Imported on first use: `lowmem doctor` and run.py have to work where torch or MONAI is broken or missing.
_HOMES = {
    "segment": "inference.segment",
    "load_model": "models.loading",
    "find_cases": "training.cases",
    "train": "training.trainer",
    "evaluate": "training.validation",
}
__all__ = ["LowmemError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowmem' has no attribute {name!r}")
    return getattr(import_module(f"lowmem.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
