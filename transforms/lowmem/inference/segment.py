"""From a scan's file to its mask's file."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowmem.cache.store import Cache
from lowmem.errors import LowmemError
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import load_network, predict
from lowmem.inference.slabs import file_slabs
from lowmem.memory.job import start_job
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
    memory: dict[str, Any] = field(default_factory=dict)  # planned and measured peaks, and where each stage ran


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

    cache = Cache(settings.cache_dir)
    with start_job(settings, partial(RunPlanner, settings, [geometry]), cache.root) as job:
        network = load_network(served)
        with closing(predict(cache.scan(scan), network, settings, job.ladder)) as blocks:
            slabs = file_slabs(blocks, geometry, cache.root, job.plan.mask_shelf_bytes)
            write_volume(output, geometry, values.dtype, (values[slab] if renumbered else slab for slab in slabs))
        memory = job.report()
    notes = served.notes + memory["notes"]
    return Segmentation(output, dict(labels), served.checkpoint.path, time.monotonic() - start, notes, memory)
