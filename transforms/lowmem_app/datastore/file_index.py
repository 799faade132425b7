"""Index the scan and label files of a studies folder by their names alone, without opening any."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lowmem.volumes.names import DETACHED, READABLE, is_hidden, split_name
from lowmem_app.datastore.pairing import spelt_extension

SCANS = ""  # stands for the folder of the scans wherever a label's tag is expected
FolderEntry = tuple[str, str]  # a tag, and the name of a file or folder in that tag's folder
Entries = Collection[FolderEntry]


class FileIndex:
    """This index holds the files that were there at the last `update`, and can compare them with the disk."""

    def __init__(self, scans: Path, labels: Path) -> None:
        self.scans, self.labels = scans, labels
        self._names: dict[str, dict[str, str]] = {SCANS: {}}  # by tag and file: its scan's name, or "" for other files
        self._files: dict[str, dict[str, tuple[str, ...]]] = {}  # by scan name and tag

    def folder(self, tag: str) -> Path:
        return self.labels / tag if tag else self.scans

    def files(self, name: str) -> dict[str, list[Path]]:
        """Return the files of one scan name by tag. Their names may differ in extension or in Unicode form."""
        return {tag: [self.folder(tag) / file for file in files] for tag, files in self._files.get(name, {}).items()}

    def scan_names(self) -> list[str]:
        return list(self._files)

    def other_entries(self) -> list[str]:
        """Name everything in the folder of the scans that is no volume file."""
        return [file for file, name in self._names[SCANS].copy().items() if not name]

    def detached_headers(self) -> list[str]:
        return [file for file in list(self._names[SCANS]) if file.lower().endswith(DETACHED)]

    def differences(self) -> set[FolderEntry]:
        """Return the entries that have come or gone on the disk, and the links whose targets are back."""
        tags = {tag for tag in _visible_names(self.labels, has_scans=False) if (self.labels / tag).is_dir()}
        known = self._names.copy()
        links = set(filter(self.differs, ((SCANS, file) for file in self.other_entries() if has_volume_name(file))))
        now = {tag: _visible_names(self.folder(tag), has_scans=tag == SCANS) for tag in tags | known.keys()}
        return links | {(tag, file) for tag, files in now.items() for file in files ^ set(known.get(tag, ()))}

    def differs(self, entry: FolderEntry) -> bool:
        tag, file = entry
        return self._names.get(tag, {}).get(file) != self._scan_name_on_disk(entry)

    def update(self, entry: FolderEntry) -> str:
        """Look at one entry on the disk again. Return the name of the scan that it belongs or belonged to, or ""."""
        tag, file = entry
        known, now = self._names.setdefault(tag, {}), self._scan_name_on_disk(entry)
        before = known.pop(file, None)
        if now is not None:
            known[file] = now
        if name := before or now:
            files = self._files.pop(name, {})
            rest = tuple(each for each in files.get(tag, ()) if each != file)
            files[tag] = (*rest, file) if now else rest
            if files := {tag: each for tag, each in files.items() if each}:
                self._files[name] = files
        return name or ""

    def _scan_name_on_disk(self, entry: FolderEntry) -> str | None:
        """Return the scan name of an entry, "" for other files, or None if it is absent. A label may be a folder."""
        tag, file = entry
        path = self.folder(tag) / file
        is_readable = has_volume_name(file) if tag == SCANS else bool(spelt_extension(path))  # a label may be DICOM too
        if (is_readable and os.path.isfile(path)) or (tag != SCANS and os.path.isdir(path)):  # noqa: PTH112, PTH113
            return split_name(path)[0]
        return "" if os.path.lexists(path) else None


def has_volume_name(file: str) -> bool:
    return file.lower().endswith(READABLE)


def _visible_names(folder: Path, has_scans: bool) -> set[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return {file for file in os.listdir(folder) if not is_hidden(file, has_scans)}  # noqa: PTH208
    return set()
