"""Decide which of the files that share a name is the scan and which are its labels, and make their record."""

import time
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowmem.volumes.names import DETACHED, READABLE, extension_of
from lowmem_app.datastore.records import Record
from lowmem_app.utils.params import as_strict_json

FINAL = "final"  # the tag of a submitted label
SEGMENTATION = ".seg.nrrd"
DICOM = ".dcm"


@dataclass(frozen=True)
class Scan:
    """A scan of the studies folder has its path, its labels and its record here. A change makes a new object."""

    id: str  # spelt as in its file's name, since MONAI Label's own datastore finds the file by it
    path: Path
    labels: dict[str, Path]  # by tag
    record: Record
    namesakes: tuple[Path, ...]  # other scans of the same name, which are left out

    @property
    def info(self) -> dict[str, Any]:
        return self.record["image"]["info"]

    @property
    def extension(self) -> str:
        """The extension is spelt as in the file's name, and is empty for a DICOM series."""
        return self.record["image"]["ext"]

    @property
    def is_one_file(self) -> bool:
        return self.extension.lower() not in ("", *DETACHED)

    @property
    def warnings(self) -> list[str]:
        advice = f"it has the same name as {self.path}, which is served. Rename or remove one of them."
        return [f"{namesake} is left out: {advice}" for namesake in self.namesakes]


def possible_ids(name: str, volumes: Iterable[Path]) -> list[str]:
    """Return the ids under which the scan may have been recorded, the likeliest first."""
    return [*map(_stem, _extensions(volumes)), name, unicodedata.normalize("NFD", name)]


def pair(
    name: str, volumes: list[Path], series: list[Path], labels: Mapping[str, list[Path]], recorded: Mapping[str, Record]
) -> Scan:
    """Choose the scan among the `volumes` and DICOM `series` of one name, and one of the `labels` for each tag.

    The first of the `recorded` ids counts. A file that has a record stays, whatever file of its name joins it.
    """
    candidates = _extensions(volumes) | dict.fromkeys(series[:1], "")
    image_id = next(iter(recorded), "")
    old: Record = recorded.get(image_id, {"image": None, "labels": {}})
    path = _recorded_or_first(candidates, image_id, old["image"])
    stem = _stem(path) if path in volumes else name
    image_id = image_id or (stem if stem == as_strict_json(stem) else name)
    other_stems = set(map(_stem, volumes)) - {image_id, stem}  # a label that is spelt as a namesake belongs to that
    paths, label_records = {}, {}
    for tag, files in sorted(labels.items()):
        if extensions := _extensions(each for each in files if _stem(each) not in other_stems):
            paths[tag] = _recorded_or_first(extensions, image_id, old["labels"].get(tag))
            label_records[tag] = _file_record(old["labels"].get(tag), image_id, extensions[paths[tag]])
    record = {"image": _file_record(old["image"], image_id, candidates[path]), "labels": label_records}
    return Scan(image_id, path, paths, record, tuple(each for each in (*candidates, *series[1:]) if each != path))


def spelt_extension(path: Path) -> str:
    """Return a file's extension in its own letter case. A label that is a folder has none."""
    extension = extension_of(path) or (DICOM if path.suffix.lower() == DICOM else "")
    return path.name[len(path.name) - len(extension) :]


def _stem(path: Path) -> str:
    return path.name.removesuffix(spelt_extension(path))


def _extensions(paths: Iterable[Path]) -> dict[Path, str]:
    """Map the paths to their extensions, with the preferred format first."""
    ordered = sorted(paths, key=lambda path: ((*READABLE, "").index(extension_of(path)), path.name))
    return {path: spelt_extension(path) for path in ordered}


def _recorded_or_first(extensions: dict[Path, str], image_id: str, file_record: dict[str, Any] | None) -> Path:
    wanted = file_record["ext"] if file_record else None
    return min(extensions, key=lambda path: (extensions[path] != wanted, _stem(path) != image_id))


def _file_record(old: dict[str, Any] | None, image_id: str, extension: str) -> dict[str, Any]:
    """Return the record of one file, which keeps its `old` info unless the format has changed."""
    if old and old["ext"].lower() == extension.lower():
        return old | {"ext": extension}
    return {"ext": extension, "info": {"ts": int(time.time()), "name": image_id + extension}}
