"""The one Train path: cache, split, then epochs, validation and publishing."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowmem.atomic import remove_abandoned
from lowmem.cache.store import Cache
from lowmem.errors import DiskError, LowmemError, OutOfRoomError
from lowmem.inference.predict import load_network
from lowmem.inference.windows import WindowPlan
from lowmem.memory.job import Job, start_job
from lowmem.memory.ladder import Ladder
from lowmem.models.experience import Experience
from lowmem.models.model import Model
from lowmem.models.settings import Settings
from lowmem.progress import clock
from lowmem.training.batches import batches
from lowmem.training.cases import Case
from lowmem.training.dataset import CachedCase, cache_cases
from lowmem.training.learner import Learner
from lowmem.training.loop import Loop
from lowmem.training.planning import TrainPlanner
from lowmem.training.publishing import Publisher, require_room_for_weights
from lowmem.training.split import FEWEST_TO_HOLD_OUT, held_out_names
from lowmem.training.start import starting_network
from lowmem.training.stats import Stats
from lowmem.training.survey import admitted_scans, with_channels_of
from lowmem.training.validation import rehearse, score
from lowmem.volumes.labels import class_named

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    published: bool  # False if no epoch was as good as the weights that were served already
    weights: Path  # the best of this run
    dice: float | None  # their mean on the held-out cases, if there are any
    steps: int
    skipped: dict[str, str]  # cases that could not be used, and why
    memory: dict[str, Any] = field(default_factory=dict)  # planned and measured peaks, and where each stage ran
    notes: list[str] = field(default_factory=list)  # warnings about the labels and scans that were used


def train(model: Model, cases: Iterable[Case]) -> Training:
    """Train on patches of `cases`, and publish the weights for Run whenever they are the best so far."""
    settings, start, cases = model.training_settings(), time.monotonic(), list(cases)
    with _training_lock(model):
        stats = Stats(model, settings.max_epochs)
        try:
            settings = with_channels_of([case.scan for case in cases], settings)
            planner = partial(TrainPlanner, settings, admitted_scans(cases, settings))
            with (
                Cache(settings.cache_dir, settings.cache_limit) as cache,
                start_job(settings, planner, cache.root, lasting=True) as job,
            ):
                result = _train(model, cases, settings, stats, job, cache)
        except BaseException as error:
            stats.update(stage="failed", error=str(error) or type(error).__name__)
            raise
        stats.update(stage="done", total_time=clock(time.monotonic() - start))
    return result


def _train(
    model: Model, cases: Sequence[Case], settings: Settings, stats: Stats, job: Job[TrainPlanner], cache: Cache
) -> Training:
    logger.info("%s", job)
    require_room_for_weights(model, settings)
    learner = Learner(starting_network(model, settings), settings)
    cached, skipped = cache_cases(
        cases, settings, lambda done: stats.update(stage=f"caching {done} of {len(cases)}"), cache
    )
    training, held_out = _split(model, cached, settings)
    notes = [*_absent_labels(training, held_out, settings), *(note for case in cached for note in case.notes)]
    notes += dict.fromkeys(note for each in {case.folder_notes for case in cases} for note in each)
    stats.update(stage="training", train_cases=len(training), val_cases=len(held_out))
    stats.update(skipped=skipped, warnings=notes)
    if held_out:  # only a whole scan fills the shelf, so its file is not rehearsed but worked out
        cache.upkeep.make_scratch_room(job.planner.scratch_bytes(job.plan), "validation")
    experience = Experience.of([case.image.scan for case in training])
    publisher = Publisher(model, settings, experience, _served_dice(model, held_out, settings, job))
    stats.update(best_metric=publisher.served_dice)

    interval = settings.val_interval or _affordable_interval(held_out, settings)
    job.ladder.attempt("while placing the network", lambda plan: learner.move_to(plan.placement.network))
    if held_out:
        rehearse(held_out, learner.network, settings, _validation_ladder(job, settings))
    logger.info("Training on %s, validating every %d epoch(s).", job.ladder.plan.placement.network, interval)
    with closing(batches(training, settings, job.plan.placement.work)) as stream:
        loop = Loop(learner, stream, settings, job.ladder)
        stale, finished = 0, False
        while not finished:
            loss = loop.run_epoch()
            finished = loop.share_done == 1
            total = loop.epochs if finished else max(round(loop.epochs / loop.share_done), loop.epochs + 1)
            logger.info("Epoch %d of %d: loss %.4f", loop.epochs, total, loss)
            if loop.epochs == 1 and not finished:
                logger.info("%s", job)
            stats.update(epoch=loop.epochs, total_epochs=total, loss=loss, memory=job.report())
            if finished or loop.epochs % interval == 0:
                scores = score(held_out, learner.network, settings, _validation_ladder(job, settings))
                stale = 0 if publisher.offer(learner.network, scores.mean) else stale + 1
                if held_out:
                    logger.info("Held out: %s", scores)
                stats.update(best_metric=publisher.served_dice, dice=scores.by_label, published=publisher.published)
            if 0 < settings.early_stop_patience <= stale and not finished:
                logger.info("Stopping early: no gain in %d validation(s).", stale)
                stats.update(total_epochs=loop.epochs)
                finished = True

    weights = model.published_path if publisher.published else publisher.unpublished_path
    if publisher.published:
        logger.info("Published %s", weights)
    else:
        message = "Not published: Dice %.3f is below the served weights' %.3f. This run's best is kept as %s"
        logger.warning(message, publisher.best_dice, publisher.served_dice, weights)
    stats.update(memory=(memory := job.report()))
    return Training(publisher.published, weights, publisher.best_dice, loop.steps, skipped, memory, notes)


def _validation_ladder(job: Job[TrainPlanner], settings: Settings) -> Ladder:
    return job.side_ladder("validation", *job.planner.validation(job.ladder.plan, settings))


@contextmanager
def _training_lock(model: Model) -> Iterator[None]:
    model.run_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(model.run_dir / "train.lock").acquire(timeout=0)
    except Timeout as error:
        raise LowmemError(f"Model {model.name!r} is being trained already. Stop that run, or wait for it.") from error
    with lock:
        # Stop kills the trainer, perhaps in the middle of a write.
        remove_abandoned(model.weights_dir, model.run_dir, model.run_dir / "earlier")
        yield


def _split(model: Model, cases: list[CachedCase], settings: Settings) -> tuple[list[CachedCase], list[CachedCase]]:
    names = held_out_names([case.name for case in cases], settings.val_split, model.run_dir / "split.json")
    training = [case for case in cases if case.name not in names]
    logger.info("%d scan(s) to train on, %d held out.", len(training), len(names))
    if not names:
        logger.warning("There is no held-out score until %d scans are labelled.", FEWEST_TO_HOLD_OUT)
    return training, [case for case in cases if case.name in names]


def _absent_labels(training: list[CachedCase], held_out: list[CachedCase], settings: Settings) -> list[str]:
    trained, scored = ({index for case in cases for index in case.class_of.values()} for cases in (training, held_out))
    if not trained:
        raise LowmemError(f"The labels to train on, such as {training[0].label.source}, are all empty.")
    notes = []
    for where, is_scored in [("have no voxels in any case", False), ("occur only in held-out cases", True)]:
        absent = [name for name, n in settings.class_numbers.items() if n not in trained and (n in scored) == is_scored]
        if absent:
            notes.append(f"The model will not learn these labels, which {where}: {', '.join(absent)}.")
            logger.warning("%s", notes[-1])
    return notes


def _served_dice(model: Model, held_out: list[CachedCase], settings: Settings, job: Job[TrainPlanner]) -> float | None:
    """The score to beat, unless there are no served weights that Run can use for these labels."""
    if not held_out or model.weights_path() is None:
        return None
    try:
        served = model.served()
        theirs = [class_named(name, served.settings.labels) for name in settings.labels]
        if sorted(theirs) != list(range(1, served.settings.classes)) or served.settings.channels != settings.channels:
            return None
        cases = [
            replace(case, class_of={code: theirs[n - 1] for code, n in case.class_of.items()}) for case in held_out
        ]
        scores = score(cases, load_network(served), served.settings, _validation_ladder(job, served.settings))
    except (OutOfRoomError, DiskError):  # no fault of theirs, so no reason to replace them
        raise
    except LowmemError as error:
        logger.warning("The served weights cannot be scored, so any new ones will replace them. %s", error)
        return None
    logger.info("The served weights, held out: %s", scores)
    return scores.mean


def _affordable_interval(held_out: list[CachedCase], settings: Settings) -> int:
    """Epochs between validations that keep them to about a quarter of the run. A window costs a third of a patch."""
    plans = (WindowPlan.over(case.image.grid.shape, settings.roi_size, settings.overlap) for case in held_out)
    return max(math.ceil(sum(map(len, plans)) / (settings.steps_per_epoch * settings.batch_size)), 1)
