"""Which of the files of one name is the scan, which are its labels, and what their record is."""

import time
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowmem.volumes.names import DETACHED, READABLE, extension_of
from lowmem_app.datastore.records import Record
from lowmem_app.utils.params import as_strict_json

FINAL = "final"
SEGMENTATION = ".seg.nrrd"
DICOM = ".dcm"


@dataclass(frozen=True)
class Scan:
    id: str  # spelt as its file is, which is how MONAI Label's own datastore finds that
    path: Path
    labels: dict[str, Path]  # by tag
    record: Record
    twins: tuple[Path, ...]  # of the same name, which are left out

    @property
    def info(self) -> dict[str, Any]:
        return self.record["image"]["info"]

    @property
    def extension(self) -> str:
        """Empty for a DICOM series."""
        return self.record["image"]["ext"]

    @property
    def is_one_file(self) -> bool:
        return self.extension.lower() not in ("", *DETACHED)

    @property
    def warnings(self) -> list[str]:
        advice = f"it has the same name as {self.path}, which is served. Rename or remove one of them."
        return [f"{twin} is left out: {advice}" for twin in self.twins]


def possible_ids(name: str, volumes: Iterable[Path]) -> list[str]:
    """Under which the scan may have been recorded."""
    return [*map(_stem, sorted(volumes, key=_preference)), name, unicodedata.normalize("NFD", name)]


def pair(
    name: str,
    volumes: Sequence[Path],
    series: Sequence[Path],
    labels: Mapping[str, Sequence[Path]],
    recorded: Mapping[str, Record],
) -> Scan:
    """`recorded` is by id, and its first counts. A file that has a record stays, whatever file of its name joins it."""
    candidates = {each: own_extension(each) for each in sorted(volumes, key=_preference)} | dict.fromkeys(
        series[:1], ""
    )
    image_id = next(iter(recorded), "")
    old: Record = recorded.get(image_id, {"image": None, "labels": {}})
    path = _recorded_among(candidates, image_id, old["image"])
    stem = _stem(path) if path in volumes else name
    image_id = image_id or (stem if stem == as_strict_json(stem) else name)
    theirs = set(map(_stem, volumes)) - {image_id, stem}  # a label that is spelt exactly as a twin is not this scan's
    paths, parts = {}, {}
    for tag, files in sorted(labels.items()):
        if own := {each: own_extension(each) for each in sorted(files, key=_preference) if _stem(each) not in theirs}:
            paths[tag] = _recorded_among(own, image_id, old["labels"].get(tag))
            parts[tag] = _part(old["labels"].get(tag), image_id, own[paths[tag]])
    record = {"image": _part(old["image"], image_id, candidates[path]), "labels": parts}
    return Scan(image_id, path, paths, record, tuple(each for each in (*candidates, *series[1:]) if each != path))


def own_extension(path: Path) -> str:
    """In the file's own letter case. A label that is a folder has none."""
    extension = extension_of(path) or DICOM * (path.suffix.lower() == DICOM)
    return path.name[len(path.name) - len(extension) :]


def _stem(path: Path) -> str:
    return path.name.removesuffix(own_extension(path))


def _preference(path: Path) -> tuple[int, str]:
    return (*READABLE, "").index(extension_of(path)), path.name


def _recorded_among(extensions: dict[Path, str], image_id: str, part: dict[str, Any] | None) -> Path:
    """Or else the first."""
    wanted = part["ext"] if part else None
    return min(extensions, key=lambda path: (extensions[path] != wanted, _stem(path) != image_id))


def _part(old: dict[str, Any] | None, image_id: str, extension: str) -> dict[str, Any]:
    """The record of one file."""
    if old and old["ext"].lower() == extension.lower():
        return old | {"ext": extension}
    return {"ext": extension, "info": {"ts": int(time.time()), "name": image_id + extension}}
