"""Refuse work for which a disk has no room, before it is full for everyone else too."""

import shutil
from pathlib import Path

from lowmem.errors import DiskError
from lowmem.units import MIB, size_text

_RESERVE_BYTES = 16 * MIB  # so that a label can still be submitted


def usable_disk(folder: Path, spare: bool = True) -> int:
    usage = shutil.disk_usage(next(each for each in (folder, *folder.absolute().parents) if each.exists()))
    return usage.free - min(_RESERVE_BYTES, usage.total // 100) * spare


def require_disk(
    folder: Path, needed_bytes: int, purpose: str, remedy: str = "Free some space.", spare: bool = True
) -> None:
    if needed_bytes > (usable := usable_disk(folder, spare)):
        needs = f"needs about {size_text(needed_bytes)} and has {size_text(max(usable, 0))}"
        raise DiskError(f"There is too little disk space in {folder}: {purpose} {needs}. {remedy}")
