"""Ways to fill a GPU and to watch it, the same for a real one and the simulated one."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowmem.utils.tensors import tensors_in
from tests.support.helpers import simulated


class Allocations(TorchDispatchMode):
    """Numbers the operations that make a tensor on the GPU, and has those in `failing` run out of memory."""

    def __init__(self, gpu, failing=()):
        super().__init__()
        self.kind, self.failing, self.count = gpu.device.type, failing, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_new = not op.is_view and not op._schema.is_mutable
        if is_new and any(each.device.type == self.kind for each in tensors_in(result)):
            self.count += 1
            if self.count in self.failing:
                error = torch.OutOfMemoryError(f"allocation {self.count}, in {op}")
                if not simulated:
                    raise error
                simulated.fail(error)
        return result


@contextmanager
def counting_waits():
    """Yield a function that says how often the CPU has waited for the GPU in the block so far."""
    if simulated:
        before = simulated.DRIVER.queues.waits
        yield lambda: simulated.DRIVER.queues.waits - before
        return
    synchronize = torch.cuda.Event.synchronize

    def warn_and_synchronize(event):  # Torch warns of every other kind of wait.
        if not event.query():
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        synchronize(event)

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(torch.cuda.Event, "synchronize", warn_and_synchronize),
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def spy(monkeypatch, owner, name, before):
    """Call `before` with the arguments of each call of `owner.name`."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        before(*args, **kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


def run_out(monkeypatch, owner, name, is_on_gpu, from_call=1, error=None):
    """Have `owner.name` run out of memory from its `from_call`th call on the GPU on."""
    calls = []

    def before(*args, **kwargs):
        if is_on_gpu(*args, **kwargs):
            calls.append(None)
            if len(calls) >= from_call:
                raise error() if error else torch.OutOfMemoryError(name)

    spy(monkeypatch, owner, name, before)
