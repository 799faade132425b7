"""Choose, before any work, the fastest placement that fits the budget."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from lowmem.devices.gpu import CONTEXT_BYTES
from lowmem.devices.placement import CPU, Placement
from lowmem.devices.precision import choose_precision, faulty_cudnn
from lowmem.errors import LowmemError
from lowmem.memory.budget import HEADROOM_BYTES, Budget
from lowmem.memory.estimate import NetworkProfile, profile_of
from lowmem.settings.layers import as_text
from lowmem.settings.schema import RunSettings
from lowmem.utils.units import MIB, size_text

STAGES = ("weights", "optimizer", "activations", "logits", "blending", "data", "overhead")
# A GPU must hold this much for each byte of tensors: cuDNN's workspace and the allocator's gaps grow with them.
MARGIN = 1.25
# Devices differ in the small side outputs of their kernels.
SLACK = 1.02
# These are set so that the plans lie above the peaks in docs/benchmarks.md.
_CODE_BYTES = 96 * MIB
_HEAP_SHARE = 0.15


@dataclass(frozen=True)
class Plan:
    """A plan is a placement with the memory that it would take."""

    placement: Placement
    gpu: Mapping[str, int] = field(default_factory=dict)  # live tensor bytes at the peak, by stage
    ram: Mapping[str, int] = field(default_factory=dict)  # above the idle process
    spill_bytes: int = 0  # the most of the patches' overlap that waits in RAM before it goes to disk
    gpu_spill_bytes: int = 0  # the most of that overlap that waits on the GPU
    mask_spill_bytes: int = 0  # the most of the finished mask that waits in RAM until it can be written
    notes: tuple[str, ...] = ()  # warnings about where the plan departs from the settings

    @property
    def gpu_bytes(self) -> int:
        return sum(self.gpu.values())

    @property
    def gpu_bytes_with_margin(self) -> int:
        return math.ceil(MARGIN * self.gpu_bytes)

    @property
    def ram_bytes(self) -> int:
        return sum(self.ram.values())

    def fits(self, budget: Budget) -> bool:
        return self.gpu_bytes_with_margin <= budget.gpu_bytes and self.ram_bytes <= budget.ram_bytes


class NoFitError(LowmemError):
    """Even the `smallest` plan does not fit the budget."""

    def __init__(self, message: str, smallest: Plan) -> None:
        super().__init__(message)
        self.smallest = smallest

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.smallest)


def split_gpu_peak(peak: float, **stages: float) -> dict[str, int]:
    """Divide the `peak` bytes on a GPU among `stages`, and count the rest as activations."""
    left, shares = math.ceil(SLACK * peak), {}
    for stage, size in stages.items():
        shares[stage] = min(int(size), left)
        left -= shares[stage]
    return shares | {"activations": left}


def with_overhead(ram: Mapping[str, int], caching_bytes: int = 0) -> dict[str, int]:
    """Add what a process takes beside its arrays: code that is paged in, and freed blocks that the heap keeps.

    Caching comes before the other stages, so it counts only as far as it is larger.
    """
    ram = {**ram, "data": ram["data"] + max(caching_bytes + ram["weights"] - sum(ram.values()), 0)}
    return {**ram, "overhead": _CODE_BYTES + math.ceil(_HEAP_SHARE * sum(ram.values()))}


class Planner(ABC):
    """A planner estimates the memory of one job's placements. It never changes the patch size or the spacing."""

    title: ClassVar[str]
    trains: ClassVar[bool]
    work_stages: ClassVar[tuple[str, ...]]  # the stages that run on the device `Placement.work`

    def __init__(self, settings: RunSettings, budget: Budget) -> None:
        self.settings = settings
        self.budget = budget
        self.may_checkpoint = False
        self._is_3d = settings.network.get("spatial_dims") != 2

    @cached_property
    def profile(self) -> NetworkProfile:
        return profile_of(self.settings)

    @abstractmethod
    def plan_for(self, placement: Placement) -> Plan:
        """Work out the bytes that each stage of the job takes with this placement."""

    @abstractmethod
    def choose(self) -> Plan:
        """Return the fastest plan that fits the budget, or raise `NoFitError`."""

    def share(self, plan: Plan) -> int:
        """Return the GPU bytes to cap the job at. They leave room for cuDNN's faster algorithms if the budget can."""
        return int(min(self.budget.gpu_bytes, 2 * plan.gpu_bytes_with_margin + 256 * MIB))

    def next_leaner(self, plan: Plan) -> Plan | None:
        """Return the next step down from `plan` that fits the RAM, if there is one."""
        plans = map(self.plan_for, self._steps_from(plan.placement.step_down(self.may_checkpoint)))
        return next((lower for lower in plans if lower.ram_bytes <= self.budget.ram_bytes), None)

    def stages(self, placement: Placement) -> dict[str, str]:
        return {"network": str(placement.network)} | dict.fromkeys(self.work_stages, str(placement.work))

    def _fastest(self, batch: int) -> Placement:
        gpu = self.budget.gpu
        device = gpu.device if gpu else CPU
        is_fast = self.settings.speed == "fast" and not self.trains
        precision = choose_precision(self.settings.precision, gpu, self.trains, is_fast, self._is_3d)
        return Placement(device, device if self.settings.all_in_gpu else CPU, batch, precision)

    def _steps_from(self, placement: Placement | None) -> Iterator[Placement]:
        while placement:
            yield placement
            placement = placement.step_down(self.may_checkpoint)

    def _on_one_device(self, fastest: Placement) -> list[Placement]:
        return [placement for placement in self._steps_from(fastest) if placement.network == fastest.network]

    def _first_fit(self, candidates: list[Placement], budget: Budget) -> Plan | None:
        return next((self._with_notes(plan) for plan in map(self.plan_for, candidates) if plan.fits(budget)), None)

    def _first_fit_or_cpu(self, candidates: list[Placement]) -> Plan:
        """A Run goes to the CPU if others hold the room it needs, or if `device` is auto and the GPU too small."""
        if plan := self._first_fit(candidates, self.budget):
            return plan
        budget, smallest = self.budget, self.plan_for(candidates[-1])
        wanted = smallest.gpu_bytes_with_margin
        is_allowed = wanted <= (self.settings.gpu_budget or math.inf)
        may_leave = is_allowed and (self.settings.device == "auto" or self._fits_the_empty_gpu(smallest))
        if may_leave and wanted > budget.gpu_bytes and (plan := self.next_leaner(smallest)):
            note = f"Run does not fit {self._gpu_budget_text()}, so the network is on the CPU, which is slower."
            return replace(plan, notes=(note,))
        raise self._refusal(smallest, [])

    def _size_text(self) -> str:
        return f"roi_size {as_text(self.settings.roi_size)}"

    def _with_notes(self, plan: Plan) -> Plan:
        settings, placement, notes = self.settings, plan.placement, []
        if settings.all_in_gpu is True and placement.work != placement.network:
            notes.append(f"all_in_gpu does not fit {self._gpu_budget_text()}, so only the network is on the GPU.")
        if settings.precision not in ("auto", placement.precision):
            device = self.budget.gpu.name if self.budget.gpu else "CPU"
            notes.append(f"The {device} has no {settings.precision}, so {self.title} uses {placement.precision}.")
        if placement.network != CPU and placement.precision != "fp32" and self._is_3d and (cudnn := faulty_cudnn()):
            notes.append(
                f"With cuDNN {cudnn}, 3D convolutions in {placement.precision} can be wrong, slow, or far larger than "
                "planned. Set precision=auto, or install torch 2.10 or later with cuDNN 9.15 or later."
            )
        return replace(plan, notes=tuple(notes))

    def _gpu_budget_text(self) -> str:
        size, gpu = size_text(self.budget.gpu_bytes), self.budget.gpu
        if self.budget.claimed_bytes:
            return f"the {size} that training or another job leaves of the GPU"
        if gpu and not self.budget.is_stated:
            return f"the {size} that is free on the {gpu.name}"
        return f"the gpu_budget of {size}"

    def _fits_the_empty_gpu(self, plan: Plan) -> bool:
        gpu = self.budget.gpu
        return gpu is not None and plan.gpu_bytes_with_margin <= gpu.total_bytes - CONTEXT_BYTES - HEADROOM_BYTES

    def _refusal(self, smallest: Plan, remedies: list[str]) -> NoFitError:
        budget, wanted = self.budget, smallest.gpu_bytes_with_margin
        if wanted > budget.gpu_bytes:
            problem = f"{size_text(wanted)} of GPU memory, which does not fit {self._gpu_budget_text()}"
            remedies = [*remedies, "set device=cpu"]
            if budget.is_stated and wanted <= budget.free_bytes:
                remedies.insert(0, f"set gpu_budget={size_text(wanted + budget.claimed_bytes).replace(' ', '')}")
            elif self._fits_the_empty_gpu(smallest):
                remedies.insert(0, "wait for that job" if budget.claimed_bytes else "close what else uses the GPU")
        else:
            needed, size = size_text(smallest.ram_bytes), size_text(self.budget.ram_bytes)
            limit = f"the ram_budget of {size}" if self.settings.ram_budget else f"the {size} that is free"
            problem = f"{needed} of RAM, which does not fit {limit}"
            raised = f"set ram_budget={needed.replace(' ', '')}"
            remedy = raised if self.settings.ram_budget else f"free that much; or {raised}, if there is swap"
            remedies = [remedy, *remedies]
        message = f"{self.title} with {self._size_text()} needs at least {problem}."
        return NoFitError(f"{message} What would work: {'; or '.join(remedies)}.", smallest)
