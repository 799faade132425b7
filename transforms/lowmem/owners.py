"""Tell what a living process keeps on disk from what a killed one has left behind."""

import os
import platform
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

# A process on another machine cannot be looked up, and the number of a dead one is given out again.
_LONGEST_SILENCE_SECONDS = 7 * 24 * 3600


def _machine() -> str:
    name = platform.node()
    with suppress(OSError):  # containers may share a name, yet number their processes apart
        name += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(name.encode()):08x}"


def this_process() -> str:
    """Fit for a file's name."""
    return f"{_machine()}p{os.getpid()}"


def is_abandoned(path: Path, owner: str) -> bool:
    """Whether the process that wrote `path`, and called itself `owner`, has ended."""
    machine, _, pid = owner.partition("p")
    try:
        if machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE:
            return True
        return time.time() - path.stat().st_mtime > _LONGEST_SILENCE_SECONDS
    except (psutil.NoSuchProcess, ValueError):
        return True
    except (psutil.Error, OSError):
        return False
