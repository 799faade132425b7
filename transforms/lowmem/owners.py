"""Tell what a living process keeps on disk from what a killed one has left behind."""

import os
import platform
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

# A process on another machine cannot be looked up.
_LONGEST_SILENCE_SECONDS = 7 * 24 * 3600
_CLOCK_SLACK_SECONDS = 600  # a file server has a clock of its own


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
        written = path.stat().st_mtime
        if machine != _machine():
            return time.time() - written > _LONGEST_SILENCE_SECONDS
        process = psutil.Process(int(pid))
        has_inherited_the_number = process.create_time() > written + _CLOCK_SLACK_SECONDS
        return has_inherited_the_number or process.status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return True
    except (psutil.Error, OSError):
        return False
