"""Fit the network epoch by epoch. Between epochs, validate it, publish better weights and save the state to resume."""

import logging
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import torch

from lowmem.autoconfig.choose import settings_as_text
from lowmem.cache.keys import digest
from lowmem.cache.store import Cache
from lowmem.data.batches import batches
from lowmem.data.cached_cases import CachedCase
from lowmem.devices.placement import CPU
from lowmem.devices.process_group import ProcessGroup
from lowmem.errors import LowmemError
from lowmem.evaluation.baseline import Baseline, served_baseline
from lowmem.evaluation.label_check import FEWEST_STEPS, LabelCheck
from lowmem.evaluation.scores import Scores
from lowmem.evaluation.validation import PASSES_PER_STEP, dry_run, passes_for, score
from lowmem.memory.fallback import OomFallback
from lowmem.memory.job import Job
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.model import Model
from lowmem.networks.build import build_network
from lowmem.optimization.learner import Learner
from lowmem.optimization.planning import TrainPlanner
from lowmem.reporting.history import Best, Overlay
from lowmem.reporting.reporter import Reporter
from lowmem.reporting.worst_cases import WorstCases
from lowmem.settings.schema import RECORDED, TrainSettings
from lowmem.training.comparison import plan_comparison
from lowmem.training.initial_weights import starting_network
from lowmem.training.loop import Loop
from lowmem.training.preparation import Split
from lowmem.training.publishing import Publisher, has_published
from lowmem.training.resuming import ResumeState, served_digest, write_state

logger = logging.getLogger(__name__)

_FEWEST_VALIDATIONS = 4
_NOTABLE_WAIT_SHARE = 0.15


class TrainingRun:
    """Every rank has a run. Only the leader's run publishes weights and writes files."""

    def __init__(
        self,
        model: Model,
        split: Split,
        interrupted: ResumeState | None,
        job: Job[TrainPlanner],
        reporter: Reporter,
        group: ProcessGroup,
    ) -> None:
        self._model, self._split, self._job, self._reporter, self._group = model, split, job, reporter, group
        self._settings, self._record, self._history = job.planner.settings, reporter.record, reporter.record.history
        self._learner = _make_learner(model, self._settings, interrupted, group)
        self._worst_cases = WorstCases(self._settings)
        self._served_digest = served_digest(model) if group.is_leader else ""
        self._comparison = group.broadcast(
            lambda: plan_comparison(model, split.training, split.held_out, self._history)
        )
        self._split = replace(split, notes=[*split.notes, *self._comparison.notes])

    def fit_and_publish(self, cache: Cache) -> None:
        """Train to the end of the schedule, and publish weights whenever they reach the score of the served ones."""
        model, settings, split, job = self._model, self._settings, self._split, self._job
        self._record_start()
        if split.held_out:  # only a whole scan fills the spill file, so its size is computed and not tried out
            cache.evictor.make_scratch_room(job.planner.scratch_bytes(job.plan), "validation")
        baseline, publisher = self._score_served_weights(), None
        if self._group.is_leader:
            publisher = Publisher(model, settings, split.training, self._history, baseline.min_dice, self._comparison)
        job.fallback.attempt("while placing the network", lambda plan: self._learner.move_to(plan.placement.network))
        self._learner.join_group()
        if split.held_out:
            dry_run(split.held_out, self._learner.network, settings, self._validation_fallback(settings))
        processes = f", in {self._group.size} processes" if self._group.size > 1 else ""
        logger.info("Training on %s%s.", job.fallback.plan.placement.network, processes)
        self._record.ended_by = self._run_epochs(publisher)
        self._check_labels(cache)
        self._record_end()

    def _record_start(self) -> None:
        record, split = self._record, self._split
        record.train_cases, record.val_cases, record.ranks = len(split.training), len(split.held_out), self._group.size
        record.warnings, record.memory, record.resumed_at = split.notes, self._job.report(), self._history.steps or None
        record.settings, record.automatic = settings_as_text(self._settings, RECORDED), self._model.automatic
        record.write("training")

    def _score_served_weights(self) -> Baseline:
        model, history, held_out = self._model, self._history, self._split.held_out
        keys = (
            f"{case.image.scan.folder.name} {case.label.folder.name} {case.class_of}"
            f"{case.beneath or ''}{case.hidden or ''}"
            for case in held_out
        )
        if (scored_on := digest(" ".join(keys))) != history.held_out:  # scores on other cases say nothing of these
            history.held_out, history.best, history.stale = scored_on, None, 0
        history.published = self._group.broadcast(lambda: has_published(model, history))
        scorer = partial(self._score, worst_cases=self._worst_cases if history.published else None)
        baseline = served_baseline(model, self._comparison.among(held_out), self._settings, scorer, self._group)
        if history.published and baseline.scores:  # the served weights are this run's best, until they are beaten
            self._keep_if_best(baseline.scores, self._worst_cases.overlays(self._group))
        self._record.best_metric = self._record.served_dice = baseline.dice
        self._record.write()
        return baseline

    def _run_epochs(self, publisher: Publisher | None) -> str:
        """Return the name of the setting that has ended the training."""
        settings, history, job, group = self._settings, self._history, self._job, self._group
        stream = batches(self._split.training, settings, job.plan.placement.work, history.steps, group)
        with closing(stream), Loop(self._learner, stream, settings, job.fallback, history, group).reported() as loop:
            while True:
                if loop.share_done < 1:  # a resumed run may lack nothing but its last validation
                    loop.run_epoch(self._save)
                    self._record.memory = job.report()
                    self._reporter.epoch_ended(loop.total_epochs, loop.seconds_left)
                is_over = loop.share_done == 1
                if len(history.epochs) == 1 and not is_over:
                    logger.info("%s", job)
                if is_over or self._is_validation_due(loop.total_epochs):
                    if self._split.held_out:  # validation can take long
                        self._save()
                    self._validate(publisher)
                if is_over:
                    is_whole = history.steps >= settings.max_epochs * settings.steps_per_epoch
                    return "max_epochs" if is_whole else "max_minutes"
                if 0 < settings.early_stop_patience <= history.stale:
                    logger.info("Stopping early: no gain in %d validation(s).", history.stale)
                    return "early_stop_patience"
                self._save()

    def _check_labels(self, cache: Cache) -> None:
        """Name the labels that disagree most with the run's best weights, which the network then holds."""
        history, network, group = self._history, self._learner.network, self._group
        if history.steps < FEWEST_STEPS:
            self._reporter.labels_checked([], f"The labels are checked only after {FEWEST_STEPS} steps or more.")
            return
        if history.best and history.best.epoch != len(history.epochs) and (state := group.broadcast(self._best_state)):
            network.load_state_dict(state)
        fallback = self._validation_fallback(self._settings)
        check = LabelCheck(network, self._settings, fallback, history, group, cache.root)
        self._reporter.labels_checked(*check.run(self._split.training, self._split.held_out))

    def _best_state(self) -> dict[str, torch.Tensor] | None:
        """Return the run's best weights, unless somebody has replaced or deleted their file."""
        with suppress(LowmemError):
            best = read_checkpoint(
                self._model.published_path if self._history.published else self._model.unpublished_path
            )
            return best.state if best.run == self._history.run else None
        return None

    def _record_end(self) -> None:
        record, history, model = self._record, self._history, self._model
        if history.published:
            logger.info("Published %s", model.published_path)
        elif self._group.is_leader and self._comparison.is_with_ensemble:
            message = "Not published: the ensemble stays in service. 'lowmem restore' can serve this run's best, %s"
            logger.warning(message, model.unpublished_path)
        elif self._group.is_leader and history.best:
            message = "Not published: Dice %.3f is below the served weights' %.3f. This run's best is kept as %s"
            logger.warning(message, history.best.dice, record.served_dice, model.unpublished_path)
        has_waited = history.data_wait_share > _NOTABLE_WAIT_SHARE and history.step_seconds > 60
        if has_waited and self._job.plan.placement.network != CPU:
            note = f"The GPU waited for data {history.data_wait_share:.0%} of the time. Raise 'workers'."
            logger.warning("%s", note)
            record.warnings = [*self._split.notes, note]
        record.total_epochs, record.seconds_left, record.memory = len(history.epochs), 0, self._job.report()
        record.write()

    def _save(self) -> None:
        if self._group.is_leader:
            write_state(self._model, self._settings, self._history, self._learner.state_dict(), self._served_digest)
            self._reporter.write_report()

    def _validate(self, publisher: Publisher | None) -> None:
        history, epoch, network = self._history, self._history.epochs[-1], self._learner.network
        self._learner.broadcast_buffers()
        scores = self._score(self._split.held_out, network, self._settings, self._worst_cases)
        overlays = self._worst_cases.overlays(self._group)
        if self._split.held_out:
            logger.info("Held out: %s", scores)
        is_best = self._keep_if_best(scores, overlays)
        if publisher and publisher.publish_if_better(network, scores.mean, is_best):
            self._record.best_metric = scores.mean
        epoch.dice, epoch.by_label = scores.mean, scores.by_label
        history.validated, history.stale = len(history.epochs), 0 if is_best else history.stale + 1
        self._reporter.validation_ended(overlays)

    def _keep_if_best(self, scores: Scores, overlays: list[Overlay]) -> bool:
        """Store `scores` if they are the run's best, and say so. Without a score, the newest weights are the best."""
        history, mean = self._history, scores.mean
        if mean is None:
            return True
        if is_best := history.best is None or mean > history.best.dice:
            epoch, by_label = len(history.epochs), scores.by_label
            history.best = Best(epoch=epoch, dice=mean, by_label=by_label, by_case=scores.by_case, overlays=overlays)
        return is_best

    def _score(
        self, cases: list[CachedCase], network: torch.nn.Module, settings: TrainSettings, worst_cases: WorstCases | None
    ) -> Scores:
        return score(cases, network, settings, self._validation_fallback(settings), self._group, worst_cases)

    def _validation_fallback(self, settings: TrainSettings) -> OomFallback:
        return self._job.side_fallback("validation", *self._job.planner.validation(self._job.fallback.plan, settings))

    def _is_validation_due(self, total_epochs: int) -> bool:
        """Give validation a tenth of the time, or up to half if the score would otherwise hardly ever be updated."""
        settings, epochs = self._settings, len(self._history.epochs)
        epochs_since = epochs - self._history.validated
        if settings.val_interval:
            return epochs_since >= settings.val_interval
        passes = sum(passes_for(case, settings) for case in self._split.held_out)
        cost_in_epochs = passes / self._group.size / PASSES_PER_STEP / (settings.steps_per_epoch * settings.batch_size)
        if settings.max_minutes and total_epochs - epochs < 2 * cost_in_epochs:
            return False  # Validating now would use up the time that is left for lowering the learning rate.
        return epochs_since >= min(9 * cost_in_epochs, max(total_epochs // _FEWEST_VALIDATIONS, cost_in_epochs))


def _make_learner(model: Model, settings: TrainSettings, resumed: ResumeState | None, group: ProcessGroup) -> Learner:
    if resumed is None:  # the other ranks get the leader's weights when they join the group
        network = starting_network(model, settings) if group.is_leader else build_network(settings, settings.seed)
        return Learner(network, settings, group)
    logger.info("Resuming at step %d, with the optimiser and the schedule.", resumed.history.steps)
    learner = Learner(build_network(settings, settings.seed), settings, group, resumed.learner)
    resumed.learner.clear()  # or the run would hold its state twice
    return learner
