"""From a cached scan to the slabs of its finished mask, for Run and for `evaluate`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import predict
from lowmem.memory.job import Job
from lowmem.postprocessing.components import largest_components
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.volumes.geometry import Box, Geometry


@contextmanager
def mask_slabs(
    scan: Entry,
    file: Geometry,
    network: torch.nn.Module,
    job: Job[RunPlanner],
    cache: Cache,
    box: Box | None = None,
    clicks: Clicks = NO_CLICKS,
    memo: Memo | None = None,
) -> Iterator[Iterator[np.ndarray]]:
    """Consecutive (I, J, thickness) slabs of class numbers, with the axes of `file`."""
    planner, plan, settings = job.planner, job.plan, job.planner.settings
    scratch_bytes = planner.scratch_bytes(plan) + planner.mask_scratch_bytes(plan, file)
    cache.evictor.make_scratch_room(scratch_bytes, f"the Run on {scan.source.name}")
    with ExitStack() as stack:
        blocks = stack.enter_context(closing(predict(scan, network, settings, job.fallback, box, clicks, memo)))
        slabs = file_slabs(blocks, file, cache.root, plan.mask_spill_bytes, box, settings.is_cropped)
        stack.enter_context(closing(slabs))
        if planner.cleans_the_mask:
            slabs = stack.enter_context(closing(largest_components(slabs, cache.root, by_faces=planner.as_one)))
        yield slabs
