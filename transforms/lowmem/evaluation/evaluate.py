"""Score the served weights on labelled scans."""

import logging
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from lowmem.cache.store import Cache
from lowmem.data.cached_cases import CachedCase, cache_cases
from lowmem.data.cases import Cases, as_cases, dataset_notes
from lowmem.data.provenance import training_case_names
from lowmem.data.survey import survey_cases, usable_geometries
from lowmem.errors import LowmemError
from lowmem.evaluation.surface_dice import MOST_TOLERANCE_VOXELS, ReadLayers, surface_dice, tolerance_voxels
from lowmem.evaluation.validation import Scores, averaged, clicked_dice, dice_of
from lowmem.inference.decoding import labels_overlap
from lowmem.inference.output import mask_slabs, structure_masks
from lowmem.inference.parts import Segmenter, temporary_mask
from lowmem.inference.planning import RunPlanner
from lowmem.inference.run import start_run
from lowmem.memory.job import Job
from lowmem.models.model import Model
from lowmem.models.pipeline import refuse_pipeline
from lowmem.postprocessing.restore import Block
from lowmem.utils.progress import with_progress
from lowmem.utils.text import list_text
from lowmem.volumes.geometry import Box, Geometry, tiles

logger = logging.getLogger(__name__)

_TILE = (128, 128, 128)


def evaluate(model: Model, cases: Cases, *, tolerance_mm: float | None = None) -> Scores:
    """Run the model's served weights on labelled scans, and score the masks.

    `cases` are given as for `train`. The scores cover all of them. Their `trained_on` covers the cases that the weights
    were trained on, and `held_out` the others. `tolerance_mm`, for surface Dice, defaults to the coarsest `spacing`.
    """
    refuse_pipeline(model)
    if tolerance_mm is not None and not 0 < tolerance_mm < math.inf:
        raise LowmemError(f"The tolerance cannot be {tolerance_mm}: give millimetres above 0.")
    served = model.served()
    settings, cases = served.settings, survey_cases(as_cases(cases))
    for note in (*served.notes, *dataset_notes(cases, settings.labels)):
        logger.warning("%s", note)
    tolerance_mm, unwanted = tolerance_mm or max(settings.spacing), settings.labels.keys() - settings.mask_labels
    served = replace(served, settings=settings.model_copy(update={"painted": False}))  # Each label is scored whole.
    with start_run(served, usable_geometries(cases, settings), is_long_running=True) as (cache, job):
        segmenter = Segmenter(served, job.fallback)
        cached, skipped = cache_cases(cases, settings, cache=cache)
        for note in (note for case in cached for note in served.notes_on(case.image.scan)):
            logger.warning("%s", note)
        dice, surface, seen = {}, {}, training_case_names(model, served.checkpoint, cached)
        for case in with_progress(cached, len(cached), "Scoring"):
            scored = _case_scores(case, segmenter, job, cache, tolerance_mm)
            dice[case.name], surface[case.name] = (
                {label: each[label] for label in each if label not in unwanted} for each in scored
            )

    def scores_for(names: Collection[str]) -> Scores:
        their_dice, their_surface = ({name: each[name] for name in dice if name in names} for each in (dice, surface))
        surfaces = averaged(their_surface, settings)
        return replace(
            averaged(their_dice, settings),
            surface_by_case=their_surface,
            surface_by_label=surfaces.by_label,
            surface_mean=surfaces.mean,
            tolerance_mm=tolerance_mm,
        )

    scores = replace(scores_for(dice), skipped=skipped)
    if seen is None:
        return scores
    if seen:
        message = "The weights were trained on %d of these %d cases, which flatter the score: %s."
        logger.warning(message, len(seen), len(dice), list_text(sorted(seen)))
    return replace(scores, trained_on=scores_for(seen), held_out=scores_for(dice.keys() - seen))


def _case_scores(
    case: CachedCase, segmenter: Segmenter, job: Job[RunPlanner], cache: Cache, tolerance_mm: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Return a case's Dice and surface Dice by label. A surface needs its neighbours, so the mask goes to disk."""
    settings, geometry = segmenter.served.settings, case.label.geometry
    if not job.planner.mode.covers_scan:
        return clicked_dice(case, segmenter.network(segmenter.served), settings, job.fallback), {}
    if is_too_wide := tolerance_voxels(geometry, tolerance_mm).max() > MOST_TOLERANCE_VOXELS:
        message = "%s gets no surface Dice: %g mm is over %d of its voxels. Give a smaller tolerance."
        logger.warning(message, case.name, tolerance_mm, MOST_TOLERANCE_VOXELS)
    dice_and_layers = _overlapping_mask if labels_overlap(settings) else _plain_mask
    with dice_and_layers(case, segmenter, job, cache) as (dice, layers):
        surface = {} if is_too_wide else surface_dice(layers, geometry, tolerance_mm)
    return dice, {label: surface[number] for label in dice if (number := settings.class_numbers[label]) in surface}


@contextmanager
def _plain_mask(
    case: CachedCase, segmenter: Segmenter, job: Job[RunPlanner], cache: Cache
) -> Iterator[tuple[dict[str, float], ReadLayers]]:
    """Give the Dice by label, and a reader of the truth beside the mask."""
    shape = case.label.geometry.shape
    with temporary_mask(shape, lambda plain: mask_slabs(case.image.scan, plain, segmenter, job, cache)) as mask:

        def layers(box: Box) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            codes = case.label.read(box)
            yield case.to_classes(codes), mask.read(box), case.is_ignored(codes)

        blocks = (Block(box, mask.read(box)) for box in tiles(shape, _TILE))
        yield dice_of(case, blocks, segmenter.served.settings), layers


@contextmanager
def _overlapping_mask(
    case: CachedCase, segmenter: Segmenter, job: Job[RunPlanner], cache: Cache
) -> Iterator[tuple[dict[str, float], ReadLayers]]:
    """Do as `_plain_mask` does, with a layer for each label."""
    plain, settings = Geometry(case.label.geometry.shape, np.eye(4)), segmenter.served.settings
    membership, numbers = case.membership(len(settings.labels)), {n: n for n in settings.class_numbers.values()}
    with structure_masks(case.image.scan, plain, segmenter, job, cache, numbers) as masks:

        def layers(box: Box) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            combinations = case.to_combinations(case.label.read(box))
            is_true = (membership[:, np.bincount(combinations.ravel()).nonzero()[0]] == 1).any(axis=1)
            for number in numbers:
                if is_true[number - 1] or masks.reaches(number, box):
                    states, value = membership[number - 1].take(combinations), np.uint8(number)
                    yield (states == 1) * value, masks.read(number, box) * value, states < 0

        blocks = (Block(box, masks.read_bits(box, len(numbers))) for box in tiles(plain.shape, _TILE))
        yield dice_of(case, blocks, settings), layers
