"""The one Train path, for one process or many: settle the settings, cache, split, and complete a run."""

import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lowmem.autoconfig.choose import described
from lowmem.cache.store import Cache
from lowmem.data.cached_cases import CachedCase
from lowmem.data.cases import Case, datasets_of
from lowmem.data.dataset_labels import with_labels_of
from lowmem.data.survey import usable_geometries
from lowmem.devices.placement import CPU
from lowmem.devices.process_group import ProcessGroup, joined_group
from lowmem.memory.job import Job, start_job
from lowmem.models.model import Model
from lowmem.models.pipeline import refuse_pipeline
from lowmem.networks.build import build_network
from lowmem.optimization.learner import Learner
from lowmem.optimization.planning import TrainPlanner
from lowmem.reporting.history import History
from lowmem.reporting.reporter import Reporter
from lowmem.reporting.stats import Stats
from lowmem.settings.schema import RECORDED, TrainSettings
from lowmem.training.initial_weights import starting_network
from lowmem.training.launch import gpus_to_use, launch
from lowmem.training.lock import training_lock
from lowmem.training.preparation import Outset, prepare_split, settle, shared_among
from lowmem.training.publishing import require_room_for_weights
from lowmem.training.resuming import ResumeState, resume_path
from lowmem.training.run import TrainingRun
from lowmem.utils.progress import clock

logger = logging.getLogger(__name__)

_STARVED_SHARE = 0.15


@dataclass(frozen=True)
class Training:
    published: bool  # False if no epoch was as good as the weights that were served already
    weights: Path  # the best of this run
    dice: float | None  # their mean on the held-out cases, if there are any
    steps: int  # with those from before it was resumed
    skipped: dict[str, str]  # cases that could not be used, and why
    memory: dict[str, Any] = field(default_factory=dict)  # planned and measured peaks, and where each stage ran
    notes: list[str] = field(default_factory=list)  # warnings about the labels and scans that were used
    report: Path | None = None  # the HTML file. TensorBoard's files lie beside it.
    data_wait_share: float = 0.0  # of the steps' time


def train(model: Model, cases: Iterable[Case]) -> Training:
    """Train on patches of `cases`, and publish the weights for Run whenever they are the best so far.

    A new name without `labels` takes those of the cases' data set.
    A run that was cut short is resumed. Under `torchrun`, every rank calls this and gets the same result.
    """
    refuse_pipeline(model)
    model = with_labels_of(cases := list(cases), model)
    for dataset in datasets_of(cases):  # what is wrong for every case is refused before any is cached
        dataset.names_for(model.training_settings().labels)
    if (gpus := gpus_to_use(model.configured)) > 1:
        on_any_gpu = replace(model, requested=model.requested | {"device": "auto"})
        return launch(partial(_train_in_group, on_any_gpu, cases), gpus)
    with joined_group() as group:
        return _train_in_group(model, cases, group)


def _train_in_group(model: Model, cases: Sequence[Case], group: ProcessGroup) -> Training:
    start = time.monotonic()
    with ExitStack() as last:
        if group.is_leader:
            last.enter_context(training_lock(model))
        stats = Stats(model, model.configured.max_epochs, is_written=group.is_leader)
        try:
            outset = group.broadcast(lambda: Outset.of(model, cases)).on_own_machine(model, group)
            with Cache(outset.settings.cache_dir, outset.settings.cache_limit) as cache:
                settings, known = settle(model, outset, cases, cache, stats, group)
                scans = usable_geometries(cases, settings)
                with start_job(
                    settings,
                    lambda budget: TrainPlanner(settings, scans, shared_among(budget, settings, group), group.size),
                    cache.root,
                    lasting=True,
                ) as job:
                    result = _train(model, cases, known, outset, stats, job, cache, group, last)
        except BaseException as error:
            stats.update(stage="failed", error=str(error) or type(error).__name__)
            raise
        stats.update(stage="done", total_time=clock(time.monotonic() - start))
        if group.is_leader:
            resume_path(model).unlink(missing_ok=True)
    return group.broadcast(lambda: result)


def _train(
    model: Model,
    cases: Sequence[Case],
    known: Sequence[CachedCase],
    outset: Outset,
    stats: Stats,
    job: Job[TrainPlanner],
    cache: Cache,
    group: ProcessGroup,
    last: ExitStack,
) -> Training:
    """What is put on `last` happens once the stats say how the run has ended."""
    settings, interrupted = job.planner.settings, outset.interrupted
    logger.info("%s", job)
    history, reporter = interrupted.history if interrupted else History(), None
    if group.is_leader:
        require_room_for_weights(model, settings)
        reporter = Reporter(model, settings, history, stats)
        last.callback(reporter.close)
    learner = _learner(model, settings, interrupted, group)
    split = prepare_split(model, cases, settings, cache, stats, group, known)
    stats.update(stage="training", train_cases=len(split.training), val_cases=len(split.held_out), ranks=group.size)
    stats.update(skipped=split.skipped, warnings=split.notes, memory=job.report(), epoch=len(history.epochs))
    stats.update(settings=described(settings, RECORDED), automatic=model.automatic, resumed_at=history.steps or None)
    if split.held_out:  # only a whole scan fills the shelf, so its file is not rehearsed but worked out
        cache.evictor.make_scratch_room(job.planner.scratch_bytes(job.plan), "validation")

    run = TrainingRun(model, split, learner, history, job, stats, reporter, group)
    run.complete()

    dice, notes = history.best.dice if history.best else None, list(split.notes)
    weights = model.published_path if history.published else model.unpublished_path
    if history.published:
        logger.info("Published %s", weights)
    elif group.is_leader:
        message = "Not published: Dice %.3f is below the served weights' %.3f. This run's best is kept as %s"
        logger.warning(message, dice, run.baseline.dice, weights)
    if job.plan.placement.network != CPU and history.data_wait_share > _STARVED_SHARE and history.step_seconds > 60:
        notes.append(f"The GPU waited for data {history.data_wait_share:.0%} of the time. Raise 'workers'.")
        logger.warning("%s", notes[-1])
    stats.update(memory=(memory := job.report()), warnings=notes)
    report = reporter.report_path if reporter else None
    return Training(
        history.published, weights, dice, history.steps, split.skipped, memory, notes, report, history.data_wait_share
    )


def _learner(model: Model, settings: TrainSettings, interrupted: ResumeState | None, group: ProcessGroup) -> Learner:
    """Without a run to resume, the other ranks get the leader's weights when they join it."""
    if interrupted is None:
        return Learner(
            starting_network(model, settings) if group.is_leader else build_network(settings), settings, group
        )
    logger.info("Resuming at step %d, with the optimiser and the schedule.", interrupted.history.steps)
    learner = Learner(build_network(settings), settings, group, interrupted.learner)
    interrupted.learner.clear()  # or the run would hold its state twice
    return learner
