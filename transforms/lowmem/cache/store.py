"""The cache folder: find an entry by content, or make it atomically under a lock."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lowmem.cache.entry import RECORD, VOXELS, Entry
from lowmem.cache.fill import fill_label, fill_scan
from lowmem.cache.keys import content_key, file_signature
from lowmem.cache.location import cache_folder
from lowmem.errors import LowmemError
from lowmem.volumes.files import open_volume
from lowmem.volumes.volume import Volume

# Raise this when the same file would give another entry. Older entries are then made anew.
FORMAT = 1
_KINDS = ("scan", "label")


class Cache:
    """Safe to share between threads and processes."""

    def __init__(self, folder: Path | None = None) -> None:
        folder = cache_folder(folder)
        # A folder of our own, so that clearing cannot touch anything else that `folder` holds.
        self.root = folder / f"lowmem-v{FORMAT}"
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.root / "locks").mkdir(exist_ok=True)
        except OSError as error:
            raise LowmemError(f"The cache cannot be kept in {folder} ({error}). Set 'cache_dir'.") from error

    def scan(self, path: Path) -> Entry:
        return self._entry("scan", path, fill_scan)

    def label(self, path: Path) -> Entry:
        return self._entry("label", path, fill_label)

    def entries(self) -> list[Entry]:
        return [Entry.load(folder) for folder in self._folders() if not folder.suffix and _is_whole(folder)]

    def clear(self) -> None:
        for folder in self._folders():
            with self._lock(folder.stem), suppress(FileNotFoundError):
                shutil.rmtree(folder)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / "files")

    def _folders(self) -> list[Path]:
        return [folder for kind in _KINDS for folder in sorted(self.root.glob(f"{kind}-*"))]

    def _lock(self, name: str) -> FileLock:
        # Entries share 256 locks, so that lock files do not pile up. A killed holder's lock is freed.
        return FileLock(self.root / "locks" / name[-2:])

    def _entry(self, kind: str, path: Path, fill: Callable[[Volume, Path], None]) -> Entry:
        # Submit overwrites a label in place, perhaps while it is being read here.
        for _ in range(3):
            open_volume(path)  # refuses an unreadable file before all of it is hashed
            signature = file_signature(path)
            folder = self.root / f"{kind}-{content_key(path, self.root / 'files')}"
            with self._lock(folder.name):
                if _is_whole(folder) or _build(folder, path, signature, fill):
                    return Entry.load(folder, path)
        raise LowmemError(f"{path} keeps changing while it is read. Try again once it has been written.")


def _build(folder: Path, path: Path, signature: str, fill: Callable[[Volume, Path], None]) -> bool:
    """Fill `folder`, unless the file is no longer the one that gave the folder its name."""
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir()
        fill(open_volume(path), partial)
        if file_signature(path) != signature:
            return False
        partial.rename(folder)
        return True
    except (OSError, RuntimeError) as error:  # Blosc2 reports a failed write as a RuntimeError
        # Not a LowmemError, which would have training skip the scan as if the fault were the scan's.
        raise OSError(
            f"Cannot cache {path.name} in {folder.parent} ({error}). Free some space, or set 'cache_dir'."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    try:
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        return bool(record["stored_bytes"] == (folder / VOXELS).stat().st_size)
    except (OSError, ValueError, KeyError):
        return False
