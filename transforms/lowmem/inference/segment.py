"""From a scan's file to its mask's file."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowmem.cache.store import Cache
from lowmem.errors import LowmemError
from lowmem.inference.admission import admit
from lowmem.inference.centroids import Centroids
from lowmem.inference.masks import mask_slabs
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import load_network
from lowmem.inference.roi import box_of
from lowmem.memory.job import start_job
from lowmem.models.model import Model
from lowmem.transforms.model_input import ModelInput
from lowmem.volumes.files import open_volume, write_volume, written_extension
from lowmem.volumes.geometry import Size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    path: Path
    labels: dict[str, int]  # the value of each name in the mask
    weights: Path
    seconds: float
    notes: list[str]  # what the user should know about the scan, and the weights and settings that were used
    memory: dict[str, Any] = field(default_factory=dict)  # planned and measured peaks, and where each stage ran
    centroids: dict[str, Size] = field(default_factory=dict)  # of the labels that were found, as the file's indices


def segment(
    scan: str | Path,
    model: Model,
    output: str | Path,
    *,
    declared_values: bool = False,
    roi: Sequence[float] | None = None,
) -> Segmentation:
    """Write the mask of `scan` to `output`, on the scan's grid, as the NIfTI or NRRD that its name calls for.

    `scan` is a NIfTI, NRRD or MetaImage file, or the folder of a DICOM series.
    Labels are numbered from 1 in the model's order, or with `declared_values` as in its setting `labels`.
    With `roi`, the voxel indices `[i0, i1, j0, j1, k0, k1]`, only that box is segmented and the rest is background.
    A file at `output` is replaced, once the new one is whole.
    """
    start = time.monotonic()
    scan, output = Path(scan), Path(output)
    volume = open_volume(scan)
    extension = written_extension(output)
    if output.exists() and any(map(output.samefile, volume.files)):
        raise LowmemError(f"The mask would overwrite the scan {scan}. Choose another output.")
    box = None if roi is None else box_of(roi, volume)
    served = model.served()
    admit(volume, served.settings)
    settings = served.settings
    labels = settings.labels if declared_values else settings.class_numbers
    values = np.array([0, *labels.values()], np.min_scalar_type(max(labels.values())))
    renumbered = (values != np.arange(len(values))).any()

    geometry, centroids = volume.geometry, Centroids()
    notes = list(served.notes)
    if geometry.shear * max(geometry.shape) > 1 and not volume.untilted and extension.startswith(".nii"):
        notes.append(f"{scan} has tilted axes, which Slicer drops from a NIfTI file. For Slicer, write a .nrrd mask.")

    planner = partial(RunPlanner, settings, [geometry])
    with Cache(settings.cache_dir, settings.cache_limit) as cache, start_job(settings, planner, cache.root) as job:
        network = load_network(served)
        cached = cache.scan_of(volume)
        notes += [*cached.notes, *served.notes_on(cached)]
        for note in notes:
            logger.warning("%s", note)
        with mask_slabs(cached, geometry, network, job, cache, box) as slabs:
            numbered = (values[slab] if renumbered else slab for slab in centroids.watching(slabs))
            write_volume(output, geometry, values.dtype, numbered, volume.untilted)
        memory = job.report()
    notes += memory["notes"]
    centres = {list(labels)[number - 1]: centre for number, centre in centroids.by_class().items()}
    return Segmentation(output, dict(labels), served.checkpoint.path, time.monotonic() - start, notes, memory, centres)


def prepare(scan: Path, model: Model) -> None:
    """Do ahead of time what a Run on `scan` starts with: cache it and measure its intensities."""
    volume, settings = open_volume(scan), model.run_settings()
    admit(volume, settings)
    with Cache(settings.cache_dir, settings.cache_limit) as cache:
        ModelInput.of(cache.scan_of(volume), settings)
