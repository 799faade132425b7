"""Tell which scans some weights were trained on. A scan is known by its voxels, whatever its name and format."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from isal import isal_zlib

from lowmem.cache.entry import Entry
from lowmem.data.cached_cases import CachedCase
from lowmem.data.split import split_path, trained_names
from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, meta_checkpoint
from lowmem.models.model import Model
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import tiles

logger = logging.getLogger(__name__)

_TILE = (128, 128, 128)
_DIGITS = 16


def _voxel_digest(scan: Entry) -> str:
    """Return a digest of the scan's values. Weights store it, so the same voxels must always give the same digest."""

    def compute() -> str:
        digest = hashlib.sha256(str([*map(int, scan.geometry.shape)]).encode())
        for channel in range(scan.channels):
            for box in tiles(scan.geometry.shape, _TILE):
                values = scan.read(box, channel).astype("<f4", order="C")
                values *= np.float32(scan.slope)
                values += np.float32(scan.intercept)  # which also makes -0 into 0
                digest.update(isal_zlib.crc32(values.data).to_bytes(4, "little"))
        return digest.hexdigest()[:_DIGITS]

    return str(scan.load_or_compute("voxel digest", compute))


def scan_digests(cases: Sequence[CachedCase]) -> list[str]:
    return [_voxel_digest(case.image.scan) for case in with_progress(cases, len(cases), "Noting the scans")]


def inherited_digests(model: Model, training: Sequence[CachedCase]) -> frozenset[str]:
    """Return the digests of the scans that Train's starting weights have seen.

    For weights that record none, these are digests of the stored split's training names that `training` lacks.
    """
    with suppress(LowmemError, OSError):
        if model.configured.pretrained and (path := model.weights_path()):
            if (weights := meta_checkpoint(path)).trained_on is not None:
                return weights.trained_on
            names = (_names_in_split(model, weights) or set()) - {case.name for case in training}
            return frozenset(map(_name_digest, names))
    return frozenset()


def _name_digest(name: str) -> str:
    """Hash a case's name. Weights are passed around, so they hold no patient's name."""
    return hashlib.sha256(f"name {name}".encode(errors="replace")).hexdigest()[:_DIGITS]


def _names_in_split(model: Model, weights: Checkpoint) -> set[str] | None:
    """Return the stored split's training names, or None unless a run of this model has made `weights`."""
    made_here = weights.run and (weights.path == model.published_path or (model.runs_dir / weights.run).is_dir())
    return trained_names(split_path(model)) if made_here else None


def training_case_names(model: Model, weights: Checkpoint, cases: Sequence[CachedCase]) -> set[str] | None:
    """Return the names of the `cases` that `weights` were trained on, or None if nothing tells."""
    if weights.trained_on is not None:
        digests = zip(cases, scan_digests(cases), strict=True)
        return {case.name for case, digest in digests if {digest, _name_digest(case.name)} & weights.trained_on}
    if (names := _names_in_split(model, weights)) is not None:
        message = "%s does not record its training scans. They are told by their names, from %s."
        logger.warning(message, weights.path, split_path(model))
        return names & {case.name for case in cases}
    logger.warning("%s does not record its training scans. If they are among these, the scores flatter.", weights.path)
    return None
