"""Find out within seconds whether a Train is sure to fail."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from lowmem.cache.store import Cache
from lowmem.data.cases import Case
from lowmem.data.ground_truth import read_ground_truth
from lowmem.data.survey import NothingUsableError, checked_header, nothing_usable, usable_geometries
from lowmem.devices.gpu import find_gpu
from lowmem.errors import DiskError, LowmemError
from lowmem.memory.budget import find_budget
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.model import Model
from lowmem.optimization.planning import TrainPlanner
from lowmem.settings.schema import TrainSettings
from lowmem.training.preparation import Outset
from lowmem.training.publishing import require_room_for_weights
from lowmem.utils.progress import CancelledError, cancelled_by, with_progress
from lowmem.volumes.files import open_volume

T = TypeVar("T")
_PATIENCE_SECONDS = 3
_MOST_CASES = 50


def sample_of(cases: Sequence[T]) -> Sequence[T]:
    """As many as are checked, spread evenly."""
    count = min(len(cases), _MOST_CASES)
    return [cases[number * len(cases) // count] for number in range(count)]


def check_training(model: Model, cases: Sequence[Case], starts_now: bool, are_all: bool = True) -> None:
    """For a trainer in a process of its own. Memory is only checked if it `starts_now`, and is not queued.

    Only a sample of the cases is opened, so the cost does not grow with the folder. The trainer reports the faults of
    the others. Unless `cases` `are_all`, they are such a sample already.
    """
    sample = _opened_in_time(sample_of(cases))
    try:
        _check(model, sample, starts_now)
    except NothingUsableError:
        if are_all and len(sample) == len(cases):
            raise


def _opened_in_time(cases: Sequence[Case]) -> Sequence[Case]:
    """The first, and as many more as time allows. A DICOM series has a header for each slice."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for count, case in enumerate(cases, start=1):
        with suppress(LowmemError):
            open_volume(case.scan)
        if time.monotonic() > deadline:
            return cases[:count]
    return cases


def _check(model: Model, cases: Sequence[Case], starts_now: bool) -> None:
    settings = Outset.of(model, cases, may_resume=False).settings
    gpu, scans = find_gpu(settings.device), usable_geometries(cases, settings)
    if starts_now:
        budget = find_budget(settings, gpu, gpu.free_for_a_new_process() if gpu else 0)
        TrainPlanner(settings, scans, budget).choose()
    if settings.pretrained and (path := model.weights_path()):
        read_checkpoint(path)
    require_room_for_weights(model, settings)
    out_of_patience = threading.Event()
    timer = threading.Timer(_PATIENCE_SECONDS, out_of_patience.set)
    timer.start()
    try:
        with suppress(CancelledError), cancelled_by(out_of_patience):
            _find_one_label(cases, settings)
    finally:
        timer.cancel()


def _find_one_label(cases: Sequence[Case], settings: TrainSettings) -> None:
    """What is cached here serves the trainer. If it takes long, the rest is left to the trainer."""
    cache, faults = Cache(settings.cache_dir), {}
    for case in with_progress(cases, len(cases), "Looking for a usable label"):
        try:
            scan = checked_header(case, settings)
            if read_ground_truth(case, scan, settings.labels, cache, settings.is_class_agnostic).class_of:
                return
            faults[case.name] = f"{case.label} is empty."
        except DiskError:
            raise
        except LowmemError as error:
            faults[case.name] = str(error)
    raise nothing_usable(faults)
