"""Copy tensors to and from a GPU without waiting for it.

A plain `to` or `cpu` waits until the GPU has done all that it was given, so the two processors take turns. Copies from
and to pinned RAM are queued instead. Torch keeps pinned blocks for reuse, and hands none out while a copy needs it.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from lowmem.devices import gpu
from lowmem.devices.out_of_memory import is_out_of_memory
from lowmem.utils.units import MIB

IN_FLIGHT_BYTES = 256 * MIB  # Once queued copies in one direction hold this much pinned RAM, the next one waits.

Receiver = Callable[[torch.Tensor], None]

_collector: ContextVar["Downloads | None"] = ContextVar("downloads", default=None)


def pinned_bytes(size: int) -> int:
    """Return the RAM that a pinned tensor takes. Torch rounds its size up to a power of two."""
    return size and 1 << (size - 1).bit_length()


def upload(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `values` on `device`, as `to` would. If that makes a copy, the caller may change `values` at once."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if not (tensor.is_cpu and device.type == gpu.KIND):
        return tensor.to(device)
    _uploads.make_room(size := pinned_bytes(tensor.nbytes))
    on_gpu = _pinned(tensor.shape, tensor.dtype).copy_(tensor).to(device, non_blocking=True)
    _uploads.queued.append((_event(gpu.driver().current_stream(device)), size))
    return on_gpu


def download(tensor: torch.Tensor, receive: Receiver) -> None:
    """Call `receive` with the tensor in RAM: at once or, within `Downloads.collecting`, when those are waited for."""
    if tensor.device.type == gpu.KIND and (downloads := _collector.get()):
        downloads.add(tensor, receive)
    else:
        receive(tensor.cpu())


def download_into(array: np.ndarray, tensor: torch.Tensor) -> None:
    """Fill `array`, at the time that `download` says."""
    download(tensor, lambda in_ram: np.copyto(array, in_ram.numpy()))


class Downloads:
    """These downloads are queued behind the GPU's work, and share one wait. If dropped, they reach no receiver."""

    def __init__(self) -> None:
        self._queued: list[tuple[torch.Tensor, Receiver]] = []
        self._bytes = 0
        self._last: dict[torch.device, Any] = {}  # This event follows the last copy from each GPU.

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Collect the block's calls of `download`. A generator must not yield within it."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def add(self, tensor: torch.Tensor, receive: Receiver) -> None:
        if self._bytes >= IN_FLIGHT_BYTES:
            self.synchronize()
        in_ram = _pinned(tensor.shape, tensor.dtype).copy_(tensor.contiguous(), non_blocking=True)
        self._last[tensor.device] = _event(gpu.driver().current_stream(tensor.device))
        self._queued.append((in_ram, receive))
        self._bytes += pinned_bytes(in_ram.nbytes)

    def synchronize(self) -> None:
        """Wait for the copies, though not for what the GPU was given after them, and call their receivers in order."""
        while self._last:
            self._last.popitem()[1].synchronize()
        queued, self._queued, self._bytes = self._queued, [], 0
        for in_ram, receive in queued:
            receive(in_ram)


def one_behind(on_gpu: Iterator[torch.Tensor], device: torch.device, has_copy_stream: bool) -> Iterator[torch.Tensor]:
    """Yield each batch in RAM once the GPU has been given the next, so that it computes while the caller works.

    No batch may be longer than the first, and each overwrites the one before it. On a copy stream, a batch is copied
    while the next is computed, so the GPU needs room for both.
    """
    batch: torch.Tensor | None = next(on_gpu)
    assert batch is not None
    driver, buffer = gpu.driver(), _pinned(batch.shape, batch.dtype)
    computing = driver.current_stream(device)
    copying = driver.Stream(device) if has_copy_stream else computing
    while batch is not None:
        batch = batch.to(buffer.dtype).contiguous()  # Otherwise the copy stream would need memory of its own.
        copying.wait_stream(computing)
        with driver.device(device), driver.stream(copying):  # Leaving a stream alone would start CUDA on GPU 0.
            in_ram = buffer[: len(batch)].copy_(batch, non_blocking=True)
        copied = _event(copying)
        # The allocator hands a freed tensor to the next kernel, which waits only for the copies on its own stream.
        held, batch = batch if has_copy_stream else None, None
        try:
            batch = next(on_gpu, None)
        finally:
            copied.synchronize()
            del held
        yield in_ram


class _Uploads(threading.local):
    def __init__(self) -> None:
        self.queued: deque[tuple[Any, int]] = deque()  # Each has the event that follows it, and its pinned bytes.

    def make_room(self, size: int) -> None:
        while self.queued and self.queued[0][0].query():
            self.queued.popleft()
        if self.queued and size + sum(each for _, each in self.queued) > IN_FLIGHT_BYTES:
            self.queued[-1][0].synchronize()
            self.queued.clear()


_uploads = _Uploads()


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """WSL can pin only a little. Copies of other RAM may wait, but that is far better than leaving the GPU."""
    try:
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return torch.empty(shape, dtype=dtype)


def _event(stream: Any) -> Any:
    """Mark what `stream` has been given so far. A thread that waits for the mark sleeps, and leaves its core free."""
    event = gpu.driver().Event(blocking=True)
    event.record(stream)
    return event
