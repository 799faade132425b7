"""Run all the networks of a served model, one at a time: a coarse one, a cascade's stages, and parts to be merged."""

import gc
import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.inference.fast_mode import part_box
from lowmem.inference.grids import Blocks
from lowmem.inference.parts_progress import PartsProgress
from lowmem.inference.predict import predict
from lowmem.inference.resident import loaded_network
from lowmem.memory.fallback import OomFallback
from lowmem.models.served import Served
from lowmem.networks.build import meta_network
from lowmem.postprocessing.bounds import Bounds
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.utils.progress import Progress, reporting
from lowmem.utils.text import list_text
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Box, Geometry, Size, intersection, whole
from lowmem.volumes.labels import class_named

logger = logging.getLogger(__name__)


class Segmenter:
    """A segmenter holds the network that it has run last, and no other."""

    def __init__(self, served: Served, fallback: OomFallback) -> None:
        for each in served.networks():  # A fault of the last network must not wait until the others have run.
            each.checkpoint.require_fit(meta_network(each.settings))
        self.served = served
        self.notes: list[str] = []  # The user should know these things about the scans that have been run.
        self._fallback = fallback
        self._loaded: tuple[Served, torch.nn.Module] | None = None

    @property
    def passes(self) -> int:
        """Count how many blocks may cover one voxel."""
        return max(len(self.served.parts), 1)

    @property
    def covers_once(self) -> bool:
        """Return False if blocks may overlap, in which case the later one's labels win, or may leave gaps."""
        return self.passes == 1 and self.served.coarse is None

    def network(self, served: Served) -> torch.nn.Module:
        if self._loaded is None or self._loaded[0] is not served:
            if self._loaded:  # The last network is freed before the next is read, even if it refers to itself.
                self._loaded = None
                gc.collect()
            self._loaded = served, loaded_network(served)
        return self._loaded[1]

    def blocks(
        self, scan: Entry, box: Box | None = None, clicks: Clicks = NO_CLICKS, memo: Memo | None = None
    ) -> Blocks:
        """Yield the blocks of the whole model's classes. `predict` explains the arguments."""
        return self._blocks(self.served, scan, box, clicks, memo)

    def _blocks(
        self,
        served: Served,
        scan: Entry,
        box: Box | None = None,
        clicks: Clicks = NO_CLICKS,
        memo: Memo | None = None,
        cascade: PartsProgress | None = None,  # A first stage is reported as a step of this.
    ) -> Blocks:
        crop = None
        if served.coarse and not (crop := self._region(served.coarse, served.margin_mm, scan)):
            return
        if crop and box and not all(intersection(crop, box)):
            return
        parts = served.parts or (served,)
        boxes = [box] * len(parts)
        if served.scout and not box:
            boxes = self._part_boxes(served.scout, served.margin_mm, parts, scan)
        regions = [own_box or crop for own_box in boxes]
        with nullcontext(cascade) if cascade else PartsProgress(scan, parts, regions).reported() as progress:
            for number, (part, own_box) in enumerate(zip(parts, boxes, strict=True), start=1):
                if len(served.parts) > 1:
                    logger.info("Running part %d of %d on %s.", number, len(served.parts), scan.source.name)
                with closing(self._part_blocks(part, scan, progress, own_box, clicks, memo, crop)) as blocks:
                    if own_box and not box:
                        blocks = self._watching_the_faces(blocks, own_box, part, scan)
                    if part is served:
                        yield from blocks
                        continue
                    names = (class_named(name, served.settings.labels) for name in part.settings.labels)
                    table = np.array([0, *names], np.uint8)
                    yield from (replace(block, classes=table[block.classes]) for block in blocks)

    def _part_blocks(
        self,
        part: Served,
        scan: Entry,
        progress: PartsProgress,
        box: Box | None,
        clicks: Clicks,
        memo: Memo | None,
        crop: Box | None,
    ) -> Blocks:
        settings, fallback, on_window = part.settings, self._fallback, progress.on_window
        with self._mask(part.previous_stage, scan, progress) if part.previous_stage else nullcontext() as previous:
            yield from predict(
                scan, self.network(part), settings, fallback, box, clicks, memo, crop, previous, None, on_window
            )
        progress.on_network()

    def _region(self, coarse: Served, margin_mm: float, scan: Entry) -> Box | None:
        """Return the box, in RAS order, around the structures that `coarse` finds, or None if it finds none."""
        wanted, shape = coarse.settings.mask_labels, scan.geometry.shape
        logger.info("Looking for %s in %s with a coarse model.", list_text(wanted), scan.source.name)
        if not (found := self._bounds(coarse, [wanted], scan)[0].box()):
            self.notes.append(
                f"A coarse model has found no {list_text(wanted)} in {scan.source}, so its mask is empty."
            )
            logger.warning("%s", self.notes[-1])
            return None
        # TotalSegmentator divides by the float32 spacing of a NIfTI header, and rounds down.
        margins = (margin_mm / scan.geometry.spacing_mm.astype(np.float32).astype(float)).astype(int).tolist()
        along = zip(found, margins, strict=True)
        return intersection(whole(shape), tuple(range(span.start - more, span.stop + more) for span, more in along))

    def _part_boxes(self, scout: Served, margin_mm: float, parts: Sequence[Served], scan: Entry) -> list[Box | None]:
        logger.info("Looking for the structures of each part in %s with a coarse model.", scan.source.name)
        groups = [scout.settings.mask_labels.keys() & part.settings.labels for part in parts]
        of_all, *found = self._bounds(scout, [scout.settings.labels, *groups], scan)
        along = zip(found, parts, strict=True)
        return [part_box(own, of_all, margin_mm, scan.geometry, part.settings) for own, part in along]

    def _watching_the_faces(self, blocks: Blocks, box: Box, part: Served, scan: Entry) -> Blocks:
        """Pass on a part's blocks, and say so if the box that the coarse model has chosen cuts a structure off."""
        cut: set[int] = set()
        for block in blocks:
            for axis, (span, size, own) in enumerate(zip(box, scan.geometry.shape, block.box, strict=True)):
                for plane in {span[0], span[-1]}.intersection(own) - {0, size - 1}:
                    cut.update(np.unique(block.classes.take(plane - own.start, axis)).tolist())
            yield block
        if names := [name for name, number in part.settings.class_numbers.items() if number in cut]:
            self.notes.append(
                f"speed=fast may have cut off {list_text(names)} in {scan.source}, at the edge of the region that a "
                "coarse model had found. Look at the mask, or run again with speed=normal."
            )
            logger.warning("%s", self.notes[-1])

    def _bounds(self, coarse: Served, groups: Sequence[Collection[str]], scan: Entry) -> list[Bounds]:
        """Run `coarse` once, and return the bounds of each group of its structures."""
        tables = [np.array([False, *(name in group for name in coarse.settings.labels)]) for group in groups]
        found = [Bounds(scan.geometry.shape) for _ in groups]
        # How long the Run takes depends on what is found here.
        progress = Progress(f"Running a coarse model first on {scan.source.name}", 0, None, None)
        with reporting(lambda: progress), closing(self._blocks(coarse, scan)) as blocks:
            for block in (block for block in blocks if block.classes.any()):
                for bounds, is_wanted in zip(found, tables, strict=True):
                    bounds.add(block.box, is_wanted.take(block.classes))
        return found

    def _mask(self, stage: Served, scan: Entry, progress: PartsProgress) -> AbstractContextManager[Entry]:
        """Give a stage's mask of the scan."""
        logger.info("Running the first stage of the cascade on %s.", scan.source.name)
        scratch, spill_bytes = scan.folder.parent, self._fallback.plan.mask_spill_bytes

        @contextmanager
        def slabs(plain: Geometry) -> Iterator[Iterator[np.ndarray]]:
            with (
                closing(self._blocks(stage, scan, cascade=progress)) as blocks,
                closing(file_slabs(blocks, plain, scratch, spill_bytes)) as in_order,
            ):
                yield in_order

        return temporary_mask(scan.geometry.shape, slabs)


@contextmanager
def temporary_mask(
    shape: Size, slabs_of: Callable[[Geometry], AbstractContextManager[Iterator[np.ndarray]]]
) -> Iterator[Entry]:
    """Give a mask from which any box can be read. `slabs_of` gives its slabs for a file that is in RAS order."""
    with tempfile.TemporaryDirectory(prefix="lowmem-") as folder:
        path, plain = Path(folder) / "mask.nrrd", Geometry(shape, np.eye(4))
        with slabs_of(plain) as slabs:
            write_volume(path, plain, np.uint8, slabs)
        yield Cache(Path(folder)).label(path)
