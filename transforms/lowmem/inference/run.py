"""Run one model on one scan, from the scan's header to the mask's file."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.inference.clicks import NamedClicks, Prompt, make_prompt
from lowmem.inference.input_modes import input_mode
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import predict
from lowmem.inference.resident import loaded_network, served_now, weights_identity
from lowmem.inference.scan_checks import check_scan
from lowmem.memory.job import Job, start_job
from lowmem.models.model import Model, Served
from lowmem.postprocessing.centroids import Centroids
from lowmem.postprocessing.components import largest_components
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.settings.schema import RunSettings
from lowmem.volumes.files import write_volume, written_extension
from lowmem.volumes.geometry import Box, Geometry, Size
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """`lowmem.segment` returns this record of the mask that it has written."""

    path: Path
    labels: dict[str, int]  # Each name has this value in the mask.
    weights: Path
    seconds: float
    notes: list[str]  # The user should know these things about the scan, the weights and the settings.
    memory: dict[str, Any] = field(default_factory=dict)  # It has planned and measured peaks, and each stage's device.
    centroids: dict[str, Size] = field(default_factory=dict)  # Each label that was found has its (I, J, K) centre.


@dataclass(frozen=True)
class Request:
    """A request says what is asked of a model. Its box and clicks are in RAS order."""

    output: Path
    box: Box | None
    clicks: NamedClicks
    declared_values: bool | None = False  # It is None if the caller has not chosen.
    pipeline_largest_cc: bool = False  # A pipeline wants only the largest components of the finished mask.
    clicks_reach_across: bool = False  # Clicks that the stage before has made also count in the slices nearby.
    compress: bool = True


def run_model(volume: Volume, model: Model, request: Request) -> Segmentation:
    """Check the scan, plan the memory, cache the scan, predict, and write the mask slab by slab."""
    start, served = time.monotonic(), served_now(model)
    settings, geometry, centroids = served.settings, volume.geometry, Centroids()
    check_scan(volume, settings)
    prompt = make_prompt(input_mode(settings), request.clicks, model.name)
    labels = prompt.labels if request.declared_values else prompt.numbered_labels
    values = np.array([0, *labels.values()], np.min_scalar_type(max(labels.values())))

    with start_run(settings, [geometry], pipeline_largest_cc=request.pipeline_largest_cc) as (cache, job):
        network, scan = loaded_network(served), cache.scan_of(volume)
        notes = [*served.notes, *_notes_on_output(volume, request, prompt), *scan.notes, *served.notes_on(scan)]
        for note in notes:
            logger.warning("%s", note)
        clicks, memo = replace(prompt.clicks, reach_across=request.clicks_reach_across), _memo(scan, model, served)
        with mask_slabs(scan, geometry, network, job, cache, request.box, clicks, memo) as slabs:
            # A network's class becomes a place among the mask's labels, and that place becomes a value in the file.
            numbered = centroids.watching(_renumbered(slabs, np.array(prompt.numbers, np.uint8)))
            mask, output = _renumbered(numbered, values), request.output
            write_volume(
                output, geometry, values.dtype, mask, volume.untilted, compress=request.compress, segments=labels
            )
        memory = job.report()

    centres = {list(labels)[number - 1]: centre for number, centre in centroids.by_class().items()}
    seconds = time.monotonic() - start
    return Segmentation(output, labels, served.checkpoint.path, seconds, notes + memory["notes"], memory, centres)


@contextmanager
def start_run(
    settings: RunSettings,
    scans: Sequence[Geometry],
    *,
    is_long_running: bool = False,
    pipeline_largest_cc: bool = False,
) -> Iterator[tuple[Cache, Job[RunPlanner]]]:
    """Open the cache and plan one job's memory for these scans. Other Runs do not wait for a long-running job."""
    planner = partial(RunPlanner, settings, scans, pipeline_largest_cc=pipeline_largest_cc)
    with (
        Cache(settings.cache_dir, settings.cache_limit) as cache,
        start_job(settings, planner, cache.root, is_long_running=is_long_running) as job,
    ):
        yield cache, job


@contextmanager
def mask_slabs(
    scan: Entry,
    file_geometry: Geometry,
    network: torch.nn.Module,
    job: Job[RunPlanner],
    cache: Cache,
    box: Box | None = None,
    clicks: Clicks = NO_CLICKS,
    memo: Memo | None = None,
) -> Iterator[Iterator[np.ndarray]]:
    """Give the finished mask as consecutive (I, J, thickness) slabs of class numbers, with the file's axes."""
    planner, plan = job.planner, job.plan
    scratch_bytes = planner.scratch_bytes(plan) + planner.mask_scratch_bytes(plan, file_geometry)
    cache.evictor.make_scratch_room(scratch_bytes, f"the Run on {scan.source.name}")
    with ExitStack() as stack:
        blocks = stack.enter_context(closing(predict(scan, network, planner.settings, job.fallback, box, clicks, memo)))
        slabs = file_slabs(blocks, file_geometry, cache.root, plan.mask_spill_bytes, box, not planner.mode.covers_scan)
        stack.enter_context(closing(slabs))
        if planner.filters_components:
            slabs = stack.enter_context(
                closing(largest_components(slabs, cache.root, by_faces=planner.pipeline_largest_cc))
            )
        yield slabs


def _notes_on_output(volume: Volume, request: Request, prompt: Prompt) -> Iterator[str]:
    is_tilted = volume.geometry.shear * max(volume.geometry.shape) > 1 and not volume.untilted
    if is_tilted and written_extension(request.output).startswith(".nii"):
        yield f"{volume.path} has tilted axes, which Slicer drops from a NIfTI file. For Slicer, write a .nrrd mask."
    numbered, declared = prompt.numbered_labels, prompt.labels
    if request.declared_values is None and (name := next((n for n in declared if numbered[n] != declared[n]), None)):
        yield (
            f"The mask numbers its labels from 1, so {name} is {numbered[name]}, where the model declares and the "
            f"command writes {declared[name]}. Pass declared_values=True for those, or False for these."
        )


def _memo(scan: Entry, model: Model, served: Served) -> Memo | None:
    """Return a store for the windows' masks, if the model's next Run is likely to differ only by a click."""
    if not served.settings.click_channels:
        return None
    identity = weights_identity(served, "overlap", "padding", "speed", "precision")
    return Memo(scan, f"windows of {model.published_path}", f"{identity} {version('radiology-lowmem')}")


def _renumbered(slabs: Iterator[np.ndarray], table: np.ndarray) -> Iterator[np.ndarray]:
    return slabs if (table == np.arange(len(table))).all() else (table[slab] for slab in slabs)
