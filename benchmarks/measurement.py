"""Measure the peak memory and the time of a server or a command."""

import math
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.server import Server, kill_tree, user_environment
from lowmem.memory.peak import PeakMemory, TreeMemory
from lowmem.utils.units import GIB

_SAMPLING_SHARE = 0.02  # of one core


@dataclass(frozen=True)
class Measurement:
    """A measurement holds what some work cost, and what it returned unless it was ended at the memory cap."""

    gib: float  # the peak of the process tree, above its idle size
    seconds: float
    capped: bool
    result: Any

    def __str__(self) -> str:
        if self.capped:
            return f"over {self.gib:.1f} GiB, ended at the cap after {self.seconds:.0f} s"
        return f"{self.gib:.2f} GiB, {self.seconds:.1f} s"


def is_out_of_ram(output: str) -> bool:
    """Tell whether the output reports a refused allocation. A very large one is refused before the cap is reached."""
    return any(words in output for words in ("can't allocate memory", "MemoryError"))


def capped_sampler(pid: int, cap_gib: float, sample: Callable[[], int] | None = None) -> PeakMemory:
    """Return a sampler that kills the process tree once it has grown by `cap_gib`, before the system has to."""

    def watch(now_bytes: int) -> None:
        if now_bytes - memory.idle_bytes > cap_gib * GIB:
            kill_tree(pid)

    memory = PeakMemory(sample or TreeMemory(pid), watch)
    return memory


def measure_server(server: Server, cap_gib: float, work: Callable[[Server], Any]) -> Measurement:
    """Measure the server while `work` sends it requests."""
    memory, result, start = capped_sampler(server.process.pid, cap_gib), None, time.monotonic()
    try:
        with memory:
            result = work(server)
    except Exception:
        if memory.gib_above_idle <= cap_gib:
            time.sleep(2)  # the reply comes before the traceback is logged
            if not is_out_of_ram(log := server.log.read_text(errors="replace")):
                print(log[-3000:], file=sys.stderr)
                raise
            return Measurement(memory.gib_above_idle, time.monotonic() - start, True, None)
    return Measurement(memory.gib_above_idle, time.monotonic() - start, memory.gib_above_idle > cap_gib, result)


def measure_command(command: Sequence[object], cap_gib: float = math.inf) -> Measurement:
    """Measure a command from its start to its end, with its idle size. The measurement's result is its output."""
    words, start = list(map(str, command)), time.monotonic()
    with subprocess.Popen(
        words, env=user_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        try:
            with capped_sampler(process.pid, cap_gib, _sparingly(TreeMemory(process.pid))) as memory:
                output = process.communicate()[0]
                seconds = time.monotonic() - start
        finally:
            kill_tree(process.pid)
    if process.returncode and memory.gib_above_idle <= cap_gib:
        raise RuntimeError(f"{' '.join(words)} has failed:\n{output[-3000:]}")
    return Measurement(memory.peak_bytes / GIB, seconds, bool(process.returncode), output)


def _sparingly(sample: Callable[[], int]) -> Callable[[], int]:
    """Skip samples that would slow the program. Those of a program with workers walk over all of its pages."""
    size, due = 0, 0.0

    def latest() -> int:
        nonlocal size, due
        if time.monotonic() >= due:
            start, size = time.thread_time(), sample()
            due = time.monotonic() + (time.thread_time() - start) / _SAMPLING_SHARE
        return size

    return latest


def measure_python(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments. Return its whole peak memory in GiB, and its seconds."""
    measured = measure_command([sys.executable, *arguments])
    return measured.gib, measured.seconds


def on_python_path(*folders: Path) -> AbstractContextManager[Any]:
    """Let the programs that are started in this context import from these folders."""
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths))


@dataclass
class Passes:
    """These are the forward passes of a program."""

    by_size: Counter[str] = field(default_factory=Counter)  # the number of patches of each size, such as 96×96×96
    seconds: float = 0


@contextmanager
def counting_passes(method: str, folder: Path) -> Iterator[Passes]:
    """Count the calls of MODULE:CLASS.METHOD in the programs that are started in this context, once it has ended."""
    passes = Passes()
    (log := folder / "passes.txt").write_text("")
    with (
        on_python_path(Path(__file__).resolve().with_name("passes")),
        patch.dict(os.environ, BENCHMARK_METHOD=method, BENCHMARK_LOG=str(log)),
    ):
        yield passes
    for seconds, batch, _, *size in map(str.split, log.read_text().splitlines()):
        passes.by_size["×".join(size)] += int(batch)
        passes.seconds += float(seconds)
