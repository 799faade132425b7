"""Turn the blocks of a mask into slabs, and those into the file that a request asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.inference.clicks import Prompt
from lowmem.inference.parts import Segmenter
from lowmem.inference.planning import RunPlanner
from lowmem.inference.request import Request
from lowmem.memory.job import Job
from lowmem.postprocessing.centroids import Centroids
from lowmem.postprocessing.components import largest_components
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.settings.schema import RunSettings
from lowmem.volumes.files import write_volume, written_extension
from lowmem.volumes.geometry import Box, Geometry, Size
from lowmem.volumes.volume import Volume


@contextmanager
def mask_slabs(
    scan: Entry,
    file_geometry: Geometry,
    segmenter: Segmenter,
    job: Job[RunPlanner],
    cache: Cache,
    box: Box | None = None,
    clicks: Clicks = NO_CLICKS,
    memo: Memo | None = None,
) -> Iterator[Iterator[np.ndarray]]:
    """Give the finished mask as consecutive (I, J, thickness) slabs of class numbers, with the file's axes."""
    planner, plan = job.planner, job.plan
    scratch_bytes = planner.scratch_bytes(plan) + planner.mask_scratch_bytes(plan, file_geometry, segmenter.passes)
    cache.evictor.make_scratch_room(scratch_bytes, f"the Run on {scan.source.name}")
    with ExitStack() as stack:
        blocks = stack.enter_context(closing(segmenter.blocks(scan, box, clicks, memo)))
        may_overlap = not (planner.mode.covers_scan and segmenter.covers_once)
        slabs = file_slabs(blocks, file_geometry, cache.root, plan.mask_spill_bytes, box, may_overlap)
        stack.enter_context(closing(slabs))
        if planner.filters_components:
            slabs = stack.enter_context(
                closing(largest_components(slabs, cache.root, by_faces=planner.pipeline_largest_cc))
            )
        yield slabs


@dataclass(frozen=True)
class Output:
    """An output is made before the Run's work starts, so that what cannot be written is refused at once."""

    volume: Volume
    request: Request
    prompt: Prompt
    settings: RunSettings

    @property
    def labels(self) -> dict[str, int]:
        """Return each label's value in the file."""
        return self.prompt.labels if self.request.declared_values else self.prompt.numbered_labels

    def notes(self) -> Iterator[str]:
        volume, request, prompt = self.volume, self.request, self.prompt
        is_tilted = volume.geometry.shear * max(volume.geometry.shape) > 1 and not volume.untilted
        if is_tilted and written_extension(request.output).startswith(".nii"):
            yield (
                f"{volume.path} has tilted axes, which Slicer drops from a NIfTI file. For Slicer, write a .nrrd mask."
            )
        numbered, declared = prompt.numbered_labels, prompt.labels
        if request.declared_values is None and (
            name := next((n for n in declared if numbered[n] != declared[n]), None)
        ):
            yield (
                f"The mask numbers its labels from 1, so {name} is {numbered[name]}, where the model declares and the "
                f"command writes {declared[name]}. Pass declared_values=True for those, or False for these."
            )

    def write(self, slabs: Iterator[np.ndarray]) -> dict[str, Size]:
        """Write the slabs of `mask_slabs`, and return the (I, J, K) centre of each label that was found."""
        volume, request, labels, centroids = self.volume, self.request, self.labels, Centroids()
        values = np.array([0, *labels.values()], np.min_scalar_type(max(labels.values())))
        # A network's class becomes a place among the mask's labels, and that place becomes a value in the file.
        mask = _renumbered(centroids.watching(_renumbered(slabs, np.array(self.prompt.numbers, np.uint8))), values)
        path, geometry = request.output, volume.geometry
        write_volume(path, geometry, values.dtype, mask, volume.untilted, compress=request.compress, segments=labels)
        return {list(labels)[number - 1]: centre for number, centre in centroids.by_class().items()}


def _renumbered(slabs: Iterator[np.ndarray], table: np.ndarray) -> Iterator[np.ndarray]:
    return slabs if (table == np.arange(len(table))).all() else (table[slab] for slab in slabs)
