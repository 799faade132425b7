"""Run all the networks of a served model, one at a time: a coarse one, a cascade's stages, and parts to be merged."""

import gc
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.cache.store import Cache
from lowmem.inference.grids import Blocks
from lowmem.inference.predict import predict
from lowmem.inference.resident import loaded_network
from lowmem.memory.fallback import OomFallback
from lowmem.models.served import Served
from lowmem.networks.build import meta_network
from lowmem.postprocessing.restore import Block
from lowmem.postprocessing.slabs import file_slabs
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.utils.text import list_text
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Box, Geometry, intersection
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
        self, served: Served, scan: Entry, box: Box | None = None, clicks: Clicks = NO_CLICKS, memo: Memo | None = None
    ) -> Blocks:
        crop = None
        if served.coarse and not (crop := self._region(served.coarse, served.margin_mm, scan)):
            return
        if crop and box and not all(intersection(crop, box)):
            return
        for number, part in enumerate(served.parts or [served], start=1):
            if len(served.parts) > 1:
                logger.info("Running part %d of %d on %s.", number, len(served.parts), scan.source.name)
            with ExitStack() as stack:
                previous = stack.enter_context(self._mask(part.previous_stage, scan)) if part.previous_stage else None
                blocks = predict(
                    scan, self.network(part), part.settings, self._fallback, box, clicks, memo, crop, previous
                )
                stack.enter_context(closing(blocks))
                if part is served:
                    yield from blocks
                    continue
                names = (class_named(name, served.settings.labels) for name in part.settings.labels)
                table = np.array([0, *names], np.uint8)
                yield from (replace(block, classes=table[block.classes]) for block in blocks)

    def _region(self, coarse: Served, margin_mm: float, scan: Entry) -> Box | None:
        """Return the box, in RAS order, around the structures that `coarse` finds, or None if it finds none."""
        wanted, shape = coarse.settings.mask_labels, scan.geometry.shape
        is_wanted = np.array([False, *(name in wanted for name in coarse.settings.labels)])
        is_used = [np.zeros(size, bool) for size in shape]
        logger.info("Looking for %s in %s with a coarse model.", list_text(wanted), scan.source.name)
        with closing(self._blocks(_without_largest_cc(coarse), scan)) as blocks:
            for block in blocks:
                _mark(is_used, Block(block.box, is_wanted[block.classes]))
        if not is_used[0].any():
            self.notes.append(
                f"A coarse model has found no {list_text(wanted)} in {scan.source}, so its mask is empty."
            )
            logger.warning("%s", self.notes[-1])
            return None
        # TotalSegmentator divides by the float32 spacing of a NIfTI header, and rounds down.
        margins = (margin_mm / scan.geometry.spacing_mm.astype(np.float32).astype(float)).astype(int).tolist()
        along = zip((np.flatnonzero(each).tolist() for each in is_used), margins, shape, strict=True)
        return tuple(range(max(used[0] - more, 0), min(used[-1] + 1 + more, size)) for used, more, size in along)

    @contextmanager
    def _mask(self, stage: Served, scan: Entry) -> Iterator[Entry]:
        """Give a stage's mask of the scan, from which any box can be read."""
        logger.info("Running the first stage of the cascade on %s.", scan.source.name)
        with tempfile.TemporaryDirectory(prefix="lowmem-") as folder:
            path, plain = Path(folder) / "mask.nrrd", Geometry(scan.geometry.shape, np.eye(4))
            with (
                closing(self._blocks(_without_largest_cc(stage), scan)) as blocks,
                closing(file_slabs(blocks, plain, scan.folder.parent, self._fallback.plan.mask_spill_bytes)) as slabs,
            ):
                write_volume(path, plain, np.uint8, slabs)
            yield Cache(Path(folder)).label(path)


def _without_largest_cc(served: Served) -> Served:
    settings = served.settings.model_copy(update={"largest_cc": False})
    return replace(served, settings=settings, parts=tuple(map(_without_largest_cc, served.parts)))


def _mark(is_used: list[np.ndarray], block: Block) -> None:
    """Mark, along each axis of the scan, the planes in which `block` has a voxel that is not 0."""
    for axis, (planes, span) in enumerate(zip(is_used, block.box, strict=True)):
        planes[span.start : span.stop] |= block.classes.any(axis=tuple({0, 1, 2} - {axis}))
