"""Read overlapping windows without preprocessing again what each shares with the one before it."""

from collections.abc import Callable

import torch

from lowmem.volumes.geometry import Box, with_span


class SlidingReader:
    """The reader holds the last window. Threads may share it, though they gain less."""

    def __init__(self, read: Callable[[Box], torch.Tensor]) -> None:
        self._read = read
        self._last: tuple[Box, torch.Tensor] | None = None

    def read(self, box: Box) -> torch.Tensor:
        """Return a (C, R, A, S) window, which must not be altered. All boxes must have one size."""
        last = self._last
        window = self._slid(*last, box) if last else self._read(box)
        self._last = box, window
        return window

    def _slid(self, old: Box, window: torch.Tensor, box: Box) -> torch.Tensor:
        for axis, (before, span) in enumerate(zip(old, box, strict=True)):
            if span.start in before[1:] and with_span(old, axis, span) == box:
                shared = window.narrow(axis + 1, span.start - before.start, before.stop - span.start)
                return torch.cat([shared, self._read(with_span(box, axis, range(before.stop, span.stop)))], axis + 1)
        return self._read(box)
