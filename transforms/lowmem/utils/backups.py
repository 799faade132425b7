"""Keep a copy of a user's file before it is replaced."""

import filecmp
import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from lowmem.utils.atomic import copy_file, remove_abandoned

BACKUPS = ".earlier"  # the folder of such copies within a studies folder


def keep_copy(path: Path, folder: Path, extension: str) -> Path:
    """Return the copy in `folder`, which is named by the time. The latest one serves again if it is the same."""
    remove_abandoned(folder)
    latest = max(folder.glob(f"[0-9]*{extension}"), default=None)
    if latest and filecmp.cmp(latest, path, shallow=False):
        return latest
    copy = folder / f"{_now()}{extension}"
    copy_file(path, copy)
    return copy


def move_away(files: Iterable[Path], top: Path, folder: Path) -> Path:
    """Move them to a new folder in `folder`, with their paths from `top`, and return that. Emptied folders go."""
    target, parents = folder / _now(), set[Path]()
    for path in files:
        within = path.relative_to(top)
        (target / within).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target / within)
        parents.update(within.parents[:-1])
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # it holds other files
            (top / parent).rmdir()
    return target


def _now() -> str:
    return f"{datetime.now():%Y-%m-%d_%H%M%S_%f}"
