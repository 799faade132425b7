"""Simulate a CUDA GPU on the CPU, for the tests and for `benchmarks.gpu --simulated`.

Its tensors have real values, cannot be mixed with the CPU's, and fill a memory of a given size. It does not simulate
cuDNN's workspace, fragmentation or speed. `simulated_streams` has its queued copies. Only the thread that has entered
`plugged_in` can use it.

Importing this module registers a device type with torch for good. Do it before the process's first backward pass,
and never beside a real GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from benchmarks.simulated_streams import Event, Queues, Stream
from lowmem.devices import gpu
from lowmem.memory.tensor_counter import TensorCounter
from lowmem.utils.tensors import tensors_in
from lowmem.utils.units import GIB

KIND = "simulated"
_postponed: list[Exception] = []
_plain_backward = torch.Tensor.backward
_aten = torch.ops.aten
_LOOKUPS = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SEQUENCES = (list, tuple)


def fail(error: Exception) -> None:
    """Raise `error`, or postpone it to the end of a backward pass, during which it would make torch abort."""
    if torch._C._current_graph_task_id() == -1:
        raise error
    _postponed.append(error)


def _backward(*args: Any, **kwargs: Any) -> None:
    try:
        _plain_backward(*args, **kwargs)
        if _postponed:
            raise _postponed[0]
    finally:
        _postponed.clear()


class Driver(_DummyBackendModule):
    """The driver stands in for `torch.cuda`, and counts the memory that the simulated tensors take."""

    def __init__(self) -> None:
        self.counter = TensorCounter()
        self.queues = Queues()
        self.facts = SimpleNamespace()
        self.fraction = 1.0
        self.taken_by_others = 0

    def allocate(self, values: torch.Tensor) -> None:
        size, total = self.counter.new_bytes(values), self.facts.total_memory
        if not size:
            return
        if self.counter.live_bytes + size > min(self.fraction * total, total - self.taken_by_others):
            fail(torch.OutOfMemoryError(f"The simulated GPU has no room for {size} more bytes."))
        else:
            self.counter.add(values)

    def get_device_properties(self, _: object = None) -> SimpleNamespace:
        return self.facts

    def get_arch_list(self) -> list[str]:
        return ["compute_50"]

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, _: object = None) -> tuple[int, int]:
        return self.facts.total_memory - self.taken_by_others - self.counter.live_bytes, self.facts.total_memory

    def get_per_process_memory_fraction(self, _: object = None) -> float:
        return self.fraction

    def set_per_process_memory_fraction(self, fraction: float, _: object = None) -> None:
        self.fraction = fraction

    def memory_allocated(self, _: object = None) -> int:
        return self.counter.live_bytes

    def max_memory_allocated(self, _: object = None) -> int:
        return self.counter.peak_bytes

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def reset_peak_memory_stats(self, _: object = None) -> None:
        self.counter.peak_bytes = self.counter.live_bytes

    def empty_cache(self) -> None:
        """There is no cache."""

    def synchronize(self, _: object = None) -> None:
        everything = self.Event()
        everything.copies, everything.kernels = set(self.queues.arrivals), self.queues.main.kernels
        everything.synchronize()

    def current_stream(self, _: object = None) -> Stream:
        return self.queues.current

    def device(self, _: object) -> AbstractContextManager[None]:
        return nullcontext()

    def stream(self, stream: Stream) -> AbstractContextManager[None]:
        return self.queues.on(stream)

    def Stream(self, _: object = None) -> Stream:
        return Stream(self.queues)

    def Event(self, blocking: bool = False) -> Event:
        return Event(self.queues)


DRIVER = Driver()
_setup_privateuseone_for_python_backend(KIND, DRIVER)
_DEVICE = torch.device(KIND, 0)


class _GpuTensor(torch.Tensor):
    values_on_host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap(values: torch.Tensor) -> "_GpuTensor":
        DRIVER.allocate(values)
        layout: Any = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = _GpuTensor._make_wrapper_subclass(_GpuTensor, values.shape, device=_DEVICE, **layout)
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _compute(op, args, kwargs or {})


class _CreationMode(TorchDispatchMode):
    """This mode catches the operations that create a simulated tensor, which no such tensor would dispatch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and telling the compiler so would slow every operation."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return _compute(op, args, kwargs or {})


def _compute(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Compute an operation on the CPU, and wrap the results that belong on the simulated GPU."""
    inputs = tensors_in((*args, *kwargs.values()))
    destination = kwargs["device"].type if kwargs.get("device") else None
    if kwargs.get("pin_memory"):
        return DRIVER.queues.pin(op(*args, **kwargs | {"pin_memory": False}))
    if destination != KIND and _GpuTensor not in map(type, inputs):
        return op(*args, **kwargs)
    # As on CUDA, a CPU tensor may take part only as a scalar, as the indices of a lookup, or in a copy.
    cpu_tensors = [tensor for tensor in inputs if type(tensor) is not _GpuTensor and tensor.ndim]
    if cpu_tensors and not destination and op.overloadpacket not in (_aten.copy_, _aten.index):
        device_types = sorted({tensor.device.type for tensor in inputs})
        fail(RuntimeError(f"Expected all tensors of {op} to be on the same device, but found {device_types}."))

    if destination == "cpu" and kwargs.get("non_blocking"):  # Torch pins the result of such a copy.
        place = DRIVER.queues.pin(torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype))
        return _compute(_aten.copy_.default, (place, args[0], True), {})
    if _queue(op, args, kwargs):
        return args[0]
    originals = {id(_on_host(tensor)): tensor for tensor in inputs}
    args, kwargs = _mapped(_on_host, args), {key: _mapped(_on_host, value) for key, value in kwargs.items()}
    result = op(*args, **(kwargs | {"device": torch.device("cpu")} if destination == KIND else kwargs))
    if destination not in (None, KIND):
        return result
    return _mapped(lambda made: originals[id(made)] if id(made) in originals else _GpuTensor.wrap(made), result)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values_on_host if isinstance(tensor, _GpuTensor) else tensor


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return function(values)
    if isinstance(values, _SEQUENCES):
        return type(values)([each if type(each) is int else _mapped(function, each) for each in values])
    return values


@cache
def _needs_values(op: Any) -> bool:
    return not _NEEDS_VALUES.isdisjoint(op.tags)


def _queue(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Queue an operation, and wait where CUDA would. Return True for a download, whose values come later."""
    queues = DRIVER.queues
    if op.overloadpacket in (_aten.copy_, _aten._to_copy):
        source = args[1] if op.overloadpacket is _aten.copy_ else args[0]
        is_from_gpu = source.device.type == KIND
        must_wait = is_from_gpu != ((kwargs.get("device") or args[0].device).type == KIND)
        in_ram = args[0] if is_from_gpu else source
        is_queued = must_wait and (kwargs.get("non_blocking") or any(args[2:]))
        if is_queued and is_from_gpu:
            queues.download(in_ram, source.values_on_host)
            if not queues.is_pinned(in_ram):
                queues.current.synchronize()
            return True
        if is_queued and queues.is_pinned(in_ram):
            queues.upload(source)
            return False
    elif op.overloadpacket in _LOOKUPS:  # A mask is counted first, and indices in RAM are copied.
        must_wait = any(each.dtype == torch.bool or each.is_cpu for each in args[1] if each is not None)
    else:
        must_wait = _needs_values(op)
    if not op.is_view:
        queues.launch()
    if must_wait:
        queues.current.synchronize()
    return False


@contextmanager
def plugged_in() -> Iterator[Driver]:
    """Make `lowmem` take the simulated GPU, a Pascal with 8 GiB, for `cuda` inside the block."""
    DRIVER.facts = SimpleNamespace(name="simulated GPU", major=6, minor=1, total_memory=8 * GIB, uuid=KIND)
    DRIVER.fraction, DRIVER.taken_by_others = 1.0, 0
    DRIVER.synchronize()
    DRIVER.queues.reset_pinned_peak()
    with mock.patch.object(gpu, "KIND", KIND), mock.patch.object(torch.Tensor, "backward", _backward), _CreationMode():
        yield DRIVER
