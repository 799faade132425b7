"""Train and run segmentation models in memory that follows the window, not the scan.

The names in `__all__` are the public interface. The subpackages are internal.
"""

from lowmem.errors import LowmemError
from lowmem.inference.segment import segment
from lowmem.models.loading import load_model
from lowmem.training.cases import find_cases
from lowmem.training.trainer import train
from lowmem.training.validation import evaluate

__all__ = ["LowmemError", "evaluate", "find_cases", "load_model", "segment", "train"]
