"""From a cached scan to the slabs of its finished mask, for Run and for `evaluate`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.store import Cache
from lowmem.inference.components import largest_components
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import predict
from lowmem.inference.slabs import file_slabs
from lowmem.memory.job import Job
from lowmem.volumes.geometry import Box, Geometry


@contextmanager
def mask_slabs(
    scan: Entry, file: Geometry, network: torch.nn.Module, job: Job[RunPlanner], cache: Cache, box: Box | None = None
) -> Iterator[Iterator[np.ndarray]]:
    """Consecutive (I, J, thickness) slabs of class numbers, with the axes of `file`."""
    planner, plan = job.planner, job.plan
    scratch_bytes = planner.scratch_bytes(plan) + planner.mask_scratch_bytes(plan, file)
    cache.upkeep.make_scratch_room(scratch_bytes, f"the Run on {scan.source.name}")
    with ExitStack() as stack:
        blocks = stack.enter_context(closing(predict(scan, network, planner.settings, job.ladder, box)))
        slabs = stack.enter_context(closing(file_slabs(blocks, file, cache.root, plan.mask_shelf_bytes, box)))
        if planner.settings.largest_cc:
            slabs = stack.enter_context(closing(largest_components(slabs, cache.root)))
        yield slabs
