"""Score the served weights on labelled scans."""

import logging
import math
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowmem.cache.store import Cache
from lowmem.data.cached_cases import CachedCase, cache_cases
from lowmem.data.cases import Cases, as_cases, dataset_notes
from lowmem.data.provenance import training_case_names
from lowmem.data.survey import survey_cases, usable_geometries
from lowmem.errors import LowmemError
from lowmem.evaluation.surface_dice import MOST_TOLERANCE_VOXELS, surface_dice, tolerance_voxels
from lowmem.evaluation.validation import Scores, averaged, clicked_dice, dice_of
from lowmem.inference.output import mask_slabs
from lowmem.inference.parts import Segmenter
from lowmem.inference.planning import RunPlanner
from lowmem.inference.run import start_run
from lowmem.memory.job import Job
from lowmem.models.model import Model
from lowmem.models.pipeline import refuse_pipeline
from lowmem.postprocessing.restore import Block
from lowmem.utils.progress import with_progress
from lowmem.utils.text import list_text
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry, tiles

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
    tolerance_mm = tolerance_mm or max(settings.spacing)
    with start_run(served, usable_geometries(cases, settings), is_long_running=True) as (cache, job):
        segmenter = Segmenter(served, job.fallback)
        cached, skipped = cache_cases(cases, settings, cache=cache)
        for note in (note for case in cached for note in served.notes_on(case.image.scan)):
            logger.warning("%s", note)
        dice, surface, seen = {}, {}, training_case_names(model, served.checkpoint, cached)
        for case in with_progress(cached, len(cached), "Scoring"):
            dice[case.name], surface[case.name] = _case_scores(case, segmenter, job, cache, tolerance_mm)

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
    with tempfile.TemporaryDirectory(prefix="lowmem-") as folder:
        path, plain = Path(folder) / "mask.nrrd", Geometry(geometry.shape, np.eye(4))
        with mask_slabs(case.image.scan, plain, segmenter, job, cache) as slabs:
            write_volume(path, plain, np.uint8, slabs)
        mask = Cache(Path(folder)).label(path)
        dice = dice_of(case, (Block(box, mask.read(box)) for box in tiles(geometry.shape, _TILE)), settings)
        if tolerance_voxels(geometry, tolerance_mm).max() > MOST_TOLERANCE_VOXELS:
            message = "%s gets no surface Dice: %g mm is over %d of its voxels. Give a smaller tolerance."
            logger.warning(message, case.name, tolerance_mm, MOST_TOLERANCE_VOXELS)
            return dice, {}
        surface = surface_dice(
            lambda box: case.to_classes(case.label.read(box)),
            mask.read,
            geometry,
            tolerance_mm,
            (lambda box: case.is_ignored(case.label.read(box))) if case.ignored else None,
        )
    return dice, {label: surface[number] for label in dice if (number := settings.class_numbers[label]) in surface}
