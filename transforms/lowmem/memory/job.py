"""A Run or a Train from the side of memory: planned, given its share of the card, measured and cleaned up."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
from lowmem.settings.schema import RunSettings
from lowmem.utils.units import size_text

logger = logging.getLogger(__name__)

P = TypeVar("P", bound=Planner)


class Job(Generic[P]):
    def __init__(self, planner: P, plan: Plan, ram: PeakMemory) -> None:
        self.planner = planner
        self.plan = plan
        self.fallback = OomFallback(plan, planner.below, list(plan.notes))
        self._sides: dict[str, OomFallback] = {}
        self._ram = ram
        self._gpu = planner.budget.gpu if plan.placement.network != CPU else None
        if self._gpu:
            self._gpu.reset_peaks()
            self._bytes_before = self._gpu.peaks()

    def side_fallback(self, stage: str, planner: Planner, plan: Plan) -> OomFallback:
        """For a stage that steps down by itself, and starts from the top each time. The latest one is reported."""
        self._sides[stage] = OomFallback(plan, planner.below, self.fallback.notes)
        return self._sides[stage]

    def report(self) -> dict[str, Any]:
        """Planned and measured peaks so far, and where each stage ran. docs/gpu.md explains the keys."""
        peaks = self._gpu and [now - before for now, before in zip(self._gpu.peaks(), self._bytes_before, strict=True)]
        allocated, reserved = peaks or (0, 0)
        places = [self.planner.stages(plan.placement) for plan in self.fallback.plans]
        stages = {stage: [each[stage] for each in places] for stage in places[0]}
        stages |= {stage: [str(plan.placement.network) for plan in side.plans] for stage, side in self._sides.items()}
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
        how = f"{report['precision']}, {report['batch']} at a time{', checkpointing' * report['checkpointing']}"
        return f"Memory: {'; '.join([*peaks, *places, how])}."


def budget_now(settings: RunSettings, scratch: Path) -> Budget:
    """What a job would get that started now."""
    if (gpu := find_gpu(settings.device)) is None:
        return find_budget(settings, None, 0)
    with Claims(scratch / "claims", gpu).turn() as others:
        release_cache()
        return find_budget(settings, gpu, gpu.free_bytes(), others)


@contextmanager
def start_job(
    settings: RunSettings, make_planner: Callable[[Budget], P], scratch: Path, lasting: bool = False
) -> Iterator[Job[P]]:
    """Plan, or raise `NoFitError`.

    Jobs with the same `scratch` folder share a card, and wait for one that is not `lasting`.
    Nothing of the job stays on the card afterwards, provided that only functions called in the block held it.
    """
    gpu = find_gpu(settings.device)
    with ExitStack() as stack:
        claims = Claims(scratch / "claims", gpu) if gpu else None
        with ExitStack() as turn:
            others = turn.enter_context(claims.turn()) if claims else []
            if gpu:
                release_cache()
            planner = make_planner(find_budget(settings, gpu, gpu.free_bytes() if gpu else 0, others))
            plan = planner.choose()
            if gpu and claims and plan.placement.network != CPU:
                share = planner.share(plan)
                stack.enter_context(claims.hold(Claim(lasting, share, planner.budget.free_bytes - share)))
                stack.enter_context(gpu.capped(share))
        for note in plan.notes:
            logger.warning("%s", note)
        process = psutil.Process()
        job = Job(planner, plan, stack.enter_context(PeakMemory(lambda: process.memory_info().rss)))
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
