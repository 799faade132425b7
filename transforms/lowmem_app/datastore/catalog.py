"""Keep the scans, labels and records of a studies folder in memory, in step with the files one scan at a time."""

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
from lowmem.volumes.names import DETACHED, READABLE, scan_name
from lowmem_app.datastore.dicom_series import LOOSE, SearchResult, SeriesIndex
from lowmem_app.datastore.file_index import SCANS, Entries, FileIndex, FolderEntry, has_volume_name
from lowmem_app.datastore.pairing import FINAL, SEGMENTATION, Scan, pair, possible_ids, spelt_extension
from lowmem_app.datastore.records import Changes, Record, Records
from lowmem_app.utils.params import as_strict_json

logger = logging.getLogger(__name__)

_DATA_FILES = (".img", ".raw", ".zraw", ".gz")  # a detached header keeps its voxels in such a file
_JOURNAL_SECONDS = 2  # after this time, the journal's changes are written to the file of records


class Catalog:
    """Reading the catalog takes no lock and touches no file. It calls `on_removal` when a scan or label has gone."""

    def __init__(self, folder: Path, patterns: Sequence[str], read_only: bool, on_removal: Callable[[], None]) -> None:
        self.folder, self.root = folder, folder.resolve()
        self.scans: dict[str, Scan] = {}  # by `scan_name`
        self.labelled: dict[str, None] = {}  # the ids, in order
        self.unlabelled: set[str] = set()
        self.offered: dict[str, set[str]] = defaultdict(set)  # the ids that each Next Sample strategy has offered
        self.tags: Counter[str] = Counter()
        self.version = 0  # grows whenever a scan may have changed, or has lost a label
        self.records = Records(self.root)
        self._patterns, self._read_only, self._on_removal = patterns, read_only, on_removal
        self._lock, self._file_lock = threading.RLock(), FileLock(self.root / ".lock")
        self._identity = _folder_identity(self.root)
        self._changed_folders: set[str] = set()
        self._has_searched = self._has_removed = False
        self._journal_timer: threading.Timer | None = None
        self._logged_warnings: set[str] = set()
        self._left_out: dict[Path, str] = {}  # the files that are neither scans nor labels now, with the reasons
        self._renamed: dict[str, str] = {}  # the titles of series, by the names that they have had
        self._labelled_on: dict[str, str] = {}  # by scan name, the title of the series that its label was made on
        with self._locks():
            ids = self.records.reload()
            properties = self.records.properties
            self.file_index = FileIndex(self.root / properties["images_dir"], self.root / properties["labels_dir"])
            self.series = SeriesIndex(self.file_index.scans)
            if not read_only:
                for tag in (SCANS, FINAL, "original"):
                    self.file_index.folder(tag).mkdir(parents=True, exist_ok=True)
                self._rename_ambiguous_labels()
            self.sync([*ids, *self.series.load()], self.file_index.differences())
            if self.records.is_behind() and not read_only:
                self._write_or_warn(self.records.write)
        self._has_removed = False

    def find(self, image_id: str) -> Scan | None:
        return self.scans.get(scan_name(image_id))

    def find_renamed(self, image_id: str) -> Scan | None:
        """Find a DICOM series by an earlier name, under which a client may have opened it."""
        with self._lock:
            names = self.series.names(self._renamed.get(scan_name(image_id), ""))
            return self.scans.get(names[0]) if len(names) == 1 else None

    def series_warnings(self, scan: Scan) -> list[str]:
        """Warn if a scan may be only a part of its DICOM series, or if its label may belong to another series."""
        with self._lock:
            title = self.series.title(scan.path)
            warnings = self.series.warnings(title)
            if title and (labelled_on := self._labelled_on.get(scan_name(scan.id), title)) != title:
                warnings.append(
                    f"{scan.id} is the DICOM series {title} now, but has the label that it had as {labelled_on}. "
                    "Check that label, and Submit it again or delete it."
                )
        return warnings

    def left_out(self) -> list[str]:
        """Say which files and folders are not served now, and why."""
        return [*self._left_out.copy().values(), *self.series.left_out()]

    def trust_label(self, scan: Scan) -> None:
        """Record that a scan's label was made on the DICOM series that it is now. The caller is `editing`."""
        if title := self.series.title(scan.path):
            self._labelled_on[scan_name(scan.id)] = title

    def is_present(self) -> bool:
        """Tell whether the studies folder is still there. A dropped drive may leave an empty folder in its place."""
        is_same = _folder_identity(self.root) == self._identity
        return is_same or any(map(os.path.exists, (self.records.path, self.file_index.labels)))

    def require_present(self) -> None:
        if not self.is_present():
            raise LowmemError(f"The studies folder {self.folder} is gone. Connect its drive, and try again.")

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Bring the records up to date, and keep other threads and processes from changing them during the block."""
        with self._lock:
            self.require_present()  # before the lock's file is made
            with self._locks():
                if self.records.has_changed():
                    self.sync([*self.records.reload(), *self.series.load()], self.file_index.differences())
                yield
            has_removed, self._has_removed = self._has_removed, False
        if has_removed:
            self._on_removal()

    @contextmanager
    def saving(self, changes: Changes, entries: Entries = (), folders: Iterable[str] = ()) -> Iterator[None]:
        """Save records, and run the block that changes their files only if they fit. The caller is `editing`."""
        with self.records.saving(as_strict_json(changes)):
            yield
        self._write_journal_soon()
        self.sync(changes, entries, folders)

    def _write_or_warn(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self._warn_once(f"{self.records.path} is not up to date. {error}")

    def sync_entries(self, entries: Entries) -> None:
        """Take in these entries if they have changed on the disk, and the records if another process changed them."""
        with self._lock:
            for file in (file for tag, file in entries if tag == SCANS):
                self._note_change(file)
            differing = [entry for entry in entries if self.file_index.differs(entry)]
            is_due = differing or self.records.has_changed()
        if is_due:
            with self.editing():
                self.sync((), differing)

    def sync_all_entries(self) -> None:
        self.sync_entries(self.file_index.differences())

    def search_all_series(self, defer: bool = True) -> None:
        """Search every folder for DICOM series. The first search also drops the records of series that have gone."""
        on_disk = filter(self._is_folder, self.file_index.other_entries())
        self._search_series({LOOSE, *self.series.folders(), *on_disk}, defer)
        if not self._has_searched:
            with self.editing():
                self._has_searched = True
                names = [*self.records.objects, *self.file_index.scan_names()]
                self.sync([name for name in names if scan_name(name) not in self.scans])

    def search_changed_series(self) -> None:
        with self._lock:
            folders, self._changed_folders = self._changed_folders, set()
        self._search_series(folders, defer=True)

    def _search_series(self, folders: Collection[str], defer: bool) -> None:
        """Search these folders. With `defer`, one that is still being copied is put off until the next search."""
        found: dict[str, SearchResult] = {}
        served_at = time.monotonic()
        # A folder that has gone comes last, so that its series are still known if they turn up under another name.
        for number, folder in enumerate(sorted(folders, key=lambda each: (not self._is_folder(each), each)), start=1):
            search = self.series.search(folder, self._entries_of(folder), defer)
            if not self.is_present():
                return
            if search is None:
                with self._lock:
                    self._changed_folders.add(folder)
            else:
                if search.signature != self.series.signature(folder):
                    found[folder] = search
                for line in search.left_out:
                    self._warn_once(line)
            if found and (number == len(folders) or time.monotonic() > served_at + 2):
                with self.editing():
                    self.sync(self._update_series(found))
                found, served_at = {}, time.monotonic()

    def sync(self, ids: Iterable[str], entries: Entries = (), folders: Iterable[str] = ()) -> None:
        """Bring records in line with the files. The caller is `editing`.

        It covers the scans with these `ids`, those that `entries` belong to, and the series found now in `folders`.
        """
        names = [*ids, *filter(None, map(self._update_file_index, entries))]
        searches = {folder: self.series.search(folder, self._entries_of(folder), defer=False) for folder in folders}
        spellings: dict[str, set[str]] = defaultdict(set)
        for each in [*names, *self._update_series({folder: found for folder, found in searches.items() if found})]:
            spellings[scan_name(each)].add(each)
        changes = {id_: record for name in sorted(spellings) for id_, record in self._sync_scan(name, spellings[name])}
        if changes and not self._read_only:
            self._write_or_warn(lambda: self.records.save(changes))
            self._write_journal_soon()
        self.records.remember(changes)

    def _update_file_index(self, entry: FolderEntry) -> str:
        """Return the name of the scan that an entry belongs to, and warn of a file that is left out."""
        tag, file = entry
        path = self.file_index.folder(tag) / file
        self._forget_left_out([path, path.parent])
        if tag == SCANS:
            self._note_change(file)
        if not (name := self.file_index.update(entry)):
            if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
                self._leave_out(path, "it is a link to nothing")
            elif tag != SCANS and path.exists() and path.suffix.lower() not in _DATA_FILES:
                self._leave_out(path, f"a label's name must end in one of {', '.join(READABLE)}, or .dcm")
        return name

    def _update_series(self, searches: dict[str, SearchResult]) -> set[str]:
        """Return the changed names. The index is saved now, since other processes need it to understand the records."""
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
        """Rename the labels of a DICOM series whose scan name has changed."""
        scan = self.scans.get(old)
        if scan and not scan.extension and new not in self.scans:
            for tag, label in scan.labels.items():
                if not (target := label.with_name(new + spelt_extension(label))).exists():
                    label.rename(target)
                    logger.warning("The series %s is called %s now, and so is its label %s", old, new, target)
                    for path in (label, target):
                        self.file_index.update((tag, path.name))
            self.records.remember({new: scan.record})

    def _rename_ambiguous_labels(self) -> None:
        """Other servers store the NRRD label of a scan `a.seg` as `a.seg.nrrd`, which is the name of one for `a`."""
        for image_id, record in [each for each in self.records.objects.items() if each[0].lower().endswith(".seg")]:
            for tag, part in record["labels"].items():
                label = self.file_index.folder(tag) / (image_id + part["ext"])
                target = label.with_name(image_id + SEGMENTATION)
                if part["ext"] == ".nrrd" and label.is_file() and not target.exists():
                    with suppress(OSError):  # then the log says that it is left out
                        label.rename(target)
                        logger.warning("The label of %s is called %s now.", image_id, target)
                        labels = self.records.objects[image_id]["labels"] | {tag: part | {"ext": SEGMENTATION}}
                        self.records.save({image_id: record | {"labels": labels}})

    def _sync_scan(self, name: str, spellings: set[str]) -> Iterator[tuple[str, Record | None]]:
        """Pair the files of one scan name, warn of those that are left out, and yield the changes to the records."""
        files, old = self.file_index.files(name), self.scans.get(name)
        self._forget_left_out(path for paths in files.values() for path in paths)
        volumes, series = list(filter(self._is_scan, files.pop(SCANS, []))), self.series.paths(name)
        for tag in [each for each in files if each != as_strict_json(each)]:
            self._leave_out(files.pop(tag)[0].parent, "its name is not UTF-8. Rename it")
        ids = [*([old.id] if old else []), *possible_ids(name, volumes), *sorted(spellings)]
        recorded = {id_: record for id_ in ids if (record := self.records.objects.get(id_))}
        scan = pair(name, volumes, series, files, recorded) if volumes or series else None
        self._replace_scan(name, old, scan)
        if FINAL not in files:
            self._labelled_on.pop(name, None)
        elif scan and name not in self._labelled_on:
            self.trust_label(scan)
        for warning in [*scan.warnings, *self.series_warnings(scan)] if scan else []:
            self._warn_once(warning)
        for tag, path in ((each, path) for each, paths in files.items() for path in paths):
            if (label := scan.labels.get(tag) if scan else None) != path and (scan or self._has_searched):
                reason = f"its scan's label is {label.name}" if label else "no scan of that name is served"
                self._leave_out(path, reason)
        for id_, record in recorded.items():
            is_awaited = not (scan or record["image"]["ext"] or self._has_searched)  # a series that may yet be found
            if not (is_awaited or (scan and scan.id == id_)):
                yield id_, None
        if scan and scan.record != recorded.get(scan.id):
            yield scan.id, scan.record

    def _replace_scan(self, name: str, old: Scan | None, scan: Scan | None) -> None:
        """Put `scan` in the place of `old` in all that readers see. Either may be None."""
        if old:
            if not (scan and scan.labels.keys() >= old.labels.keys()):
                self._has_removed, self.version = True, self.version + 1
            if not (scan and scan.id == old.id and FINAL in scan.labels):
                self.labelled.pop(old.id, None)
            for ids in (self.unlabelled, *self.offered.values()):
                ids.discard(old.id)
        self.tags = self.tags + Counter(list(scan.labels if scan else ())) - Counter(list(old.labels if old else ()))
        if scan is None:
            self.scans.pop(name, None)
            return
        self.scans[name] = scan
        if FINAL in scan.labels:
            self.labelled[scan.id] = None
        else:
            self.unlabelled.add(scan.id)
        for strategy in strategy_offers(scan.info):
            self.offered[strategy].add(scan.id)

    def _is_scan(self, path: Path) -> bool:
        """Tell whether a volume file is served. The patterns hide no file that has a record, as an upload has."""
        name, extension = path.name.lower(), spelt_extension(path)
        record = self.records.objects.get(path.name.removesuffix(extension))
        patterns = () if record and record["image"]["ext"] == extension else self._patterns
        if name.endswith((SEGMENTATION, ".seg.nhdr")):
            self._leave_out(path, f"it is a segmentation. Labels belong in {self.file_index.folder(FINAL)}")
        elif patterns and not any(fnmatch.fnmatchcase(name, each.lower()) for each in patterns):
            self._leave_out(path, "it does not match MONAI_LABEL_DATASTORE_FILE_EXT")
        else:
            return True
        return False

    def _note_change(self, file: str) -> None:
        """Mark the folder of a changed entry among the scans, so that it is searched for DICOM series again."""
        if self.file_index.scans / file not in (self.records.path, self.file_index.labels):
            self.version += 1
            if self._is_folder(file) or self.series.signature(file):
                self._changed_folders.add(file)
            elif not has_volume_name(file) or file.lower().endswith(DETACHED):
                self._changed_folders.add(LOOSE)

    def _is_folder(self, file: str) -> bool:
        path = self.file_index.scans / file
        return path != self.file_index.labels and os.path.isdir(path)  # noqa: PTH112

    def _entries_of(self, folder: str) -> list[str]:
        """Return what has to be searched for the DICOM series of a top-level folder, or for the loose ones."""
        if folder != LOOSE:
            return [folder] if self._is_folder(folder) else []
        ours, others = (self.records.path, self.file_index.labels), self.file_index.other_entries()
        files = [each for each in others if not (self._is_folder(each) or self.root / each in ours)]
        return files + self.file_index.detached_headers() if files else []  # the headers account for their data files

    @contextmanager
    def _locks(self) -> Iterator[None]:
        with self._lock, ExitStack() as stack:
            with suppress(PermissionError if not self._read_only else OSError):  # nothing can be written there anyway
                stack.enter_context(self._file_lock)
            yield

    def _write_journal_soon(self) -> None:
        """Start a timer that moves the journal into the file. It is no daemon, so a process waits for it at its end."""
        if self._journal_timer is None and self.records.is_behind():
            self._journal_timer = threading.Timer(_JOURNAL_SECONDS, self._write_journal)
            self._journal_timer.daemon = False
            self._journal_timer.start()

    def _write_journal(self) -> None:
        with self._lock:
            self._journal_timer = None
        with suppress(LowmemError, OSError), self.editing():  # the folder is gone, and its journal with it
            if self.records.is_behind():
                self._write_or_warn(self.records.write)

    def _leave_out(self, path: Path, reason: str) -> None:
        self._left_out[path] = f"{path} is left out: {reason}."
        self._warn_once(self._left_out[path])

    def _forget_left_out(self, paths: Iterable[Path]) -> None:
        for path in paths if self._left_out else ():
            self._left_out.pop(path, None)

    def _warn_once(self, text: str) -> None:
        if text not in self._logged_warnings:
            self._logged_warnings.add(text)
            logger.warning("%s", text.encode(errors="backslashreplace").decode())


def strategy_offers(info: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return when, and to whom, each strategy last offered a scan. A client can have put anything in that place."""
    offers = info.get("strategy")
    items = offers.items() if isinstance(offers, dict) else ()
    return {name: each for name, each in items if isinstance(each, dict) and isinstance(each.get("ts"), int | float)}


def _folder_identity(folder: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = folder.stat()
        return status.st_dev, status.st_ino
    return None
