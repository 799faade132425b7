"""One model's Run, from a scan's header to its mask's file."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.inference.clicks import NamedClicks, Prompt
from lowmem.inference.masks import mask_slabs
from lowmem.inference.planning import RunPlanner
from lowmem.inference.resident import identity_of, network_of, served_now
from lowmem.inference.scan_checks import check_scan
from lowmem.memory.job import start_job
from lowmem.models.model import Model, Served
from lowmem.postprocessing.centroids import Centroids
from lowmem.volumes.files import write_volume, written_extension
from lowmem.volumes.geometry import Box, Size
from lowmem.volumes.volume import Volume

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


@dataclass(frozen=True)
class Request:
    """What is asked of a model."""

    output: Path
    box: Box | None  # in RAS order
    clicks: NamedClicks
    declared_values: bool | None = False  # None if the caller has not chosen
    as_one: bool = False  # whether only the whole mask's largest components are kept, whatever the model does
    is_seeded: bool = False  # by the stage before. As in the stock pipeline, those clicks reach across slices.
    compress: bool = True


def run_model(volume: Volume, model: Model, order: Request) -> Segmentation:
    start, served = time.monotonic(), served_now(model)
    settings, geometry, centroids = served.settings, volume.geometry, Centroids()
    check_scan(volume, settings)
    prompt = Prompt.of(order.clicks, settings, model.name)
    names = list(prompt.labels)
    labels = prompt.labels if order.declared_values else {name: n for n, name in enumerate(names, start=1)}
    values = np.array([0, *labels.values()], np.min_scalar_type(max(labels.values())))

    notes, is_nifti = list(served.notes), written_extension(order.output).startswith(".nii")
    if geometry.shear * max(geometry.shape) > 1 and not volume.untilted and is_nifti:
        message = "has tilted axes, which Slicer drops from a NIfTI file. For Slicer, write a .nrrd mask."
        notes.append(f"{volume.path} {message}")
    if order.declared_values is None and (name := next((n for n in names if labels[n] != prompt.labels[n]), None)):
        notes.append(
            f"The mask numbers its labels from 1, so {name} is {labels[name]}, where the model declares and the "
            f"command writes {prompt.labels[name]}. Pass declared_values=True for those, or False for these."
        )

    planner = partial(RunPlanner, settings, [geometry], as_one=order.as_one)
    with Cache(settings.cache_dir, settings.cache_limit) as cache, start_job(settings, planner, cache.root) as job:
        network = network_of(served)
        cached = cache.scan_of(volume)
        notes += [*cached.notes, *served.notes_on(cached)]
        for note in notes:
            logger.warning("%s", note)
        memo, clicks = _memo(cached, model, served), replace(prompt.clicks, reach_across=order.is_seeded)
        with mask_slabs(cached, geometry, network, job, cache, order.box, clicks, memo) as slabs:
            numbered = centroids.watching(_renumbered(slabs, np.array(prompt.numbers, np.uint8)))
            mask = _renumbered(numbered, values)
            write_volume(
                order.output, geometry, values.dtype, mask, volume.untilted, compress=order.compress, segments=labels
            )
        memory = job.report()
    notes += memory["notes"]
    centres = {names[number - 1]: centre for number, centre in centroids.by_class().items()}
    return Segmentation(order.output, labels, served.checkpoint.path, time.monotonic() - start, notes, memory, centres)


def _memo(scan: Entry, model: Model, served: Served) -> Memo | None:
    """Of the windows' masks, for a model whose next Run is likely to differ by a click."""
    if not served.settings.click_channels:
        return None
    identity = identity_of(served, "overlap", "padding", "speed", "precision")
    return Memo(scan, f"windows of {model.published_path}", f"{identity} {version('radiology-lowmem')}")


def _renumbered(slabs: Iterator[np.ndarray], table: np.ndarray) -> Iterator[np.ndarray]:
    return slabs if (table == np.arange(len(table))).all() else (table[slab] for slab in slabs)
