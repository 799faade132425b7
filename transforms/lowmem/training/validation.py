"""Dice per label on the scan's own grid, counted block by block as Run finishes them."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch

from lowmem.cache.store import Cache
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import load_network, predict
from lowmem.inference.restore import Block
from lowmem.memory.job import start_job
from lowmem.memory.ladder import Ladder
from lowmem.models.model import Model
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.training.cases import Case
from lowmem.training.dataset import CachedCase, cache_cases
from lowmem.training.survey import admitted_scans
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
    planner = partial(RunPlanner, settings, admitted_scans(cases, settings))
    with (
        Cache(settings.cache_dir, settings.cache_limit) as cache,
        start_job(settings, planner, cache.root, lasting=True) as job,
    ):
        network = load_network(served)
        cached, skipped = cache_cases(cases, settings, cache=cache)
        for note in (note for case in cached for note in served.notes_on(case.image.scan)):
            logger.warning("%s", note)
        cache.upkeep.make_scratch_room(job.planner.scratch_bytes(job.plan), "scoring")
        return replace(score(cached, network, settings, job.ladder), skipped=skipped)
