"""Read overlapping windows without preprocessing again what each shares with those before it."""

from collections.abc import Callable

import torch

from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Box, intersection, slices_within, with_span

# So many windows stay in RAM, within so many bytes. Where that is a whole row of them, the next row gains too.
_MOST_HELD, _HELD_BYTES = 4, 15 * MIB


def held_windows(window_bytes: int) -> int:
    """Count the windows that a reader holds in RAM."""
    return min(max(_HELD_BYTES // window_bytes, 1), _MOST_HELD)


class SlidingReader:
    """The reader holds the last window, and in RAM a few more. Threads may share it, though they gain less."""

    def __init__(self, read: Callable[[Box], torch.Tensor]) -> None:
        self._read = read
        self._held: tuple[tuple[Box, torch.Tensor], ...] = ()

    def read(self, box: Box) -> torch.Tensor:
        """Return a (C, R, A, S) window, which must not be altered."""
        window = self._assembled(box)
        self._held = ((box, window), *self._held)[: held_windows(window.nbytes) if window.is_cpu else 1]
        return window

    def _assembled(self, box: Box) -> torch.Tensor:
        """Take the front of `box` along one axis from a window that has it, and then the rest likewise."""
        for old, window in self._held:
            shared = intersection(box, old)
            for axis, (span, front) in enumerate(zip(box, shared, strict=True)):
                if span.start in front and front != span and with_span(box, axis, front) == shared:
                    rest = self._assembled(with_span(box, axis, range(front.stop, span.stop)))
                    return torch.cat([window[(slice(None), *slices_within(shared, old))], rest], axis + 1)
        return self._read(box)
