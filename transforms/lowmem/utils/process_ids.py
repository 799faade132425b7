"""Tell what a living process keeps on disk from what a killed one has left behind, and end with a parent."""

import os
import platform
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

# A process on another machine cannot be looked up.
_LONGEST_SILENCE_SECONDS = 7 * 24 * 3600
_CLOCK_SLACK_SECONDS = 600  # a file server has a clock of its own
_WATCH_SECONDS = 0.25


def _machine() -> str:
    name = platform.node()
    with suppress(OSError):  # containers may share a name, yet number their processes apart
        name += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(name.encode()):08x}"


def this_process() -> str:
    """Fit for a file's name."""
    return f"{_machine()}p{os.getpid()}"


def end_with(ancestor: int) -> None:
    """Kill this process and its descendants as soon as the process numbered `ancestor` is no longer above it.

    A process that inherits the number is no ancestor, so it is not mistaken for the one that has ended.
    """

    def watch() -> None:
        while _descends_from(ancestor):
            time.sleep(_WATCH_SECONDS)
        try:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        finally:
            os._exit(1)

    threading.Thread(target=watch, name="Watch the parent", daemon=True).start()


def _descends_from(ancestor: int) -> bool:
    """On Windows, a virtual environment's launcher stands between a Python process and its parent."""
    process: psutil.Process | None = psutil.Process()
    try:
        while process and process.pid != ancestor:
            process = process.parent()
    except psutil.Error:  # one that has just ended, or that lies above all of the user's
        return False
    return process is not None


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
