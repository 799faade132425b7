"""Plan the memory of a Run or a Train, claim its share of the GPU, measure its peaks, and clean up after it."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from lowmem.devices.gpu import find_gpu, release_cache
from lowmem.devices.out_of_memory import drop_locals, is_out_of_ram
from lowmem.devices.placement import CPU
from lowmem.errors import LowmemError
from lowmem.memory.budget import Budget, find_budget
from lowmem.memory.claims import Claim, Claims
from lowmem.memory.fallback import OomFallback
from lowmem.memory.peak import PeakMemory
from lowmem.memory.plan import Plan, Planner
from lowmem.settings.schema import ResourceSettings
from lowmem.utils.units import size_text

logger = logging.getLogger(__name__)

P = TypeVar("P", bound=Planner)
_watcher: ContextVar[Callable[["Job[Any]"], None] | None] = ContextVar("job_watcher", default=None)


class Job(Generic[P]):
    """A job holds the plan, the fallback and the measured memory of one Run or Train. `start_job` makes one."""

    def __init__(self, planner: P, plan: Plan, ram: PeakMemory) -> None:
        self.planner = planner
        self.plan = plan
        self.fallback = OomFallback(plan, planner.next_leaner, list(plan.notes))
        self._side_fallbacks: dict[str, OomFallback] = {}
        self._ram = ram
        self._gpu = planner.budget.gpu if plan.placement.network != CPU else None
        if self._gpu:
            self._gpu.reset_peaks()
        self._bytes_before = self._gpu.peaks() if self._gpu else (0, 0)

    def side_fallback(self, stage: str, planner: Planner, plan: Plan) -> OomFallback:
        """Give `stage` a fallback of its own, which starts from `plan` again. The report shows the latest one."""
        self._side_fallbacks[stage] = OomFallback(plan, planner.next_leaner, self.fallback.notes)
        return self._side_fallbacks[stage]

    def report(self) -> dict[str, Any]:
        """Return the planned and measured peaks, and where each stage ran. docs/reference/gpu.md explains the keys."""
        peaks = self._gpu.peaks() if self._gpu else (0, 0)
        allocated, reserved = (now - before for now, before in zip(peaks, self._bytes_before, strict=True))
        places = [self.planner.stages(plan.placement) for plan in self.fallback.plans]
        stages = {stage: [place[stage] for place in places] for stage in places[0]}
        for stage, fallback in self._side_fallbacks.copy().items():
            stages[stage] = [str(plan.placement.network) for plan in fallback.plans]
        placement = self.fallback.plan.placement
        return {
            "device": self._gpu.name if self._gpu else "cpu",
            "planned": {"gpu_bytes": self.plan.gpu_bytes, "ram_bytes": self.plan.ram_bytes},
            "measured": {
                "gpu_bytes": allocated,
                "gpu_reserved_bytes": reserved,
                "ram_bytes": self._ram.peak_bytes - self._ram.idle_bytes,
            },
            "stages": {stage: ", then ".join(dict.fromkeys(devices)) for stage, devices in stages.items()},
            "batch": placement.batch,
            "precision": placement.precision,
            "backend": placement.backend,
            "checkpointing": placement.checkpointing,
            "notes": list(self.fallback.notes),
        }

    def __str__(self) -> str:
        report = self.report()
        peaks = [
            f"{name} {size_text(report['planned'][key])} planned"
            + (f", {size_text(report['measured'][key])} measured" if report["measured"][key] else "")
            for name, key in [("GPU", "gpu_bytes"), ("RAM", "ram_bytes")]
            if report["planned"][key]
        ]
        places = [
            f"{', '.join(stage for stage, _ in stages)} on {place}"
            for place, stages in itertools.groupby(report["stages"].items(), key=lambda item: item[1])
        ]
        how = f"{report['precision']}, {report['batch']} at a time"
        how += "" if report["backend"] == "torch" else f", backend={report['backend']}"
        return f"Memory: {'; '.join([*peaks, *places, how])}{', checkpointing' if report['checkpointing'] else ''}."


@contextmanager
def watching_jobs(watcher: Callable[[Job[Any]], None]) -> Iterator[None]:
    """Hand each job that starts in the block to `watcher`, so that another thread can report on it meanwhile."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def _locked_budget(settings: ResourceSettings, scratch: Path) -> Iterator[Budget]:
    """Yield what a job may take now. No other job claims a share of the GPU until the block ends."""
    if (gpu := find_gpu(settings.device)) is None:
        yield find_budget(settings, None, 0)
        return
    with Claims(scratch / "claims", gpu).locked() as others:
        release_cache()
        yield find_budget(settings, gpu, gpu.free_bytes(), others)


def budget_now(settings: ResourceSettings, scratch: Path) -> Budget:
    """Return the budget that a job would get if it started now."""
    with _locked_budget(settings, scratch) as budget:
        return budget


@contextmanager
def start_job(
    settings: ResourceSettings, make_planner: Callable[[Budget], P], scratch: Path, is_long_running: bool = False
) -> Iterator[Job[P]]:
    """Plan a job and hold its share of the GPU during the block, or raise `NoFitError`.

    Jobs with the same `scratch` folder share a GPU, and wait for one that is not long-running.
    Nothing of the job stays on the GPU afterwards, provided that only functions called in the block held it.
    """
    with ExitStack() as stack:
        with _locked_budget(settings, scratch) as budget:
            gpu, planner = budget.gpu, make_planner(budget)
            plan = planner.choose()
            if gpu and plan.placement.network != CPU:
                share = planner.share(plan)
                claim = Claim(is_long_running, share, planner.budget.free_bytes - share)
                stack.enter_context(Claims(scratch / "claims", gpu).hold(claim))
                stack.enter_context(gpu.capped(share))
        for note in plan.notes:
            logger.warning("%s", note)
        process = psutil.Process()
        job = Job(planner, plan, stack.enter_context(PeakMemory(lambda: process.memory_info().rss)))
        if watcher := _watcher.get():
            watcher(job)
        try:
            yield job
        except BaseException as error:
            if gpu:
                drop_locals(error)
                release_cache(collect=True)
            if is_out_of_ram(error):
                raise LowmemError(
                    f"{planner.title} ran out of RAM. Close other programs, or set 'ram_budget' to what is really free."
                ) from error
            raise
        logger.info("%s", job)
