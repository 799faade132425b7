"""Cross-validate a model: run a Train for each fold, score its held-out cases, and publish the folds if asked to."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lowmem.data.cases import Case, Cases, as_cases
from lowmem.errors import LowmemError
from lowmem.evaluation.evaluate import evaluate
from lowmem.evaluation.scores import Row, Scores, summarised
from lowmem.models.model import Model
from lowmem.models.pipeline import refuse_pipeline
from lowmem.models.training_summary import StoredScore
from lowmem.settings.schema import ModelSettings, ResourceSettings, RunSettings
from lowmem.training.ensembles import publish_ensemble
from lowmem.training.fold_plan import FORMAT, FoldPlan, plan_folds, unpublished_twin
from lowmem.training.fold_results import CrossValidation, pooled, write_results
from lowmem.training.lock import training_lock
from lowmem.training.trainer import train
from lowmem.utils.atomic import write_json
from lowmem.utils.progress import counting, duration_text
from lowmem.utils.tables import write_csv
from lowmem.utils.text import list_text

logger = logging.getLogger(__name__)

_NO_BEARING = {*ModelSettings.model_fields, *ResourceSettings.model_fields, "backend", "sw_batch_size", "preload"}
_WAY_TO_RUN = RunSettings.model_fields.keys() - _NO_BEARING


class _StoredScores(BaseModel):
    format: int
    settings: dict[str, Any]  # how the weights were run
    rows: list[Row]


def cross_validate(model: Model, cases: Cases, folds: int | None = None, *, ensemble: bool = False) -> CrossValidation:
    """Train once for each fold of the patients, and score every case with the network that has not seen its patient.

    `cases` are given as for `train`. There are 5 `folds` unless this or the setting `split` says otherwise.
    `max_minutes` and `max_epochs` hold for each fold. A call that was cut short is resumed by the same call.
    The served weights stay as they are, unless `ensemble` asks for the folds' networks to be published as one.
    """
    refuse_pipeline(model)
    if "RANK" in os.environ:
        raise LowmemError("A cross-validation cannot run under torchrun. Start it by itself, with multi_gpu=true.")
    cases = as_cases(cases)
    with training_lock(unpublished_twin(model)):
        plan = plan_folds(model, cases, folds)
        if minutes := plan.model.configured.max_minutes:
            times = (duration_text(60 * minutes * count) for count in (1, len(plan.folds)))
            logger.info("Each fold trains for up to %s, which makes %s in all.", *times)
        weights, scores = {}, {}
        due = [number for number in plan.folds if not _weights_of(plan.model_of(number))]
        with counting("Folds", len(plan.folds), done=len(plan.folds) - len(due)) as advance:
            for number in plan.folds:
                weights[number] = _trained_weights(plan, number, cases)
                scores[number] = _fold_scores(plan, number, weights[number], cases)
                logger.info("Fold %d, held out: %s", number, scores[number])
                if number in due:
                    advance(1)
        result = pooled(plan, scores, weights)
        write_results(result)
    if not ensemble:
        return result
    score = StoredScore(
        dice=result.mean,
        by_label=result.by_label,
        cases=len(result.fold_of),
        folds=len(scores),
        deviation=result.deviation,
    )
    return replace(result, published=publish_ensemble(model, list(weights.values()), score))


def _weights_of(fold: Model) -> Path | None:
    return next((path for path in (fold.published_path, fold.unpublished_path) if path.is_file()), None)


def _trained_weights(plan: FoldPlan, number: int, cases: Sequence[Case]) -> Path:
    """Train the fold, unless it has weights. It gets those only after its last step, and atomically."""
    model, sides = plan.model_of(number), plan.folds[number]
    if done := _weights_of(model):
        logger.info("Fold %d is trained already.", number)
        return done
    logger.info("Training fold %d, with %d more to come.", number, sum(other > number for other in plan.folds))
    side_of = dict.fromkeys(sides.train, "train") | dict.fromkeys(sides.validation, "validation")
    own = [case for case in cases if case.name in side_of]
    rows = ({"case": case.name, "patient": plan.patients.get(case.name), "split": side_of[case.name]} for case in own)
    write_csv(model.weights_dir / "split.csv", ["case", "patient", "split"], rows)
    weights = train(model, own).weights
    plan.require_unchanged(own)
    return weights


def _fold_scores(plan: FoldPlan, number: int, weights: Path, cases: Sequence[Case]) -> Scores:
    """Return the fold's stored scores, if it was run as it would be now. Otherwise score it, and store that."""
    model = plan.model_of(number).with_weights(weights)
    settings, path = model.run_settings(), model.weights_dir / "scores.json"
    way_to_run, stored = settings.model_dump(mode="json", include=_WAY_TO_RUN), None
    held_out, tolerance_mm = (
        [case for case in cases if case.name in plan.folds[number].validation],
        max(settings.spacing),
    )
    with suppress(OSError, ValidationError):
        stored = _StoredScores.model_validate_json(path.read_bytes())
    if not stored or (stored.format, stored.settings) != (FORMAT, way_to_run):
        if (scores := evaluate(model, held_out, tolerance_mm=tolerance_mm)).skipped:
            raise LowmemError(f"Fold {number} cannot be scored on {list_text(scores.skipped)}, for the reasons above.")
        stored = _StoredScores(format=FORMAT, settings=way_to_run, rows=scores.rows)
        write_json(path, stored.model_dump(mode="json"))
    return summarised(stored.rows, settings.labels, tolerance_mm, [case.name for case in held_out])
