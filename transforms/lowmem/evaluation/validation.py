"""Score a network by Dice on the scans' own grids, counted block by block as Run finishes them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from lowmem.data.cached_cases import CachedCase
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.errors import LowmemError
from lowmem.inference.input_modes import input_mode
from lowmem.inference.predict import predict
from lowmem.memory.fallback import OomFallback
from lowmem.postprocessing.restore import Block
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.reporting.overlays import central_voxel
from lowmem.reporting.worst_cases import WorstCases
from lowmem.settings.schema import RunSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, slices, tiles, whole, with_span

_TILE = (128, 128, 128)
OTHER_OBJECTS = "other objects"  # A class-agnostic model is scored on these beside its `labels`.


@dataclass(frozen=True)
class Scores:
    """These are Dice scores by case and by label. A label that a case's ground truth lacks has none in that case."""

    by_case: dict[str, dict[str, float]]
    by_label: dict[str, float]  # This is the mean over the cases.
    mean: float | None  # This is the mean over the labels, or None if no case holds any.
    skipped: dict[str, str]  # Each case that could not be used has its reason.
    # These are the same for surface Dice, which only `evaluate` measures.
    surface_by_case: dict[str, dict[str, float]] = field(default_factory=dict)
    surface_by_label: dict[str, float] = field(default_factory=dict)
    surface_mean: float | None = None
    tolerance_mm: float | None = None
    # Where `evaluate` can tell, these score the cases that the weights were trained on, and the others.
    trained_on: "Scores | None" = None
    held_out: "Scores | None" = None

    def __str__(self) -> str:
        per_label = ", ".join(f"{label} {dice:.3f}" for label, dice in self.by_label.items())
        return "no labelled voxels to score" if self.mean is None else f"Dice {self.mean:.3f} ({per_label})"


def dice_of(case: CachedCase, blocks: Iterable[Block], settings: RunSettings) -> dict[str, float]:
    confusion = _confusion(case, blocks, settings.classes)
    true, found = confusion.sum(axis=1), confusion.sum(axis=0)
    return {
        label: float(2 * confusion[n, n] / (true[n] + found[n]))
        for n, label in enumerate(settings.labels, start=1)
        if true[n]
    }


def clicked_dice(
    case: CachedCase, network: torch.nn.Module, settings: RunSettings, fallback: OomFallback
) -> dict[str, float]:
    """Score a model that crops, after one click in the middle of each label. A 2D model is scored on that slice."""
    names, dice = dict(enumerate(settings.labels, start=1)), defaultdict(list)
    for number, clicks in _middle_clicks(case, settings):
        shared = found = 0
        with closing(predict(case.image.scan, network, settings, fallback, clicks=clicks)) as blocks:
            for block in blocks:
                codes = case.label.read(block.box)
                found += np.count_nonzero(block.classes[~case.is_ignored(codes)])
                shared += np.count_nonzero(block.classes[case.to_classes(codes) == number])
        if settings.crop[0] == 1:
            axis, _ = case.image.orientation.axes[0]
            plane: Box = with_span(whole(case.label.geometry.shape), axis, range(at := clicks.voxels[0, axis], at + 1))
            true = np.count_nonzero(case.to_classes(case.label.read(plane)) == number)
        else:
            true = sum(case.label.voxel_counts[code] for code, own in case.class_of.items() if own == number)
        dice[names.get(number, OTHER_OBJECTS)].append(2 * shared / (true + found))
    return {name: fmean(values) for name, values in dice.items()}


def _middle_clicks(case: CachedCase, settings: RunSettings) -> list[tuple[int, Clicks]]:
    """List each of the case's classes with one click in its middle."""
    middles = []
    for number in sorted(set(case.class_of.values()) - {0}):
        clicked_class, voxel = 1 if settings.is_class_agnostic else number, central_voxel(case.sample_voxels(number))
        middles.append((number, Clicks(np.array([clicked_class]), voxel[None])))
    return middles


def passes_for(case: CachedCase, settings: RunSettings) -> int:
    """Count the forward passes that scoring the case takes."""
    mode = input_mode(settings)
    return len(mode.windows(case.image.grid.shape)) if mode.covers_scan else len(set(case.class_of.values()))


def _confusion(case: CachedCase, blocks: Iterable[Block], classes: int) -> np.ndarray:
    """Count voxels by true and found class, leaving out those that are ignored or that both call background."""
    confusion = np.zeros((classes, classes), np.int64)
    for block in blocks:
        for tile in tiles(block.classes.shape, _TILE):
            box = tuple(span[part] for span, part in zip(block.box, slices(tile), strict=True))
            codes = case.label.read(box)
            pairs = case.to_classes(codes).astype(np.uint16) * classes + block.classes[slices(tile)]
            pairs[case.is_ignored(codes)] = 0
            confusion += np.bincount(pairs[pairs != 0], minlength=classes**2).reshape(classes, classes)
    return confusion


def dry_run(
    cases: Sequence[CachedCase], network: torch.nn.Module, settings: RunSettings, fallback: OomFallback
) -> None:
    """Validate the first windows of the largest case, so that what would fail hours into training fails now."""
    case = max(cases, key=lambda case: math.prod(case.image.grid.scan_shape))
    middles = [] if input_mode(settings).covers_scan else _middle_clicks(case, settings)
    clicks = middles[0][1] if middles else NO_CLICKS
    with closing(predict(case.image.scan, network, _without_largest_cc(settings), fallback, clicks=clicks)) as blocks:
        classes = max([len(settings.labels), *case.class_of.values()]) + 1
        _confusion(case, itertools.islice(blocks, fallback.plan.placement.batch), classes)


def _without_largest_cc(settings: RunSettings) -> RunSettings:
    return settings.model_copy(update={"largest_cc": False})


def score(
    cases: Sequence[CachedCase],
    network: torch.nn.Module,
    settings: RunSettings,
    fallback: OomFallback,
    group: ProcessGroup = SINGLE_PROCESS,
    worst_cases: WorstCases | None = None,
) -> Scores:
    """Each rank scores its part of `cases`. All get the same scores, or the same error."""
    own, by_case, fault, settings = group.shard(cases), {}, None, _without_largest_cc(settings)
    needs_clicks = not input_mode(settings).covers_scan
    try:
        for case in with_progress(own, len(own), "Scoring"):
            if needs_clicks:
                by_case[case.name] = clicked_dice(case, network, settings, fallback)
                continue
            with closing(predict(case.image.scan, network, settings, fallback)) as blocks:
                captured = worst_cases.capture_planes(case, blocks) if worst_cases else blocks
                by_case[case.name] = dice_of(case, captured, settings)
            if worst_cases:
                worst_cases.add_scores(by_case[case.name])
    except LowmemError as error:
        if group.size == 1:
            raise
        fault = error
    for theirs, their_fault in group.gather((by_case, fault)):
        if their_fault:
            raise their_fault
        by_case |= theirs
    return averaged({case.name: by_case[case.name] for case in cases}, settings)


def averaged(by_case: dict[str, dict[str, float]], settings: RunSettings) -> Scores:
    """Average the scores over the cases for each label, and then over the labels."""
    by_label = {
        label: fmean(values)
        for label in (*settings.labels, OTHER_OBJECTS)
        if (values := [dice[label] for dice in by_case.values() if label in dice])
    }
    return Scores(by_case, by_label, fmean(by_label.values()) if by_label else None, skipped={})
