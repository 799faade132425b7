"""Dice per label on the scan's own grid, counted block by block as Run finishes them."""

import itertools
import logging
import math
import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch

from lowmem.cache.store import Cache
from lowmem.errors import LowmemError
from lowmem.inference.blending import host_shelf_bytes
from lowmem.inference.planning import RunPlanner, blended_channels
from lowmem.inference.predict import load_network, predict
from lowmem.inference.restore import Block
from lowmem.inference.windows import WindowPlan
from lowmem.memory.job import start_job
from lowmem.memory.ladder import Ladder
from lowmem.models.model import Model
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.training.cases import Case, readable_scans
from lowmem.training.dataset import CachedCase, cache_cases
from lowmem.units import size_text
from lowmem.volumes.geometry import slices, tiles

logger = logging.getLogger(__name__)

_TILE = (128, 128, 128)


@dataclass(frozen=True)
class Scores:
    """A label that a case's ground truth lacks has no Dice in that case."""

    by_case: dict[str, dict[str, float]]
    by_label: dict[str, float]  # mean over cases
    mean: float | None  # over labels; None if no case holds any
    skipped: dict[str, str]  # cases that could not be used, and why

    def __str__(self) -> str:
        per_label = ", ".join(f"{label} {dice:.3f}" for label, dice in self.by_label.items())
        return "no labelled voxels to score" if self.mean is None else f"Dice {self.mean:.3f} ({per_label})"


def case_dice(case: CachedCase, network: torch.nn.Module, settings: Settings, ladder: Ladder) -> dict[str, float]:
    with closing(predict(case.image.scan, network, settings, ladder)) as blocks:
        confusion = _confusion(case, blocks, settings.classes)
    true, found = confusion.sum(axis=1), confusion.sum(axis=0)
    return {
        label: float(2 * confusion[n, n] / (true[n] + found[n]))
        for n, label in enumerate(settings.labels, start=1)
        if true[n]
    }


def _confusion(case: CachedCase, blocks: Iterable[Block], classes: int) -> np.ndarray:
    """Voxel counts by true and found class, without those that both call background."""
    confusion = np.zeros((classes, classes), np.int64)
    for block in blocks:
        for tile in tiles(block.classes.shape, _TILE):
            box = tuple(span[part] for span, part in zip(block.box, slices(tile), strict=True))
            pairs = case.to_classes(case.label.read(box)).astype(np.uint16) * classes + block.classes[slices(tile)]
            confusion += np.bincount(pairs[pairs != 0], minlength=classes**2).reshape(classes, classes)
    return confusion


def rehearse(cases: Sequence[CachedCase], network: torch.nn.Module, settings: Settings, ladder: Ladder) -> None:
    """Validate the first windows of the largest case, so that what would fail hours into training fails now."""
    case = max(cases, key=lambda case: math.prod(case.image.grid.scan_shape))
    with closing(predict(case.image.scan, network, settings, ladder)) as blocks:
        _confusion(case, itertools.islice(blocks, ladder.plan.placement.batch), settings.classes)
    # Only a whole scan fills the shelf, so its file is not tried but worked out.
    windows = (WindowPlan.over(case.image.grid.shape, settings.roi_size, settings.overlap) for case in cases)
    widest = max(windows, key=lambda each: math.prod(each.shape[axis] for axis in each.axes[1:]))
    needed = host_shelf_bytes(widest, blended_channels(settings)) - ladder.plan.shelf_bytes
    if needed > shutil.disk_usage(folder := case.image.scan.folder.parent).free:
        raise LowmemError(
            f"Validation needs {size_text(needed)} of scratch space in {folder}. Free some, or set 'cache_dir'."
        )


def score(cases: Sequence[CachedCase], network: torch.nn.Module, settings: Settings, ladder: Ladder) -> Scores:
    by_case = {
        case.name: case_dice(case, network, settings, ladder) for case in with_progress(cases, len(cases), "Scoring")
    }
    by_label = {
        label: fmean(values)
        for label in settings.labels
        if (values := [dice[label] for dice in by_case.values() if label in dice])
    }
    return Scores(by_case, by_label, fmean(by_label.values()) if by_label else None, skipped={})


def evaluate(model: Model, cases: Iterable[Case]) -> Scores:
    """Run the model's served weights on labelled scans, and score the masks."""
    served = model.served()
    for note in served.notes:
        logger.warning("%s", note)
    settings, cases = served.settings, list(cases)
    with start_job(
        settings, partial(RunPlanner, settings, readable_scans(cases)), Cache(settings.cache_dir).root, lasting=True
    ) as job:
        network = load_network(served)
        cached, skipped = cache_cases(cases, settings)
        return replace(score(cached, network, settings, job.ladder), skipped=skipped)
