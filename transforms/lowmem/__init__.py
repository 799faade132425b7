"""Train and run segmentation models in memory that follows the window, not the scan.

The names in `__all__` are the public interface. The subpackages are internal.
"""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowmem import compat
from lowmem.errors import LowmemError as LowmemError

if TYPE_CHECKING:
    from lowmem.archive.fetch import fetch_from_archive as fetch_from_archive
    from lowmem.archive.store import store_in_archive as store_in_archive
    from lowmem.batch.measure import measure_masks as measure_masks
    from lowmem.batch.segment_batch import segment_batch as segment_batch
    from lowmem.data.cases import find_cases as find_cases
    from lowmem.evaluation.comparison import compare_weights as compare_weights
    from lowmem.evaluation.evaluate import evaluate as evaluate
    from lowmem.evaluation.masks import evaluate_masks as evaluate_masks
    from lowmem.inference.segment import segment as segment
    from lowmem.models.export import export_model as export_model
    from lowmem.models.loading import load_model as load_model
    from lowmem.models.pipeline import load_pipeline as load_pipeline
    from lowmem.monai_api.argmax import SlabArgmax as SlabArgmax
    from lowmem.monai_api.argmax import SlabArgmaxd as SlabArgmaxd
    from lowmem.monai_api.devices import OnDevice as OnDevice
    from lowmem.monai_api.devices import OnDeviced as OnDeviced
    from lowmem.monai_api.devices import ToDeviceIfFits as ToDeviceIfFits
    from lowmem.monai_api.devices import ToDeviceIfFitsd as ToDeviceIfFitsd
    from lowmem.monai_api.inferer import StreamingInferer as StreamingInferer
    from lowmem.monai_api.patches import CachedPatchDataset as CachedPatchDataset
    from lowmem.monai_api.patches import LoadCachedPatch as LoadCachedPatch
    from lowmem.monai_api.patches import LoadCachedPatchd as LoadCachedPatchd
    from lowmem.monai_api.spacing import SlabSpacing as SlabSpacing
    from lowmem.monai_api.spacing import SlabSpacingd as SlabSpacingd
    from lowmem.training.cross_validation import cross_validate as cross_validate
    from lowmem.training.trainer import train as train
    from lowmem.utils.progress import Progress as Progress
    from lowmem.utils.progress import report_progress as report_progress

# Torch maps each large tensor anew, and in pages of 4 KiB that takes as long as the arithmetic on it. It reads this
# variable once, when it makes its first tensor.
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# By default OpenMP's threads spin for milliseconds. While another program uses a core, each operation then waits for a
# time slice. These spins only bridge the gap between two operations. Both variables are read when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Importing MONAI imports MLflow, which would then give this machine an identifier for its usage reports.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

compat.install()

# Imported on first use: `lowmem doctor` and run.py have to work where torch or MONAI is broken or missing.
_HOMES = {
    "segment": "inference.segment",
    "segment_batch": "batch.segment_batch",
    "measure_masks": "batch.measure",
    "load_model": "models.loading",
    "load_pipeline": "models.pipeline",
    "find_cases": "data.cases",
    "train": "training.trainer",
    "cross_validate": "training.cross_validation",
    "evaluate": "evaluation.evaluate",
    "evaluate_masks": "evaluation.masks",
    "compare_weights": "evaluation.comparison",
    "export_model": "models.export",
    "fetch_from_archive": "archive.fetch",
    "store_in_archive": "archive.store",
    "report_progress": "utils.progress",
    "Progress": "utils.progress",
    "SlabArgmax": "monai_api.argmax",
    "SlabArgmaxd": "monai_api.argmax",
    "OnDevice": "monai_api.devices",
    "OnDeviced": "monai_api.devices",
    "ToDeviceIfFits": "monai_api.devices",
    "ToDeviceIfFitsd": "monai_api.devices",
    "StreamingInferer": "monai_api.inferer",
    "CachedPatchDataset": "monai_api.patches",
    "LoadCachedPatch": "monai_api.patches",
    "LoadCachedPatchd": "monai_api.patches",
    "SlabSpacing": "monai_api.spacing",
    "SlabSpacingd": "monai_api.spacing",
}
__all__ = ["LowmemError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowmem' has no attribute {name!r}")
    return getattr(import_module(f"lowmem.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
