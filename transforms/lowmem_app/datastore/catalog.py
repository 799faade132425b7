"""Which scans and labels a studies folder has, and their records. It is kept in step with the files, scan by scan."""

import fnmatch
import logging
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from lowmem import LowmemError
from lowmem.volumes.files import DETACHED, READABLE, scan_name
from lowmem_app.datastore.dicom_series import LOOSE, Search, SeriesIndex
from lowmem_app.datastore.file_names import SCANS, Entry, Listing, has_volume_name
from lowmem_app.datastore.pairing import FINAL, SEGMENTATION, Scan, own_extension, pair, possible_ids
from lowmem_app.datastore.records import Changes, Record, Records
from lowmem_app.utils.params import as_strict_json

logger = logging.getLogger(__name__)

_DATA_FILES = (".img", ".raw", ".zraw", ".gz")  # which a detached header names
_JOURNAL_SECONDS = 2  # after which the journal's changes are in the file of records


class Catalog:
    """Reading takes no lock and touches no file. `on_removal` is called when a scan or a label has gone."""

    def __init__(self, folder: Path, patterns: Sequence[str], read_only: bool, on_removal: Callable[[], None]) -> None:
        self.folder, self.root = folder, folder.resolve()
        self.scans: dict[str, Scan] = {}  # by `scan_name`
        self.labelled: dict[str, None] = {}  # the ids, in order
        self.unlabelled: set[str] = set()
        self.offered: dict[str, set[str]] = defaultdict(set)  # the ids that each strategy has given
        self.tags: Counter[str] = Counter()
        self.version = 0  # grows whenever a scan may have changed, or has lost a label
        self.records = Records(self.root)
        self._patterns, self._read_only, self._on_removal = patterns, read_only, on_removal
        self._lock, self._file_lock = threading.RLock(), FileLock(self.root / ".lock")
        self._identity = _identity(self.root)
        self._changed_folders: set[str] = set()
        self._has_searched = self._has_removed = False
        self._journal_timer: threading.Timer | None = None
        self._said: set[str] = set()
        self._renamed: dict[str, str] = {}  # the titles of series, by the names that they have had
        self._labelled_on: dict[str, str] = {}  # by scan name, the title of the series that had it with its label
        with self._locks():
            ids = self.records.reload()
            self.listing = Listing(*(self.root / self.records.head[key] for key in ("images_dir", "labels_dir")))
            self.series = SeriesIndex(self.listing.scans)
            for tag in () if read_only else (SCANS, FINAL, "original"):
                self.listing.folder(tag).mkdir(parents=True, exist_ok=True)
            if not read_only:
                self._rename_ambiguous_labels()
            self.settle([*ids, *self.series.load()], self.listing.differences())
            if self.records.is_behind() and not read_only:
                self.write_records()
        self._has_removed = False

    def find(self, image_id: str) -> Scan | None:
        return self.scans.get(scan_name(image_id))

    def find_renamed(self, image_id: str) -> Scan | None:
        """A client may have opened a series under an earlier name."""
        with self._lock:
            names = self.series.names(self._renamed.get(scan_name(image_id), ""))
            return self.scans.get(names[0]) if len(names) == 1 else None

    def series_warnings(self, scan: Scan) -> list[str]:
        """That it may be only a part of its series, or that its label may be another's."""
        with self._lock:
            title = self.series.title(scan.path)
            warnings = self.series.warnings(title)
            if title and (labelled_on := self._labelled_on.get(scan_name(scan.id), title)) != title:
                warnings.append(
                    f"{scan.id} is the DICOM series {title} now, but has the label that it had as {labelled_on}. "
                    "Check that label, and Submit it again or delete it."
                )
        return warnings

    def trust_label(self, scan: Scan) -> None:
        """While `editing`. Take its label to be of the series that it is now."""
        if title := self.series.title(scan.path):
            self._labelled_on[scan_name(scan.id)] = title

    def is_present(self) -> bool:
        """Not if its drive has dropped, which may leave an empty folder in its place."""
        is_same = _identity(self.root) == self._identity
        return is_same or any(map(os.path.exists, (self.records.path, self.listing.labels)))

    def require_present(self) -> None:
        if not self.is_present():
            raise LowmemError(f"The studies folder {self.folder} is gone. Connect its drive, and try again.")

    @contextmanager
    def editing(self) -> Iterator[None]:
        """With the records as they are now, and with no other thread or process changing them."""
        with self._lock:
            self.require_present()  # before the lock's file is made
            with self._locks():
                if self.records.has_changed():
                    self.settle([*self.records.reload(), *self.series.load()], self.listing.differences())
                yield
            has_removed, self._has_removed = self._has_removed, False
        if has_removed:
            self._on_removal()

    @contextmanager
    def saving(self, changes: Changes, entries: Iterable[Entry] = (), folders: Iterable[str] = ()) -> Iterator[None]:
        """While `editing`. The block changes the files, and starts only if there is room for the records."""
        with self.records.saving(as_strict_json(changes)):
            yield
        self._write_journal_soon()
        self.settle(changes, entries, folders)

    def write_records(self) -> None:
        try:
            self.records.write()
        except OSError as error:
            self._warn(f"{self.records.path} is not up to date. {error}")

    def notice(self, entries: Collection[Entry]) -> None:
        """That these may have changed."""
        with self._lock:
            for file in (file for tag, file in entries if tag == SCANS):
                self._note_change(file)
            differing = [entry for entry in entries if self.listing.differs(entry)]
            is_due = differing or self.records.has_changed()
        if is_due:
            with self.editing():
                self.settle((), differing)

    def relist(self) -> None:
        self.notice(self.listing.differences())

    def search_all_series(self, waits: bool = True) -> None:
        self.search_series({LOOSE, *self.series.folders(), *filter(self._is_folder, self.listing.others())}, waits)
        if not self._has_searched:
            with self.editing():
                self._has_searched = True
                names = [*self.records.objects, *self.listing.names()]
                self.settle([name for name in names if scan_name(name) not in self.scans])

    def search_changed_series(self) -> None:
        with self._lock:
            folders, self._changed_folders = self._changed_folders, set()
        self.search_series(folders, waits=True)

    def search_series(self, folders: Collection[str], waits: bool) -> None:
        """If it `waits`, a folder that is still being copied is put off until the next search."""
        found: dict[str, Search] = {}
        served_at = time.monotonic()
        # A folder that has gone comes last, so that its series are still known if they turn up under another name.
        for number, folder in enumerate(sorted(folders, key=lambda each: (not self._is_folder(each), each)), start=1):
            search = self.series.search(folder, self._entries_of(folder), waits)
            if not self.is_present():
                return
            if search is None:
                with self._lock:
                    self._changed_folders.add(folder)
            else:
                if search.signature != self.series.signature(folder):
                    found[folder] = search
                for line in search.left_out:
                    self._warn(line)
            if found and (number == len(folders) or time.monotonic() > served_at + 2):
                with self.editing():
                    self.settle(self._update_series(found))
                found, served_at = {}, time.monotonic()

    def settle(self, ids: Iterable[str], entries: Iterable[Entry] = (), folders: Iterable[str] = ()) -> None:
        """While `editing`. Bring the records of `ids` in line with the files.

        So too those of the scans that `entries` concern, and of the series in `folders`, which are searched now.
        """
        names = [*ids, *filter(None, map(self._update_listing, entries))]
        searches = {folder: self.series.search(folder, self._entries_of(folder), waits=False) for folder in folders}
        spellings: dict[str, set[str]] = defaultdict(set)
        for each in [*names, *self._update_series({folder: found for folder, found in searches.items() if found})]:
            spellings[scan_name(each)].add(each)
        changes = {id_: record for name in sorted(spellings) for id_, record in self._settle(name, spellings[name])}
        if changes and not self._read_only:
            try:
                with self.records.saving(changes):
                    pass
            except OSError as error:
                self._warn(f"{self.records.path} is not up to date. {error}")
            self._write_journal_soon()
        self.records.remember(changes)

    def _update_listing(self, entry: Entry) -> str:
        tag, file = entry
        if tag == SCANS:
            self._note_change(file)
        if not (name := self.listing.update(entry)):
            if os.path.islink(path := self.listing.folder(tag) / file) and not os.path.exists(path):  # noqa: PTH110, PTH114
                self._warn(f"{path} is left out: it is a link to nothing.")
            elif tag != SCANS and path.exists() and path.suffix.lower() not in _DATA_FILES:
                self._warn(f"{path} is left out: a label's name must end in one of {', '.join(READABLE)}, or .dcm.")
        return name

    def _update_series(self, searches: dict[str, Search]) -> set[str]:
        """Return the names concerned. Other processes must know of a series before they meet its record."""
        if not searches:
            return set()
        self.version += 1
        if self._read_only:
            return self.series.update(searches)
        renamings = self.series.renamings(searches)
        for old, (new, title) in renamings.items():
            self._rename_labels(old, new)
            self._renamed[old] = title
        names = self.series.update(searches) | renamings.keys()
        self.series.save()
        return names

    def _rename_labels(self, old: str, new: str) -> None:
        """Of a series whose name has changed."""
        scan = self.scans.get(old)
        if scan and not scan.extension and new not in self.scans:
            for tag, label in scan.labels.items():
                if not (target := label.with_name(new + own_extension(label))).exists():
                    label.rename(target)
                    logger.warning("The series %s is called %s now, and so is its label %s", old, new, target)
                    for path in (label, target):
                        self.listing.update((tag, path.name))
            self.records.remember({new: scan.record})

    def _rename_ambiguous_labels(self) -> None:
        """Other servers store the NRRD label of a scan `a.seg` as `a.seg.nrrd`, which is the name of one for `a`."""
        for image_id, record in [each for each in self.records.objects.items() if each[0].lower().endswith(".seg")]:
            for tag, part in record["labels"].items():
                label = self.listing.folder(tag) / (image_id + part["ext"])
                target = label.with_name(image_id + SEGMENTATION)
                if part["ext"] == ".nrrd" and label.is_file() and not target.exists():
                    with suppress(OSError):  # then the log says that it is left out
                        label.rename(target)
                        logger.warning("The label of %s is called %s now.", image_id, target)
                        labels = self.records.objects[image_id]["labels"] | {tag: part | {"ext": SEGMENTATION}}
                        with self.records.saving({image_id: record | {"labels": labels}}):
                            pass

    def _settle(self, name: str, spellings: set[str]) -> Iterator[tuple[str, Record | None]]:
        """Yield the changes to the records."""
        files, old = self.listing.files(name), self.scans.get(name)
        volumes, series = list(filter(self._is_scan, files.pop(SCANS, []))), self.series.paths(name)
        for tag in [each for each in files if each != as_strict_json(each)]:
            self._warn(f"{files.pop(tag)[0].parent} is left out: its name is not UTF-8. Rename it.")
        ids = [*([old.id] if old else []), *possible_ids(name, volumes), *sorted(spellings)]
        recorded = {each: record for each in ids if (record := self.records.objects.get(each))}
        scan = pair(name, volumes, series, files, recorded) if volumes or series else None
        self._serve(name, old, scan)
        if FINAL not in files:
            self._labelled_on.pop(name, None)
        elif scan and name not in self._labelled_on:
            self.trust_label(scan)
        for warning in [*scan.warnings, *self.series_warnings(scan)] if scan else []:
            self._warn(warning)
        for tag, path in ((each, path) for each, paths in files.items() for path in paths):
            if (label := scan.labels.get(tag) if scan else None) != path and (scan or self._has_searched):
                reason = f"its scan's label is {label.name}" if label else "no scan of that name is served"
                self._warn(f"{path} is left out: {reason}.")
        for each, record in recorded.items():
            is_awaited = not (scan or record["image"]["ext"] or self._has_searched)  # a series that may yet be found
            if not (is_awaited or (scan and scan.id == each)):
                yield each, None
        if scan and scan.record != recorded.get(scan.id):
            yield scan.id, scan.record

    def _serve(self, name: str, old: Scan | None, scan: Scan | None) -> None:
        if old:
            if not (scan and scan.labels.keys() >= old.labels.keys()):
                self._has_removed, self.version = True, self.version + 1
            if not (scan and scan.id == old.id and FINAL in scan.labels):
                self.labelled.pop(old.id, None)
            for ids in (self.unlabelled, *self.offered.values()):
                ids.discard(old.id)
        tags = self.tags.copy()
        tags.subtract(list(old.labels if old else ()))
        tags.update(list(scan.labels if scan else ()))
        self.tags = +tags
        if scan is None:
            self.scans.pop(name, None)
            return
        self.scans[name] = scan
        if FINAL in scan.labels:
            self.labelled[scan.id] = None
        else:
            self.unlabelled.add(scan.id)
        for strategy in offers_of(scan.info):
            self.offered[strategy].add(scan.id)

    def _is_scan(self, path: Path) -> bool:
        """The patterns do not hide a file that has a record, as an upload has."""
        name, extension = path.name.lower(), own_extension(path)
        record = self.records.objects.get(path.name.removesuffix(extension))
        patterns = () if record and record["image"]["ext"] == extension else self._patterns
        if name.endswith((SEGMENTATION, ".seg.nhdr")):
            self._warn(f"{path} is left out: it is a segmentation. Labels belong in {self.listing.folder(FINAL)}.")
        elif patterns and not any(fnmatch.fnmatchcase(name, each.lower()) for each in patterns):
            self._warn(f"{path} is left out: it does not match MONAI_LABEL_DATASTORE_FILE_EXT.")
        else:
            return True
        return False

    def _note_change(self, file: str) -> None:
        """To something in the folder of the scans."""
        if self.listing.scans / file not in (self.records.path, self.listing.labels):
            self.version += 1
            if self._is_folder(file) or self.series.signature(file):
                self._changed_folders.add(file)
            elif not has_volume_name(file) or file.lower().endswith(DETACHED):
                self._changed_folders.add(LOOSE)

    def _is_folder(self, file: str) -> bool:
        path = self.listing.scans / file
        return path != self.listing.labels and os.path.isdir(path)  # noqa: PTH112

    def _entries_of(self, folder: str) -> list[str]:
        if folder != LOOSE:
            return [folder] * self._is_folder(folder)
        own = (self.records.path, self.listing.labels)
        files = [each for each in self.listing.others() if not (self._is_folder(each) or self.root / each in own)]
        return files and files + self.listing.detached_headers()  # which account for their data files

    @contextmanager
    def _locks(self) -> Iterator[None]:
        with self._lock, ExitStack() as stack:
            with suppress(PermissionError if not self._read_only else OSError):  # nothing can be written there anyway
                stack.enter_context(self._file_lock)
            yield

    def _write_journal_soon(self) -> None:
        """The timer is no daemon, so a process that ends waits for it."""
        if self._journal_timer is None and self.records.is_behind():
            self._journal_timer = threading.Timer(_JOURNAL_SECONDS, self._write_journal)
            self._journal_timer.daemon = False
            self._journal_timer.start()

    def _write_journal(self) -> None:
        with self._lock:
            self._journal_timer = None
        with suppress(LowmemError, OSError), self.editing():  # the folder is gone, and its journal with it
            if self.records.is_behind():
                self.write_records()

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text.encode(errors="backslashreplace").decode())


def offers_of(info: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """When each strategy last gave the scan, and to whom. A client can put anything in its place."""
    offers = info.get("strategy")
    items = offers.items() if isinstance(offers, dict) else ()
    return {name: each for name, each in items if isinstance(each, dict) and isinstance(each.get("ts"), int | float)}


def _identity(folder: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = folder.stat()
        return status.st_dev, status.st_ino
    return None
