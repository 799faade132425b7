"""Keep a copy of a user's file before it is replaced."""

import filecmp
from datetime import datetime
from pathlib import Path

from lowmem.atomic import copy_file, remove_abandoned


def keep_copy(path: Path, folder: Path, extension: str) -> Path:
    """Return the copy in `folder`, which is named by the time. The latest one serves again if it is the same."""
    remove_abandoned(folder)
    latest = max(folder.glob(f"[0-9]*{extension}"), default=None)
    if latest and filecmp.cmp(latest, path, shallow=False):
        return latest
    copy = folder / f"{datetime.now():%Y-%m-%d_%H%M%S_%f}{extension}"
    copy_file(path, copy)
    return copy
