"""From a scan's file to its mask's file."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowmem.cache.store import Cache
from lowmem.errors import LowmemError
from lowmem.inference.predict import load_network, predict
from lowmem.inference.slabs import file_slabs
from lowmem.memory.placement import using_device
from lowmem.models.model import Model
from lowmem.volumes.files import open_volume, split_name, write_volume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    path: Path
    labels: dict[str, int]  # the value of each name in the mask
    weights: Path
    seconds: float
    notes: list[str]  # what the user should know about the weights and settings that were used


def segment(scan: str | Path, model: Model, output: str | Path, *, declared_values: bool = False) -> Segmentation:
    """Write the mask of `scan` to `output`, on the scan's grid, as the NIfTI or NRRD that its name calls for.

    Labels are numbered from 1 in the model's order, or with `declared_values` as in its setting `labels`.
    A file at `output` is replaced, once the new one is whole.
    """
    start = time.monotonic()
    scan, output = Path(scan), Path(output)
    geometry = open_volume(scan).geometry
    split_name(output)
    if output.exists() and output.samefile(scan):
        raise LowmemError(f"The mask would overwrite the scan {scan}. Choose another output.")
    served = model.served()
    for note in served.notes:
        logger.warning("%s", note)
    settings = served.settings
    labels = settings.labels if declared_values else settings.class_numbers
    values = np.array([0, *labels.values()], np.min_scalar_type(max(labels.values())))
    renumbered = (values != np.arange(len(values))).any()

    with using_device(settings):
        cache = Cache(settings.cache_dir)
        network = load_network(served)
        slabs = file_slabs(predict(cache.scan(scan), network, settings), geometry, cache.root)
        write_volume(output, geometry, values.dtype, (values[slab] if renumbered else slab for slab in slabs))
    return Segmentation(output, dict(labels), served.checkpoint.path, time.monotonic() - start, served.notes)
