"""Tell the files of a living process from those that a killed one left behind, and exit when a parent does."""

import os
import platform
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

# A process on another machine cannot be looked up, so its files count as abandoned after this long.
_LONGEST_SILENCE_SECONDS = 7 * 24 * 3600
_CLOCK_SLACK_SECONDS = 600  # a file server has a clock of its own
_WATCH_SECONDS = 0.25


def _machine_id() -> str:
    name = platform.node()
    with suppress(OSError):  # containers may share a name, yet number their processes apart
        name += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(name.encode()):08x}"


def this_process() -> str:
    """Return an ID for this machine and this process, which can be part of a file name."""
    return f"{_machine_id()}p{os.getpid()}"


def exit_with_ancestor(ancestor: int) -> None:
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
    """Look beyond the parent, since on Windows a virtual environment's launcher stands between Python and it."""
    process: psutil.Process | None = psutil.Process()
    try:
        while process and process.pid != ancestor:
            process = process.parent()
    except psutil.Error:  # the process has just ended, or belongs to the system
        return False
    return process is not None


def is_abandoned(path: Path, owner: str) -> bool:
    """Return True if the process that wrote `path` has ended. `owner` is what `this_process` returned in it."""
    machine, _, pid = owner.partition("p")
    try:
        written = path.stat().st_mtime
        if machine != _machine_id():
            return time.time() - written > _LONGEST_SILENCE_SECONDS
        process = psutil.Process(int(pid))
        is_pid_reused = process.create_time() > written + _CLOCK_SLACK_SECONDS
        return is_pid_reused or process.status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return True
    except (psutil.Error, OSError):
        return False
