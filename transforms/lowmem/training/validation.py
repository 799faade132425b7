"""Dice per label on the scan's own grid, counted block by block as Run finishes them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch

from lowmem.inference.predict import load_network, predict
from lowmem.memory.placement import using_device
from lowmem.models.model import Model
from lowmem.models.settings import Settings
from lowmem.progress import with_progress
from lowmem.training.cases import Case
from lowmem.training.dataset import CachedCase, cache_cases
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


def case_dice(case: CachedCase, network: torch.nn.Module, settings: Settings) -> dict[str, float]:
    classes = settings.classes
    confusion = np.zeros((classes, classes), np.int64)
    for block in predict(case.image.scan, network, settings):
        for tile in tiles(block.classes.shape, _TILE):
            box = tuple(span[part] for span, part in zip(block.box, slices(tile), strict=True))
            pairs = case.to_classes(case.label.read(box)).astype(np.uint16) * classes + block.classes[slices(tile)]
            confusion += np.bincount(pairs[pairs != 0], minlength=classes**2).reshape(classes, classes)
    true, found = confusion.sum(axis=1), confusion.sum(axis=0)
    return {
        label: float(2 * confusion[n, n] / (true[n] + found[n]))
        for n, label in enumerate(settings.labels, start=1)
        if true[n]
    }


def score(cases: Sequence[CachedCase], network: torch.nn.Module, settings: Settings) -> Scores:
    by_case = {case.name: case_dice(case, network, settings) for case in with_progress(cases, len(cases), "Scoring")}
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
    with using_device(served.settings):
        network = load_network(served)
        cached, skipped = cache_cases(list(cases), served.settings)
        return replace(score(cached, network, served.settings), skipped=skipped)
