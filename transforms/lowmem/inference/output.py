"""Write the blocks of a mask as a request asks: as a plain or layered file, DICOM, or a file for each structure."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.dicom_output.rtstruct import write_rtstruct
from lowmem.dicom_output.seg import write_seg
from lowmem.dicom_output.source import ReferencedSeries, source_series
from lowmem.errors import LowmemError
from lowmem.inference.clicks import Prompt
from lowmem.inference.decoding import decoder_for, labels_overlap
from lowmem.inference.parts import Segmenter
from lowmem.inference.planning import RunPlanner
from lowmem.inference.request import Request
from lowmem.memory.job import Job
from lowmem.postprocessing.centroids import Centroids
from lowmem.postprocessing.components import largest_components
from lowmem.postprocessing.slabs import file_slabs
from lowmem.postprocessing.structures import StructureMasks
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.mask_formats import DICOM_FORMATS, PER_STRUCTURE, SEG
from lowmem.settings.schema import RunSettings
from lowmem.utils.atomic import atomic_writes
from lowmem.utils.progress import with_progress
from lowmem.utils.text import list_text
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Box, Geometry, Size
from lowmem.volumes.names import LAYERED, split_name, structure_files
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


@contextmanager
def structure_masks(
    scan: Entry,
    file_geometry: Geometry,
    segmenter: Segmenter,
    job: Job[RunPlanner],
    cache: Cache,
    numbers: Mapping[int, int],
    box: Box | None = None,
    clicks: Clicks = NO_CLICKS,
    memo: Memo | None = None,
) -> Iterator[StructureMasks]:
    """Give the finished mask of each structure, with the file's axes. `numbers` has each wanted class's structure."""
    planner, settings = job.planner, segmenter.served.settings
    with StructureMasks(file_geometry.shape, cache.root) as masks:
        if labels_overlap(settings):
            # The masks take a bit a voxel within their bounds, which for real anatomy is well under a byte in all.
            scratch_bytes = planner.scratch_bytes(job.plan) + math.prod(file_geometry.shape)
            cache.evictor.make_scratch_room(scratch_bytes, f"the Run on {scan.source.name}")
            in_file = Orientation.of(file_geometry, "file")
            with closing(segmenter.blocks(scan, box, clicks, memo)) as blocks:
                for block in blocks:
                    start = tuple(span.start for span in in_file.box_from_ras(block.box))
                    masks.add(start, in_file.from_ras(block.classes), numbers)
            if settings.largest_cc or planner.pipeline_largest_cc:
                masks.keep_largest_components(by_faces=planner.pipeline_largest_cc)
        else:
            with mask_slabs(scan, file_geometry, segmenter, job, cache, box, clicks, memo) as slabs:
                masks.add_slabs(slabs, numbers)
        yield masks


def refuse_overwriting(scan: Volume, masks: Iterable[Path]) -> None:
    if any(mask.samefile(file) for mask in masks if mask.exists() for file in scan.files):
        raise LowmemError(f"The mask would overwrite the scan {scan.path}. Choose another output.")


def needs_layers(settings: RunSettings) -> bool:
    """Return whether the model's mask may have several labels in one voxel."""
    return labels_overlap(settings) and not settings.merged and len(settings.mask_labels) > 1


def check_output(output: Path, format: str, settings: RunSettings) -> None:
    """Refuse a format that cannot hold the model's labels."""
    if needs_layers(settings) and format in ("nifti", "nrrd"):
        raise LowmemError(
            f"The model's labels may overlap, and {output.name} can hold only one in each voxel. Write a {LAYERED} "
            "file, or a file for each structure (--per-structure), or DICOM. Or set painted=true, to have later labels "
            "cover earlier ones."
        )


@dataclass(frozen=True)
class Output:
    """An output is made before the Run's work starts, so that what cannot be written is refused at once."""

    volume: Volume
    request: Request
    prompt: Prompt
    settings: RunSettings
    model: str  # its name

    def __post_init__(self) -> None:
        decoder_for(self.settings)  # It refuses a wrong `paint_order`.
        check_output(self.request.output, self.request.format, self.settings)
        if self._series or not self.request.per_structure:
            return
        files = structure_files(self.request.output, self.labels).values()
        refuse_overwriting(self.volume, files)
        if in_the_way := next(filter(Path.is_dir, files), None):
            raise LowmemError(f"{in_the_way} is a folder, so its structure cannot be written. Choose another output.")

    @cached_property
    def _series(self) -> ReferencedSeries | None:
        """Return the series that a mask in DICOM refers to, and refuse a scan that is none."""
        return source_series(self.volume) if self.request.format in DICOM_FORMATS else None

    @property
    def labels(self) -> dict[str, int]:
        """Return each label's value in its file. In DICOM, each is a mask of its own."""
        if self.request.per_structure or self._series:
            return dict.fromkeys(self.prompt.labels, 1)
        return self.prompt.labels if self.request.declared_values else self.prompt.numbered_labels

    def notes(self) -> Iterator[str]:
        volume, request, prompt = self.volume, self.request, self.prompt
        if self._series:
            yield from self._series.notes
            return
        is_tilted = volume.geometry.shear * max(volume.geometry.shape) > 1 and not volume.untilted
        if is_tilted and request.format in ("nifti", PER_STRUCTURE):
            yield (
                f"{volume.path} has tilted axes, which Slicer drops from a NIfTI file. For Slicer, write a .nrrd mask."
            )
        if request.per_structure:
            files = structure_files(request.output, self.labels)
            if renamed := [f"{name!r} in {file.name}" for name, file in files.items() if split_name(file)[0] != name]:
                yield f"Not every label's name suits a file, so you will find {list_text(renamed)}."
            if self.settings.painted and needs_layers(self.settings.model_copy(update={"painted": False})):
                yield "The labels are painted, so each lacks what later ones cover. For whole ones, set painted=false."
            return
        numbered, declared = prompt.numbered_labels, prompt.labels
        if request.declared_values is None and (
            name := next((n for n in declared if numbered[n] != declared[n]), None)
        ):
            yield (
                f"The mask numbers its labels from 1, so {name} is {numbered[name]}, where the model declares and the "
                f"command writes {declared[name]}. Pass declared_values=True for those, or False for these."
            )

    def write(
        self, scan: Entry, segmenter: Segmenter, job: Job[RunPlanner], cache: Cache, clicks: Clicks, memo: Memo | None
    ) -> tuple[dict[str, Size], list[str]]:
        """Run the model and write its mask. Return the (I, J, K) centre of each label that was found, and any notes."""
        geometry, box, summary = self.volume.geometry, self.request.box, self.request.summary
        if not labels_overlap(self.settings):
            with mask_slabs(scan, geometry, segmenter, job, cache, box, clicks, memo) as slabs:
                return self.write_slabs(scan, slabs, cache)
        names = ["", *self.labels]
        if summary:
            summary.begin(scan, geometry, names[1:])
        numbers = {label: number for label, number in enumerate(self.prompt.numbers) if number}
        with structure_masks(scan, geometry, segmenter, job, cache, numbers, box, clicks, memo) as masks:
            notes = self._write_structures(masks)
            if summary:
                summary.add_structures(masks)
            return {names[number]: masks.centre(number) for number in sorted(masks.bounds)}, notes

    def write_slabs(self, scan: Entry, slabs: Iterator[np.ndarray], cache: Cache) -> tuple[dict[str, Size], list[str]]:
        """Write a mask that comes as `mask_slabs` gives it. Return what `write` does."""
        geometry, summary = self.volume.geometry, self.request.summary
        names, notes, centroids = ["", *self.labels], [], Centroids()
        # A network's class becomes a place among the mask's labels, and that place becomes a value in the file.
        numbered = centroids.watching(_renumbered(slabs, np.array(self.prompt.numbers, np.uint8)))
        if summary:
            summary.begin(scan, geometry, names[1:])
            numbered = summary.watching(numbered)
        if self.request.format in (PER_STRUCTURE, *DICOM_FORMATS):
            with StructureMasks(geometry.shape, cache.root) as masks:
                masks.add_slabs(numbered, {number: number for number in range(1, len(names))})
                notes = self._write_structures(masks)
        else:
            self._write_one_file(_renumbered(numbered, self._values))
        return {names[number]: centre for number, centre in centroids.by_class().items()}, notes

    @property
    def _values(self) -> np.ndarray:
        """Return the value in the file of the background and of each label."""
        return np.array([0, *self.labels.values()], np.min_scalar_type(max(self.labels.values())))

    def _write_structures(self, masks: StructureMasks) -> list[str]:
        if self._series:
            write = write_seg if self.request.format == SEG else write_rtstruct
            return write(self.request.output, self._series, masks, list(self.labels), self.model)
        (self._write_files if self.request.per_structure else self._write_layers)(masks)
        return []

    def _write_layers(self, masks: StructureMasks) -> None:
        names, values = ["", *self.labels], self._values
        layers = [{number: values[number] for number in layer} for layer in masks.in_layers(range(1, len(names)))]
        layer_of = {names[number]: place for place, layer in enumerate(layers) for number in layer}
        self._write_one_file(masks.layered_slabs(layers, values.dtype), layer_of)

    def _write_one_file(self, slabs: Iterator[np.ndarray], layers: Mapping[str, int] | None = None) -> None:
        path, scan, dtype, compress = self.request.output, self.volume, self._values.dtype, self.request.compress
        write_volume(
            path, scan.geometry, dtype, slabs, scan.untilted, compress=compress, segments=self.labels, layers=layers
        )

    def _write_files(self, masks: StructureMasks) -> None:
        scan, files = self.volume, structure_files(self.request.output, self.labels).values()
        with atomic_writes() as writing:
            for number, path in enumerate(with_progress(files, len(files), "Writing the structures"), start=1):
                write_volume(path, scan.geometry, np.uint8, masks.slabs(number), scan.untilted, writing=writing)


def _renumbered(slabs: Iterator[np.ndarray], table: np.ndarray) -> Iterator[np.ndarray]:
    return slabs if (table == np.arange(len(table))).all() else (table[slab] for slab in slabs)
