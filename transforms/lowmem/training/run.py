"""A run that is under way: epochs, validation, publishing, and the state to resume from."""

import logging
from contextlib import closing
from functools import partial

import torch

from lowmem.cache.keys import digest
from lowmem.data.batches import batches
from lowmem.data.cached_cases import CachedCase
from lowmem.data.provenance import digests_of, inherited_digests
from lowmem.devices.process_group import ProcessGroup
from lowmem.evaluation.baseline import served_baseline
from lowmem.evaluation.validation import Scores, dry_run, passes_for, score
from lowmem.memory.fallback import OomFallback
from lowmem.memory.job import Job
from lowmem.models.model import Model
from lowmem.models.training_ranges import TrainingRanges
from lowmem.optimization.learner import Learner
from lowmem.optimization.planning import TrainPlanner
from lowmem.reporting.history import Best, History, Overlay
from lowmem.reporting.reporter import Reporter
from lowmem.reporting.stats import Stats
from lowmem.reporting.worst_cases import WorstCases
from lowmem.settings.schema import TrainSettings
from lowmem.training.loop import Loop
from lowmem.training.preparation import Split
from lowmem.training.publishing import Publisher, has_published
from lowmem.training.resuming import served_digest, write_state

logger = logging.getLogger(__name__)

_WINDOWS_A_PATCH = 3  # that validation gets through in the time of one training patch
_FEWEST_VALIDATIONS = 4


class TrainingRun:
    """Every rank has one. Only the leader's publishes, and has a `reporter`."""

    def __init__(
        self,
        model: Model,
        split: Split,
        learner: Learner,
        history: History,
        job: Job[TrainPlanner],
        stats: Stats,
        reporter: Reporter | None,
        group: ProcessGroup,
    ) -> None:
        self._model, self._split, self._learner, self._history = model, split, learner, history
        self._job, self._stats, self._reporter, self._group = job, stats, reporter, group
        self._settings = settings = job.planner.settings
        self._worst_cases = WorstCases(settings)
        self._served = served_digest(model) if group.is_leader else ""
        scored_on = digest(
            " ".join(
                f"{case.image.scan.folder.name} {case.label.folder.name} {case.class_of}" for case in split.held_out
            )
        )
        if scored_on != history.held_out:  # scores of other cases or labels say nothing of these
            history.held_out, history.best, history.stale = scored_on, None, 0
        history.published = is_own = group.broadcast(lambda: has_published(model, history))
        scorer = partial(self._score, worst_cases=self._worst_cases if is_own else None)
        self.baseline = served_baseline(model, split.held_out, settings, scorer, group)
        if is_own and self.baseline.scores:  # so the run's best weights are the served ones, until they are beaten
            self._keep_if_best(self.baseline.scores, self._worst_cases.overlays(group))
        stats.update(best_metric=self.baseline.dice, served_dice=self.baseline.dice)
        if group.is_leader:
            inherited = history.trained_on or inherited_digests(model, split.training)
            history.trained_on = {*digests_of(split.training), *inherited}
        training_ranges = TrainingRanges.of([case.image.scan for case in split.training])
        self._publisher = (
            Publisher(model, settings, training_ranges, history, self.baseline.bar) if group.is_leader else None
        )

    def complete(self) -> None:
        settings, history, learner, job = self._settings, self._history, self._learner, self._job
        job.fallback.attempt("while placing the network", lambda plan: learner.move_to(plan.placement.network))
        learner.join_group()
        if self._split.held_out:
            dry_run(self._split.held_out, learner.network, settings, self._validation_fallback(settings))
        logger.info(
            "Training on %s%s.",
            job.fallback.plan.placement.network,
            f", in {self._group.size} processes" * (self._group.size > 1),
        )
        work = job.plan.placement.work
        with closing(batches(self._split.training, settings, work, history.steps, self._group)) as stream:
            loop, is_over = Loop(learner, stream, settings, job.fallback, history, self._group), False
            while not is_over:
                # A resumed run may lack nothing but its last validation.
                if loop.share_done < 1:
                    loop.run_epoch(self._save)
                    self._stats.update(memory=job.report())
                    if self._reporter:
                        self._reporter.trained(loop.total_epochs, loop.seconds_left)
                epochs, is_over = len(history.epochs), loop.share_done == 1
                if epochs == 1 and not is_over:
                    logger.info("%s", job)
                if is_over or self._is_validation_due(loop.total_epochs):
                    if self._split.held_out:  # which can take long
                        self._save()
                    self._validate()
                if 0 < settings.early_stop_patience <= history.stale and not is_over:
                    logger.info("Stopping early: no gain in %d validation(s).", history.stale)
                    is_over = True
                if not is_over:
                    self._save()
        self._stats.update(epoch=len(history.epochs), total_epochs=len(history.epochs), seconds_left=0)

    def _save(self) -> None:
        if self._reporter:
            write_state(self._model, self._settings, self._history, self._learner.state_dict(), self._served)
            if self._history.epochs:
                self._reporter.write_report()

    def _validate(self) -> None:
        history, epoch, network = self._history, self._history.epochs[-1], self._learner.network
        self._learner.share_statistics()
        scores = self._score(self._split.held_out, network, self._settings, self._worst_cases)
        overlays = self._worst_cases.overlays(self._group)
        if self._split.held_out:
            logger.info("Held out: %s", scores)
        is_best = self._keep_if_best(scores, overlays)
        if self._publisher and self._publisher.offer(network, scores.mean, is_best):
            self._stats.update(best_metric=scores.mean)
        epoch.dice, epoch.by_label = scores.mean, scores.by_label
        history.validated, history.stale = len(history.epochs), 0 if is_best else history.stale + 1
        self._stats.update(dice=scores.by_label, published=history.published)
        if self._reporter:
            self._reporter.validated(overlays)

    def _keep_if_best(self, scores: Scores, overlays: list[Overlay]) -> bool:
        """Without a score, the newest weights count as the best."""
        history = self._history
        if scores.mean is None:
            return True
        if is_best := history.best is None or scores.mean > history.best.dice:
            history.best = Best(
                epoch=len(history.epochs),
                dice=scores.mean,
                by_label=scores.by_label,
                by_case=scores.by_case,
                overlays=overlays,
            )
        return is_best

    def _score(
        self,
        cases: list[CachedCase],
        network: torch.nn.Module,
        settings: TrainSettings,
        worst_cases: WorstCases | None = None,
    ) -> Scores:
        return score(cases, network, settings, self._validation_fallback(settings), self._group, worst_cases)

    def _validation_fallback(self, settings: TrainSettings) -> OomFallback:
        return self._job.side_fallback("validation", *self._job.planner.validation(self._job.fallback.plan, settings))

    def _is_validation_due(self, total_epochs: int) -> bool:
        """Validation gets a tenth of the time. If the accuracy would then hardly ever move, it gets up to half."""
        settings, epochs = self._settings, len(self._history.epochs)
        since = epochs - self._history.validated
        if settings.val_interval:
            return since >= settings.val_interval
        windows = sum(passes_for(case, settings) for case in self._split.held_out)
        cost = (
            windows / self._group.size / _WINDOWS_A_PATCH / (settings.steps_per_epoch * settings.batch_size)
        )  # epochs
        if settings.max_minutes and total_epochs - epochs < 2 * cost:  # it would use up the schedule's fall
            return False
        return since >= min(9 * cost, max(total_epochs // _FEWEST_VALIDATIONS, cost))
