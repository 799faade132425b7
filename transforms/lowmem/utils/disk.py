"""Look up files and free space, and refuse work that would fill the disk for everyone else too."""

import os
import shutil
from pathlib import Path

from lowmem.errors import DiskError
from lowmem.utils.units import MIB, size_text

DISK_ADVICE = "Free some space, or set 'cache_dir'."
_RESERVE_BYTES = 16 * MIB  # so that a label can still be submitted


def nearest_existing(folder: Path) -> Path:
    """Return `folder` or its nearest parent that exists. `Path.exists` would raise where a parent cannot be entered."""
    return next(filter(os.path.exists, (folder.absolute(), *folder.absolute().parents)))


def file_version(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file does, or an empty tuple if it cannot be found."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def usable_disk(folder: Path, spare: bool = True) -> int:
    """Return the free bytes on the disk of `folder`. With `spare`, a small reserve does not count as free."""
    usage = shutil.disk_usage(nearest_existing(folder))
    return usage.free - (min(_RESERVE_BYTES, usage.total // 100) if spare else 0)


def require_disk(
    folder: Path, needed_bytes: int, purpose: str, remedy: str = "Free some space.", spare: bool = True
) -> None:
    """Raise a DiskError that names `purpose` and advises `remedy`, unless `needed_bytes` are free for `folder`."""
    if needed_bytes > (usable := usable_disk(folder, spare)):
        needs = f"needs about {size_text(needed_bytes)} and has {size_text(max(usable, 0))}"
        raise DiskError(f"There is too little disk space in {folder}: {purpose} {needs}. {remedy}")
