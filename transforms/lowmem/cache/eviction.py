"""Delete cache entries that are stale or over the limit, and protect those that are in use."""

import logging
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lowmem.cache.entry import disk_bytes, key_of
from lowmem.cache.keys import keys_of_existing_files
from lowmem.errors import DiskError, TooLargeError
from lowmem.utils.atomic import remove_abandoned
from lowmem.utils.disk import DISK_ADVICE, require_disk, usable_disk
from lowmem.utils.process_ids import is_abandoned, this_process
from lowmem.utils.units import size_text

logger = logging.getLogger(__name__)

_KINDS = ("scan", "label")
PARTIAL = ".partial"


class InUseList:
    """A job lists the entries that it uses in one file, which protects them for as long as its process lives."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{this_process()}.{uuid.uuid4().hex[:8]}"

    def add(self, name: str) -> None:
        """Protect an entry. The caller must hold the entry's lock, as whoever deletes it does."""
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a") as file:
            file.write(f"{name}\n")

    def release(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        except PermissionError:  # on Windows, while another process reads it
            self._path.write_text("")


def _names_in_use(folder: Path) -> set[str]:
    """Return the entries that the `InUseList` files in `folder` name, and delete the lists of killed processes."""
    names: set[str] = set()
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):
            if is_abandoned(path, path.stem):
                with suppress(PermissionError):
                    path.unlink()
            else:
                names.update(path.read_text(errors="replace").split())
    return names


class Evictor:
    """The evictor deletes entries, but never one that is in use or is being made."""

    def __init__(self, root: Path, limit_bytes: int | None) -> None:
        self.root = root
        self.keys_folder = root / "files"
        self.in_use_folder = root / "leases"
        self._limit_bytes = limit_bytes
        self._has_warned = False

    def folders(self) -> list[Path]:
        """Return the folders of all entries, including unfinished ones."""
        return [folder for kind in _KINDS for folder in sorted(self.root.glob(f"{kind}-*"))]

    def lock(self, folder: Path) -> FileLock:
        # Entries share a few hundred locks, so that lock files do not pile up. A killed holder's lock is freed.
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        # Making a resampled label may mean repairing its original, so those two must never share one.
        kind, end_of_key = folder.stem.count("-"), folder.stem[-2:]
        return FileLock(self.root / "locks" / f"{kind}{end_of_key}")

    def tidy(self) -> None:
        """Delete copies of files that are gone or changed, what killed processes left, and what is over the limit."""
        folders = self.folders()  # listed first, since a key is saved before its entry is made
        wanted = keys_of_existing_files(self.keys_folder)
        self._delete(self._unused(folder for folder in folders if key_of(folder) not in wanted))
        self.remove_leftovers()
        self.keep_to_limit()

    def remove_leftovers(self) -> None:
        """Delete the unfinished entries and files of killed processes, and their lists of entries in use."""
        folders = self.folders()
        self._delete(self._unused(folder for folder in folders if folder.suffix == PARTIAL))
        remove_abandoned(self.keys_folder, *folders)

    def clear(self) -> None:
        self._delete(self._unused(self.folders()))
        if not self.folders():
            shutil.rmtree(self.keys_folder, ignore_errors=True)

    def keep_to_limit(self) -> None:
        if self._limit_bytes is None:
            return
        excess = sum(map(disk_bytes, self.folders())) - self._limit_bytes
        if excess > 0 and self._evict(excess) > 0 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The scans in use need more than the cache_limit of %s. It is exceeded until their job ends.",
                size_text(self._limit_bytes),
            )

    def make_room(self, least_bytes: int, most_bytes: int, purpose: str) -> None:
        """Evict until the disk has room for `most_bytes`, if possible. Refuse if not even `least_bytes` fit."""
        usable = usable_disk(self.root)
        if most_bytes > usable and least_bytes <= usable + sum(map(disk_bytes, self._unused(self.folders()))):
            self._evict(most_bytes - usable)
        try:
            require_disk(self.root, least_bytes, purpose, DISK_ADVICE)
        except DiskError as error:
            if least_bytes > usable + sum(map(disk_bytes, self.folders())):
                raise TooLargeError(*error.args) from None
            raise

    def make_scratch_room(self, needed_bytes: int, job: str) -> None:
        self.make_room(needed_bytes, needed_bytes, f"the scratch space of {job}")

    def _evict(self, wanted_bytes: int) -> int:
        """Delete the least recently used entries until `wanted_bytes` are freed. Return how many are still wanted."""
        for folder in sorted(self._unused(self.folders()), key=_last_use):
            if wanted_bytes <= 0:
                break
            wanted_bytes -= self._delete([folder])
        return wanted_bytes

    def _unused(self, folders: Iterable[Path]) -> list[Path]:
        in_use = _names_in_use(self.in_use_folder)
        return [folder for folder in folders if folder.name not in in_use]

    def _delete(self, folders: list[Path]) -> int:
        freed = 0
        for folder in folders:
            with suppress(Timeout), self.lock(folder).acquire(timeout=0):
                if self._unused([folder]):
                    freed += disk_bytes(folder)
                    shutil.rmtree(folder, ignore_errors=True)
        return freed


def _last_use(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
