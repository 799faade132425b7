"""The volume files of a studies folder and the labels in its label folders, known by their names alone."""

import os
from contextlib import suppress
from pathlib import Path

from lowmem.volumes.names import DETACHED, READABLE, is_hidden, split_name
from lowmem_app.datastore.pairing import own_extension

SCANS = ""  # in place of a label's tag
Entry = tuple[str, str]  # a tag, and the name of something in its folder


class Listing:
    def __init__(self, scans: Path, labels: Path) -> None:
        self.scans, self.labels = scans, labels
        self._names: dict[str, dict[str, str]] = {SCANS: {}}  # by tag and file: its scan's name, or "" for other files
        self._files: dict[str, dict[str, tuple[str, ...]]] = {}  # by scan name and tag

    def folder(self, tag: str) -> Path:
        return self.labels / tag if tag else self.scans

    def files(self, name: str) -> dict[str, list[Path]]:
        """By tag, those that have this scan name. Their file names may differ in extension or in Unicode form."""
        return {tag: [self.folder(tag) / file for file in files] for tag, files in self._files.get(name, {}).items()}

    def names(self) -> list[str]:
        return list(self._files)

    def others(self) -> list[str]:
        """All in the folder of the scans that is no volume file."""
        return [file for file, name in self._names[SCANS].copy().items() if not name]

    def detached_headers(self) -> list[str]:
        return [file for file in list(self._names[SCANS]) if file.lower().endswith(DETACHED)]

    def differences(self) -> set[Entry]:
        """What has come or gone, and the links whose targets are back."""
        tags = {tag for tag in _shown(self.labels, has_scans=False) if (self.labels / tag).is_dir()}
        known = self._names.copy()
        links = {(SCANS, file) for file in self.others() if has_volume_name(file) and self.differs((SCANS, file))}
        now = {tag: _shown(self.folder(tag), has_scans=tag == SCANS) for tag in tags | known.keys()}
        return links | {(tag, file) for tag, files in now.items() for file in files ^ set(known.get(tag, ()))}

    def differs(self, entry: Entry) -> bool:
        tag, file = entry
        return self._names.get(tag, {}).get(file) != self._name_now(entry)

    def update(self, entry: Entry) -> str:
        """Return the name of the scan that it belongs or belonged to, if any."""
        tag, file = entry
        known, now = self._names.setdefault(tag, {}), self._name_now(entry)
        before = known.pop(file, None)
        if now is not None:
            known[file] = now
        if name := before or now:
            files = self._files.pop(name, {})
            files[tag] = (*(each for each in files.get(tag, ()) if each != file), *[file] * bool(now))
            if files := {tag: each for tag, each in files.items() if each}:
                self._files[name] = files
        return name or ""

    def _name_now(self, entry: Entry) -> str | None:
        """None if nothing is there. A label may also be a DICOM segmentation, or a folder of structures."""
        tag, file = entry
        path = self.folder(tag) / file
        is_file = (has_volume_name(file) if tag == SCANS else own_extension(path)) and os.path.isfile(path)  # noqa: PTH113
        if is_file or (tag != SCANS and os.path.isdir(path)):  # noqa: PTH112
            return split_name(path)[0]
        return "" if os.path.lexists(path) else None


def has_volume_name(file: str) -> bool:
    return file.lower().endswith(READABLE)


def _shown(folder: Path, has_scans: bool) -> set[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return {file for file in os.listdir(folder) if not is_hidden(file, has_scans)}  # noqa: PTH208
    return set()
