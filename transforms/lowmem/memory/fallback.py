"""When the GPU is full despite the plan, step down to a plan that needs less, and go on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from lowmem.devices.gpu import release_cache
from lowmem.devices.out_of_memory import calls_for_step_down, drop_locals, is_out_of_memory, original_message
from lowmem.devices.placement import CPU
from lowmem.errors import BackendError, NotFiniteError, OutOfGpuMemoryError
from lowmem.memory.plan import Plan

logger = logging.getLogger(__name__)

T = TypeVar("T")
_FULL_GPU_ADVICE = "Close other programs that use the GPU, or free some RAM and raise 'ram_budget'."
_NO_ENGINE_ADVICE = "The GPU may be full, or cuDNN may be faulty, which 'lowmem doctor' checks."


class OomFallback:
    """This holds a job's current plan, and on failure replaces it with the one that `next_leaner` gives, if any."""

    def __init__(self, plan: Plan, next_leaner: Callable[[Plan], Plan | None], notes: list[str] | None = None) -> None:
        self.plans = [plan]  # every plan that the job has used, in order
        self.notes = [] if notes is None else notes
        self._next_leaner = next_leaner

    @property
    def plan(self) -> Plan:
        return self.plans[-1]

    def attempt(self, doing: str, work: Callable[[Plan], T]) -> T:
        """Repeat `work` until it succeeds. It must change nothing when it fails."""
        while True:
            with self.catching(lambda: doing):
                return work(self.plan)

    @contextmanager
    def catching(self, doing: Callable[[], str]) -> Iterator[None]:
        """Swallow an error that a step down may cure. The caller then tries again. `doing()` is for the messages."""
        plan = self.plan
        try:
            yield
        except NotFiniteError as error:
            if plan.placement.precision == "fp32":
                raise
            self._step(_in_fp32(plan), f"{plan.placement.precision} gave NaN or infinity {doing()}", error)
        except BackendError as error:
            in_torch = replace(plan, placement=replace(plan.placement, cpu_backend="torch"))
            self._step(in_torch, f"The CPU's fast back end cannot run this network {doing()} ({error})", error)
        except RuntimeError as error:
            if not calls_for_step_down(error):
                raise
            drop_locals(error)
            logger.warning("The GPU's error %s: %s", doing(), original_message(error))
            if is_out_of_memory(error):
                reason, advice, remedy = f"The GPU ran out of memory {doing()}", "", _FULL_GPU_ADVICE
                next_leaner = self._next_leaner(plan)
            else:
                reason = f"cuDNN could not compute a convolution {doing()} ({original_message(error)})"
                advice = remedy = _NO_ENGINE_ADVICE
                # A cuDNN that lacks an algorithm for half precision often has one for fp32.
                next_leaner = self._next_leaner(plan) if plan.placement.precision == "fp32" else _in_fp32(plan)
            if next_leaner is None:
                raise OutOfGpuMemoryError(f"{reason}, and the work cannot move to the CPU. {remedy}") from error
            self._step(next_leaner, reason, error, advice)

    def return_to_gpu(self) -> None:
        """Go back to the GPU, since whatever filled it may be gone. If it is not, the next attempt steps down again."""
        on_gpu = [plan for plan in self.plans if plan.placement.network != CPU]
        if on_gpu and self.plan.placement.network == CPU:
            logger.info("Trying the GPU again.")
            self.plans.append(on_gpu[-1])

    def _step(self, lower: Plan, reason: str, error: Exception, advice: str = "") -> None:
        note = f"{reason}; going on with {self.plan.placement.change_to(lower.placement)}. {advice}".rstrip()
        logger.warning("%s", note)
        self.notes.append(note)
        self.plans.append(lower)
        drop_locals(error)
        release_cache(collect=True)


def _in_fp32(plan: Plan) -> Plan:
    return replace(plan, placement=replace(plan.placement, precision="fp32"))
