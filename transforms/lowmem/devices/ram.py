"""Find how much RAM is free, and hand unused RAM back."""

import ctypes
import sys
from pathlib import Path

import psutil

_CONTAINER = Path("/sys/fs/cgroup")


def free_ram() -> int:
    """Return the bytes that the system can give without swapping, and that a container's limit leaves."""
    free = psutil.virtual_memory().available
    try:
        limit = int((_CONTAINER / "memory.max").read_text())
        used = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
        return max(min(free, limit - int(used["anon"]) - int(used["shmem"])), 0)
    except (OSError, ValueError, KeyError):
        return free


def release_ram() -> None:
    """Hand freed memory back to the system. Otherwise glibc keeps the high-water mark of all earlier jobs."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
