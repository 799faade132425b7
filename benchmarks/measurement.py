"""Measure the peak memory and the time of a server or a command."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.server import Server, kill_tree
from lowmem.memory.peak import PeakMemory, TreeMemory
from lowmem.utils.units import GIB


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


def capped_sampler(pid: int, cap_gib: float) -> PeakMemory:
    """Return a sampler that kills the process tree once it has grown by `cap_gib`, before the system has to."""

    def watch(now_bytes: int) -> None:
        if now_bytes - memory.idle_bytes > cap_gib * GIB:
            kill_tree(pid)

    memory = PeakMemory(TreeMemory(pid), watch)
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


def measure_python(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments. Return its whole peak memory in GiB, and its seconds."""
    command, start = [sys.executable, *map(str, arguments)], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        with PeakMemory(TreeMemory(process.pid)) as memory:
            output = process.communicate()[0]
        if process.returncode:
            raise RuntimeError(f"{command} has failed:\n{output[-3000:]}")
    return memory.peak_bytes / GIB, time.monotonic() - start
