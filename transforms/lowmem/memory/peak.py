"""Measure the memory of a process and its descendants."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from lowmem.utils.units import GIB

_SECONDS_BETWEEN_WALKS = 2


def tree_bytes(pid: int) -> int:
    """Sum the PSS of a process and its descendants, in which shared pages count once. Without PSS, sum their RSS."""
    return TreeMemory(pid)()


class TreeMemory:
    """Calling this gives `tree_bytes`, cheaply enough to sample it often.

    PSS takes a walk over all of a process's pages, which slows that process. What a lone process shares with
    others hardly changes, so its RSS is corrected by an earlier walk.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._shared: dict[int, int] = {}
        self._walked = time.monotonic()

    def __call__(self) -> int:
        resident = self._resident()
        is_still_alone = resident.keys() == self._shared.keys() == {self._pid}
        if not is_still_alone or time.monotonic() - self._walked > _SECONDS_BETWEEN_WALKS:
            self._shared, self._walked = {pid: _shared_bytes(pid) for pid in resident}, time.monotonic()
            # A forked child that has ended during the walk would count with all of its parent's pages.
            resident = {pid: min(size, resident[pid]) for pid, size in self._resident().items() if pid in resident}
        return sum(max(size - self._shared[pid], 0) for pid, size in resident.items())

    def _resident(self) -> dict[int, int]:
        resident: dict[int, int] = {}
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    resident[process.pid] = process.memory_info().rss
        return resident


def _shared_bytes(pid: int) -> int:
    """Return a process's RSS minus its PSS."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:  # The process has ended, or this is not Linux.
        return 0
    rss, pss = (sum(int(line.split()[1]) for line in lines if line.startswith(name)) for name in ("Rss:", "Pss:"))
    return 1024 * (rss - pss)


class PeakMemory:
    """This samples `measure()` every 50 ms during its `with` block, and passes each sample to `watch`."""

    def __init__(self, measure: Callable[[], int], watch: Callable[[int], None] = lambda _: None) -> None:
        self._measure = measure
        self._watch = watch
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self.idle_bytes = self.peak_bytes = measure()

    @property
    def gib_above_idle(self) -> float:
        return (self.peak_bytes - self.idle_bytes) / GIB

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(0.05):
            now = self._measure()
            self.peak_bytes = max(self.peak_bytes, now)
            self._watch(now)
