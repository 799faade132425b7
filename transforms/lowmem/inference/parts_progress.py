"""Report a Run of several networks as one loop, with a time left that counts the networks still to come."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lowmem.cache.entry import Entry
from lowmem.inference.input_modes import input_mode
from lowmem.models.served import Served
from lowmem.preprocessing.orientation import Orientation
from lowmem.preprocessing.resamplers import grid_shape
from lowmem.settings.schema import RunSettings
from lowmem.utils.progress import QUIET_SECONDS, Progress, log_progress, reporting
from lowmem.volumes.geometry import Box, whole


class PartsProgress:
    """The steps are a model's parts, each in its box of the scan, or else the stages of a cascade."""

    def __init__(self, scan: Entry, parts: Sequence[Served], boxes: Sequence[Box | None]) -> None:
        self._scan, self._step = scan, "part" if len(parts) > 1 else "stage"
        self._networks: list[tuple[Served, Box | None]] = []
        for part, box in zip(parts, boxes, strict=True):
            earlier = part.previous_stage.networks() if part.previous_stage else ()
            self._networks += [*((stage, None) for stage in earlier), (part, box)]
        self._work: list[float] = []
        self._done, self._share, self._start = 0, 0.0, time.monotonic()
        self._tell: Callable[[], None] = lambda: None

    @contextmanager
    def reported(self) -> Iterator["PartsProgress"]:
        if len(self._networks) == 1:
            yield self
            return
        self._work = [_work(self._scan, network.settings, box) for network, box in self._networks]
        try:
            with reporting(self._describe) as self._tell:
                yield self
        finally:  # It refers back to this object, which would keep the weights until a garbage collection.
            self._tell = lambda: None

    def on_window(self, share: float) -> None:
        self._share = share

    def on_network(self) -> None:
        self._done, self._share = self._done + 1, 0.0
        self._tell()
        if self._done < len(self._networks) and time.monotonic() - self._start >= QUIET_SECONDS:
            log_progress(self._describe())

    def _describe(self) -> Progress:
        done, work = self._done, self._work
        behind = sum(work[:done]) + self._share * sum(work[done : done + 1])
        left = (time.monotonic() - self._start) * max(sum(work) / behind - 1, 0) if behind else None
        what, current = f"{self._step.title()}s of {self._scan.source.name}", f"{self._step} {min(done + 1, len(work))}"
        return Progress(what, done, len(work), left, current=current)


def _work(scan: Entry, settings: RunSettings, box: Box | None) -> int:
    """Estimate how many voxels pass through a network."""
    spans, file = box or whole(scan.geometry.shape), scan.file or scan.geometry
    along = zip(grid_shape(file, settings), Orientation.of(file, settings.axes).axes, strict=True)
    shape = tuple(max(size * len(spans[axis]) // scan.geometry.shape[axis], 1) for size, (axis, _) in along)
    passes = len(settings.flips) * (1 + len(settings.ensemble))
    return len(input_mode(settings).windows(shape)) * math.prod(settings.roi_size) * passes
