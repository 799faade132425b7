"""From a model and files to the settings of a run, and to cached cases on either side of the split."""

import logging
import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lowmem.autoconfig.choose import choose, described, outgrown, stand_ins, step_cost, with_workers
from lowmem.autoconfig.fingerprint import Fingerprint
from lowmem.cache.store import Cache
from lowmem.data.cached_cases import CachedCase, cache_cases
from lowmem.data.cases import Case, notes_on
from lowmem.data.split import FEWEST_TO_HOLD_OUT, held_out_names, split_path
from lowmem.data.survey import usable_geometries, with_channels_of
from lowmem.devices.process_group import ProcessGroup
from lowmem.errors import LowmemError
from lowmem.memory.budget import Budget
from lowmem.memory.job import budget_now
from lowmem.models.model import Model
from lowmem.reporting.stats import Stats
from lowmem.settings.schema import TrainSettings
from lowmem.training.resuming import ResumeState, interrupted_run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 0.25


@dataclass(frozen=True)
class Outset:
    settings: TrainSettings
    to_choose: tuple[str, ...]  # for which `settings` has stand-ins
    interrupted: ResumeState | None

    @classmethod
    def of(cls, model: Model, cases: Sequence[Case], may_resume: bool = True) -> "Outset":
        """From the headers and the model's folder."""
        settings: TrainSettings = model.training_settings()
        names = model.to_choose()
        if "network" in names:  # the channels are those of today's scans
            settings = settings.model_copy(update={"network": TrainSettings().network})
        settings = with_channels_of([case.scan for case in cases], settings)
        if interrupted := interrupted_run(model, settings) if may_resume else None:
            settings, names = interrupted.settings, tuple(name for name in names if name == "workers")
        if set(names) - {"workers"}:
            settings = stand_ins(settings, names, usable_geometries(cases, None))
        return cls(settings, names, interrupted)

    def on_own_machine(self, model: Model, group: ProcessGroup) -> "Outset":
        """Hosts differ in their cards and disks."""
        own = model.configured.model_dump(include={"cache_dir", "cache_limit", "gpu_budget", "ram_budget"})
        own["device"] = group.take_device(model.configured.device)
        return replace(self, settings=self.settings.model_copy(update=own))


@dataclass(frozen=True)
class Split:
    training: list[CachedCase]
    held_out: list[CachedCase]
    skipped: dict[str, str]
    notes: list[str]


def shared_among(budget: Budget, settings: TrainSettings, group: ProcessGroup) -> Budget:
    """The ranks on one host all see the same free RAM."""
    return budget if settings.ram_budget else replace(budget, ram_bytes=budget.ram_bytes / group.local_size)


def settle(
    model: Model, outset: Outset, cases: Sequence[Case], cache: Cache, stats: Stats, group: ProcessGroup
) -> tuple[TrainSettings, list[CachedCase]]:
    """The settings of this rank, with all that was left to Train filled in, and the cases that were read for that."""
    cached: list[CachedCase] = []
    settings, names = outset.settings, [name for name in outset.to_choose if name != "workers"]
    if outset.to_choose:
        budget = shared_among(budget_now(settings, cache.root), settings, group)
        settings = with_workers(settings, outset.to_choose, budget, group)
    if names:
        cached, _ = cache_cases(cases, settings, cache, _reporter(stats, len(cases)), group, is_quiet=True)
        scans, data = (
            [case.image.scan.geometry for case in cached],
            group.broadcast(lambda: Fingerprint.of(cached, settings)),
        )
        # The rank with the least room decides.
        chosen = min(group.gather(choose(settings, names, data, scans, budget, group.size)), key=step_cost)
        settings = settings.model_copy(update={name: getattr(chosen, name) for name in names})
    if automatic := [name for name in model.automatic if name != "workers"]:
        how = (
            "Chosen from the data and the machine" if names else "Kept, until a Train without 'pretrained' chooses anew"
        )
        logger.info(
            "%s:%s", how, "".join(f"\n  {name}: {text}" for name, text in described(settings, automatic).items())
        )
    return settings, cached


def prepare_split(
    model: Model,
    cases: Sequence[Case],
    settings: TrainSettings,
    cache: Cache,
    stats: Stats,
    group: ProcessGroup,
    known: Sequence[CachedCase],
) -> Split:
    cached, skipped = cache_cases(cases, settings, cache, _reporter(stats, len(cases)), group, known=known)
    names, empty = [case.name for case in cached], {case.name for case in cached if not case.class_of}
    chosen = group.broadcast(lambda: held_out_names(names, settings.val_split, split_path(model), empty))
    training, held_out = ([case for case in cached if (case.name in chosen) == side] for side in (False, True))
    logger.info("%d scan(s) to train on, %d held out.", len(training), len(held_out))
    notes = _absent_labels(training, held_out, settings) + notes_on(cases, settings.labels)
    if not held_out:
        notes.append(f"There is no held-out score until {FEWEST_TO_HOLD_OUT} scans are labelled.")
    elif chosen <= empty:
        notes.append(
            "There is no held-out score, since the labels of the held-out scans are empty. Label another scan."
        )
    if kept := {"spacing", "intensity"} & set(model.automatic) - set(model.to_choose()):
        notes += group.broadcast(lambda: outgrown(settings, kept, Fingerprint.of(training, settings)))
    if "R" in settings.mirror and (sided := [name for name in settings.labels if _names_a_side(name)]):
        notes.append(f"'mirror' has R, so the model cannot tell the sides of: {', '.join(sided)}.")
    for note in notes:
        logger.warning("%s", note)
    notes += [note for case in cached for note in case.notes]
    shared = {id(case.folder_notes): case.folder_notes for case in cases}  # hashing them would cost cases × notes
    notes += dict.fromkeys(note for each in shared.values() for note in each)
    return Split(training, held_out, skipped, notes)


def _reporter(stats: Stats, count: int) -> Callable[[int], None]:
    """Each report is written through to the disk, which takes longer than finding a scan that is cached already."""
    reported = -math.inf

    def report(done: int) -> None:
        nonlocal reported
        if done == count or time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            stats.update(stage=f"caching {done} of {count}")
            reported = time.monotonic()

    return report


def _names_a_side(label: str) -> bool:
    return bool(re.search(r"left|right|(^|[\W_])[lr]($|[\W_])", label, re.IGNORECASE))


def _absent_labels(training: list[CachedCase], held_out: list[CachedCase], settings: TrainSettings) -> list[str]:
    trained, scored = ({index for case in cases for index in case.class_of.values()} for cases in (training, held_out))
    if not trained:
        raise LowmemError(f"The labels to train on, such as {training[0].label.source}, are all empty.")
    notes = []
    for where, is_scored in [("have no voxels in any case", False), ("occur only in held-out cases", True)]:
        absent = [name for name, n in settings.class_numbers.items() if n not in trained and (n in scored) == is_scored]
        if absent:
            notes.append(f"The model will not learn these labels, which {where}: {', '.join(absent)}.")
    return notes
