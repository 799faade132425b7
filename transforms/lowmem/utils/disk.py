"""Refuse work for which a disk has no room, before it is full for everyone else too."""

import os
import shutil
from pathlib import Path

from lowmem.errors import DiskError
from lowmem.utils.units import MIB, size_text

MORE_DISK = "Free some space, or set 'cache_dir'."
_RESERVE_BYTES = 16 * MIB  # so that a label can still be submitted


def nearest_existing(folder: Path) -> Path:
    """Itself or a parent. `Path.exists` would raise where a parent cannot be entered."""
    return next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.exists(each))  # noqa: PTH110


def usable_disk(folder: Path, spare: bool = True) -> int:
    usage = shutil.disk_usage(nearest_existing(folder))
    return usage.free - min(_RESERVE_BYTES, usage.total // 100) * spare


def require_disk(
    folder: Path, needed_bytes: int, purpose: str, remedy: str = "Free some space.", spare: bool = True
) -> None:
    if needed_bytes > (usable := usable_disk(folder, spare)):
        needs = f"needs about {size_text(needed_bytes)} and has {size_text(max(usable, 0))}"
        raise DiskError(f"There is too little disk space in {folder}: {purpose} {needs}. {remedy}")
