"""Measure the memory of a process and its descendants."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from lowmem.units import GIB


def tree_bytes(pid: int) -> int:
    """Summed PSS, in which shared pages count once. Where the system has no PSS, summed RSS."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                total += _pss(process.pid) if sys.platform == "linux" else process.memory_info().rss
    return total


def _pss(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


class PeakMemory:
    """While its `with` block runs, samples `measure()` every 50 ms and shows each sample to `watch`."""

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
