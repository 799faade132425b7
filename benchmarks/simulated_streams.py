"""Simulate when a GPU's copies arrive, and count how often the CPU waits for it.

Kernels run at once, but a queued copy arrives as late as CUDA allows: when it is waited for. Until then its place in
RAM holds NaN or 255, so code that reads too early gets a wrong result every time, and not once in a while.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lowmem.devices.transfers import pinned_bytes


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


class Stream:
    def __init__(self, queues: "Queues") -> None:
        self.queues = queues
        self.copies: set[int] = set()  # These come before all that it is given from now on.
        self.kernels = 0  # So do this many of the main stream's kernels.

    def wait_stream(self, other: "Stream") -> None:
        self.copies |= other.copies
        self.kernels = max(self.kernels, other.kernels)

    def synchronize(self) -> None:
        self.queues.wait_for(self)


class Event(Stream):
    """An event is a stream that stops where another stood."""

    def record(self, stream: Stream) -> None:
        self.copies, self.kernels = set(stream.copies), stream.kernels

    def query(self) -> bool:
        return self.kernels <= self.queues.kernels_done and self.copies.isdisjoint(self.queues.arrivals)


class Queues:
    """This holds what the GPU has been given and has not been seen to finish."""

    def __init__(self) -> None:
        self.main = self.current = Stream(self)
        self.waits = self.kernels_done = self._copies = 0
        self.arrivals: dict[int, Callable[[], None]] = {}
        self._pinned: dict[int, int] = {}  # Each storage's address has its size.
        self._pinned_blocks: Counter[int] = Counter()  # Torch would keep this many blocks of each size.

    @property
    def pinned_peak_bytes(self) -> int:
        return sum(size * count for size, count in self._pinned_blocks.items())

    def reset_pinned_peak(self) -> None:
        self._pinned_blocks.clear()

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        self._pinned[storage._cdata] = pinned_bytes(storage.nbytes())
        weakref.finalize(storage, self._pinned.pop, storage._cdata)
        self._pinned_blocks |= Counter(list(self._pinned.values()))
        return tensor

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._pinned and tensor.is_contiguous()

    @contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def launch(self) -> None:
        if self.current is not self.main:
            raise NotImplementedError("The simulated GPU's other streams can only copy to RAM.")
        self.main.kernels += 1

    def wait_for(self, stream: Stream) -> None:
        """This counts as a wait unless an earlier one has seen a later kernel finish."""
        self.waits += stream.kernels >= self.kernels_done
        self.kernels_done = max(self.kernels_done, stream.kernels)
        for number in sorted(stream.copies & self.arrivals.keys()):
            self.arrivals.pop(number)()
        self.main.copies &= self.arrivals.keys()

    def upload(self, source: torch.Tensor) -> None:
        sent = _bytes_of(source).clone()

        def arrive() -> None:
            if not torch.equal(_bytes_of(source), sent):
                raise RuntimeError("A pinned tensor was changed while it was being copied to the GPU.")

        self.launch()
        self._queue(arrive)

    def download(self, place: torch.Tensor, values: torch.Tensor) -> None:
        """On another stream, `values` must be computed before the copy, and must neither change nor be freed."""
        if self.current.kernels < self.main.kernels:
            raise RuntimeError("A copy was queued on a stream that has not waited for the kernels before it.")
        sent, source = values.clone(), None if self.current is self.main else weakref.ref(values)

        def arrive() -> None:
            if source and ((now := source()) is None or not torch.equal(_bytes_of(now), _bytes_of(sent))):
                raise RuntimeError("A tensor was changed or freed while another stream was copying it.")
            place.copy_(sent)

        _bytes_of(place).fill_(255)
        if source is None:
            self.launch()
        self._queue(arrive)

    def _queue(self, arrive: Callable[[], None]) -> None:
        self._copies += 1
        self.arrivals[self._copies] = arrive
        self.current.copies.add(self._copies)
