"""Train a model, in one process or in several. `_train_in_group` lists the steps of Train in their order."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lowmem.cache.store import Cache
from lowmem.data.cached_cases import cache_cases
from lowmem.data.case_channels import survey_for_training
from lowmem.data.cases import Case, Cases, as_cases, datasets_of
from lowmem.data.dataset_labels import with_dataset_labels
from lowmem.data.given_split import read_split
from lowmem.devices.process_group import ProcessGroup, joined_group
from lowmem.models.model import Model
from lowmem.models.pipeline import refuse_pipeline
from lowmem.reporting.doubtful_labels import DoubtfulLabel
from lowmem.reporting.reporter import Reporter
from lowmem.reporting.stats import TrainingRecord, start_record
from lowmem.training.fine_tuning import with_labelled_structures
from lowmem.training.fit import TrainingRun
from lowmem.training.launch import gpus_to_use, launch
from lowmem.training.lock import training_lock
from lowmem.training.preparation import check_weights, complete_setup, draft_setup, plan_memory, split_cases
from lowmem.training.resuming import resume_path
from lowmem.utils.progress import CancelledError, duration_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """`train` returns this summary of its run."""

    published: bool  # False if no epoch was as good as the weights that were served already
    weights: Path  # the best weights of this run
    dice: float | None  # their mean Dice on the held-out cases, if there are any
    steps: int  # including the steps from before the run was resumed
    skipped: dict[str, str]  # cases that could not be used, and why
    memory: dict[str, Any] = field(default_factory=dict)  # planned and measured peaks, and where each stage ran
    notes: list[str] = field(default_factory=list)  # warnings about the labels and scans that were used
    report: Path | None = None  # the HTML file. TensorBoard's files lie beside it.
    data_wait_share: float = 0.0  # the share of the steps' time that was spent waiting for data
    doubtful_labels: list[DoubtfulLabel] = field(default_factory=list)  # those that disagree most with the weights
    label_check: str = ""  # which labels were compared with the weights, and which were not


def train(model: Model, cases: Cases) -> Training:
    """Train on patches of `cases`, and publish the weights for Run whenever they are the best so far.

    `cases` is a folder, the result of `find_cases`, or dictionaries with paths under "image" and "label".
    A model with a new name and no `labels` takes the labels of the cases' data set.
    A run that was cut short is resumed. Under `torchrun`, every rank calls this and gets the same result.
    """
    refuse_pipeline(model)
    model = with_dataset_labels(cases := as_cases(cases), model.for_training())
    for dataset in datasets_of(cases):  # what is wrong for every case is refused before any is cached
        dataset.names_for(model.training_settings().labels)
    if (gpus := gpus_to_use(model.configured)) > 1:
        on_any_gpu = replace(model, requested=model.requested | {"device": "auto"})
        return launch(partial(_train_in_group, on_any_gpu, cases), gpus)
    with joined_group() as group:
        return _train_in_group(model, cases, group)


def _train_in_group(model: Model, cases: Sequence[Case], group: ProcessGroup) -> Training:
    """Survey the cases, fill the cache, choose the set-up, plan memory, fit and publish. Every rank runs this."""
    with _locked_and_reported(model, group) as reporter:
        given = group.broadcast(lambda: read_split(model.configured.split, [case.name for case in cases]))
        titles = {case.name: case.title for case in cases if case.title}
        model, cases = survey_for_training(model, cases)
        model = with_labelled_structures(model, cases, reporter, group)
        draft = group.broadcast(lambda: draft_setup(model, cases)).on_this_host(model, group)
        if draft.interrupted:
            reporter.record.history = draft.interrupted.history
        with Cache(draft.settings.cache_dir, draft.settings.cache_limit) as cache:
            fill_cache = partial(cache_cases, cases, cache=cache, on_progress=reporter.case_cached, group=group)
            # Unless the choice needs voxels, caching waits for the plan, so that a refusal comes within seconds.
            cached = fill_cache(draft.settings, is_quiet=True)[0] if draft.needs_voxels else []
            settings = complete_setup(model, draft, cached, cache, group)
            with plan_memory(model, settings, cases, cache, group) as job:
                logger.info("%s", job)
                if group.is_leader:
                    check_weights(model, settings)
                    reporter.open(settings, titles)
                cached, reporter.record.skipped = fill_cache(settings, known=cached)
                split = split_cases(model, cases, cached, settings, given, reporter.record.history, group)
                # No variable holds the run, so that its tensors have left the GPU when the job ends.
                TrainingRun(model, split, draft.interrupted, job, reporter, group).fit_and_publish(cache)
    return group.broadcast(lambda: _summary(model, reporter.record))


@contextmanager
def _locked_and_reported(model: Model, group: ProcessGroup) -> Iterator[Reporter]:
    """Hold the model's training lock, and record how the block ends. A run that succeeds leaves nothing to resume."""
    start = time.monotonic()
    with training_lock(model) if group.is_leader else nullcontext():
        record = start_record(model, model.configured.max_epochs, is_written=group.is_leader)
        with closing(Reporter(model, record)) as reporter:
            try:
                yield reporter
            except (KeyboardInterrupt, CancelledError):
                record.write("stopped")
                raise
            except BaseException as error:
                record.error = str(error) or type(error).__name__
                record.write("failed")
                raise
            record.total_time = duration_text(time.monotonic() - start)
            record.write("done")
            if group.is_leader:
                resume_path(model).unlink(missing_ok=True)


def _summary(model: Model, record: TrainingRecord) -> Training:
    history = record.history
    return Training(
        published=history.published,
        weights=model.published_path if history.published else model.unpublished_path,
        dice=history.best.dice if history.best else None,
        steps=history.steps,
        skipped=record.skipped or {},
        memory=record.memory or {},
        notes=record.warnings or [],
        report=Path(record.report) if record.report else None,
        data_wait_share=history.data_wait_share,
        doubtful_labels=record.doubtful_labels or [],
        label_check=record.label_check or "",
    )
