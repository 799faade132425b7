"""Keep a copy of a user's file before it is replaced."""

import filecmp
import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from lowmem.utils.atomic import copy_file, remove_abandoned

BACKUPS = ".earlier"  # the name of the folder for backups within a studies folder
_TIME_FORMAT = "%Y-%m-%d_%H%M%S_%f"


def keep_copy(path: Path, folder: Path, extension: str) -> Path:
    """Copy `path` into `folder`, named by the time, and return the copy. An identical latest copy is reused."""
    remove_abandoned(folder)
    latest = max(folder.glob(f"[0-9]*{extension}"), default=None)
    if latest and filecmp.cmp(latest, path, shallow=False):
        return latest
    copy = folder / f"{datetime.now():{_TIME_FORMAT}}{extension}"
    copy_file(path, copy)
    return copy


def move_away(files: Iterable[Path], top: Path, folder: Path) -> Path:
    """Move `files` to a new folder in `folder` and return it. They keep their paths from `top`; emptied folders go."""
    target, parents = folder / datetime.now().strftime(_TIME_FORMAT), set[Path]()
    for path in files:
        relative = path.relative_to(top)
        (target / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target / relative)
        parents.update(relative.parents[:-1])
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # it holds other files
            (top / parent).rmdir()
    return target
