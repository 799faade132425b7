"""Run SAM 2 on one scan, from the prompts to the mask's file."""

import logging
import math
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from lowmem.cache.entry import Entry
from lowmem.cache.memo import TileMemo
from lowmem.cache.store import Cache
from lowmem.errors import LowmemError
from lowmem.inference.output import Output
from lowmem.inference.request import Request
from lowmem.inference.resident import loaded_sam
from lowmem.inference.run import Segmentation
from lowmem.inference.sam.crops import crops, slice_step
from lowmem.inference.sam.planning import SamPlanner
from lowmem.inference.sam.predictor import SamPredictor
from lowmem.inference.sam.prompts import SlicePrompts, sam_prompt, slice_prompts
from lowmem.inference.sam.propagation import CutOffError, Propagation
from lowmem.inference.sam.slice_logits import SliceLogits
from lowmem.memory.job import Job, start_job
from lowmem.memory.spill import SpillBuffer
from lowmem.models.checkpoint import version_of
from lowmem.models.sam import SamModel
from lowmem.networks.sam import Sam
from lowmem.postprocessing.components import component_scratch_bytes, largest_components
from lowmem.postprocessing.slabs import file_slabs
from lowmem.utils.text import list_text
from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)

_FEATURE_BYTES = 512 * MIB  # The cache keeps so much of the latest features of a scan, or a quarter of its limit.


def run_sam(volume: Volume, model: SamModel, request: Request) -> Segmentation:
    """Check the prompts, fetch the weights, plan the memory, cache the scan, find the object, and write its mask."""
    start, settings, file = time.monotonic(), model.run_settings(), volume.geometry
    prompt = sam_prompt(request, model)
    prompts = slice_prompts(prompt.clicks, request.box, file, settings, model.is_3d)
    output = Output(volume, request, prompt, settings, model.name)
    network, weights = loaded_sam(model), model.served_path()

    with ExitStack() as stack:
        cache = stack.enter_context(Cache(settings.cache_dir, settings.cache_limit))
        job = stack.enter_context(start_job(settings, partial(SamPlanner, model, network, [file]), cache.root))
        scan = cache.scan_of(volume)
        scratch_bytes = math.prod(file.shape) + settings.largest_cc * component_scratch_bytes(file.shape)
        cache.evictor.make_scratch_room(scratch_bytes, f"the Run on {scan.source.name}")
        found, notes = _find(scan, model, network, weights, prompts, job, stack)
        if found.is_empty:  # Slicer would erase the segment, and show no warning.
            raise LowmemError(
                f"SAM 2 has found nothing at that prompt in {volume.path.name}. Click inside the object, draw a "
                "tighter box, or set 'sam_window' to the range of values in which you see it."
            )
        slabs = file_slabs(found.blocks(), file, cache.root, job.plan.mask_spill_bytes, may_overlap=True)
        stack.enter_context(closing(slabs))
        if settings.largest_cc:
            slabs = stack.enter_context(closing(largest_components(slabs, cache.root)))
        centres, about_file = output.write_slabs(scan, slabs, cache)
        notes = [*output.notes(), *scan.notes, *notes, *_notes_on_clicks(found, prompts, file), *about_file]
        for note in notes:
            logger.warning("%s", note)
        memory = job.report()

    seconds = time.monotonic() - start
    return Segmentation(request.output, output.labels, weights, seconds, notes + memory["notes"], memory, centres)


def _find(
    scan: Entry,
    model: SamModel,
    network: Sam,
    weights: Path,
    prompts: SlicePrompts,
    job: Job[SamPlanner],
    stack: ExitStack,
) -> tuple[SliceLogits, list[str]]:
    """Try ever wider crops until one holds the object. Return its logits, which last as long as `stack`, and notes."""
    settings, notes = model.run_settings(), []
    if scan.channels > 1:
        notes.append(f"{scan.source} has {scan.channels} channels, and SAM 2 is shown the first.")
    memo_bytes = min(_FEATURE_BYTES, (settings.cache_limit or 4 * _FEATURE_BYTES) // 4)
    memo = TileMemo(scan, f"features of {model.name}", f"{weights} {version_of(weights)} {version('radiology-lowmem')}")
    predictor = SamPredictor(network, job.fallback, memo, memo_bytes)
    goes_both_ways = model.is_3d and settings.sam_direction == "both"
    views, width_mm = crops(scan, prompts, model, predictor)
    for view in views:
        step = slice_step(view, prompts, width_mm, settings.sam_step) if goes_both_ways else 1
        spill = stack.enter_context(SpillBuffer(job.plan.spill_bytes, scan.folder.parent))
        found = SliceLogits(view, spill, step, prompts.box if goes_both_ways and prompts.has_depth else None)
        propagation = Propagation(predictor, prompts, found, may_widen=view is not views[-1])
        with suppress(CutOffError):
            if goes_both_ways:
                propagation.both_ways()
            elif model.is_3d:
                propagation.forward()
            else:
                propagation.in_slices(prompts.slices_for_2d())
            break
    if propagation.is_cut_off:
        notes.append(f"The object goes on beyond the {view.side_mm:.0f} mm of a slice that SAM 2 is shown. Draw a box.")
    return found, notes


def _notes_on_clicks(found: SliceLogits, prompts: SlicePrompts, file: Geometry) -> list[str]:
    if not len(missed := found.missed(prompts.clicks)):
        return []
    places = list_text([str(voxel) for voxel in prompts.in_file(missed.voxels, file)])
    return [f"SAM 2 has not followed the click(s) at {places}. Click again beside them, or paint there."]
