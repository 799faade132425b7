"""Labelled scans, as files."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.volumes.files import list_volumes, open_volume, split_name
from lowmem.volumes.geometry import Geometry

logger = logging.getLogger(__name__)

# (scans, labels): a MONAI Label studies folder, the plain layout, and the Decathlon's.
_LAYOUTS = ((".", "labels/final"), ("images", "labels"), ("imagesTr", "labelsTr"))


@dataclass(frozen=True)
class Case:
    name: str
    scan: Path
    label: Path
    names: Mapping[int, str] = field(default_factory=dict)  # of the label's values; empty for the model's own


def submitted_names(info: Mapping[str, Any]) -> dict[int, str]:
    """What a datastore's record of a label says of its values.

    Slicer numbers segments by their position in `label_info`. Its `idx` also counts segments that it left out.
    """
    segments = info.get("label_info") or []
    return {value: str(segment.get("name", "")) for value, segment in enumerate(segments, start=1)}


def readable_scans(cases: Iterable[Case]) -> list[Geometry]:
    """The headers, for planning. A scan without one is reported when it is cached, unless no scan has one."""
    geometries, reason = [], "Submit a label first."
    for case in cases:
        try:
            geometries.append(open_volume(case.scan).geometry)
        except LowmemError as error:
            reason = str(error)
    if not geometries:
        raise LowmemError(f"There is no usable labelled scan. {reason}")
    return geometries


def find_cases(folder: str | Path) -> list[Case]:
    """The scans in `folder` that have a label of the same name, with the segment names that Slicer submitted."""
    folder = Path(folder)
    if cases := labelled_cases(folder):
        return cases
    expected = "; or ".join(f"in {folder / scans} with labels in {folder / labels}" for scans, labels in _LAYOUTS)
    raise LowmemError(f"Found no labelled scans. Put NIfTI or NRRD files of equal names {expected}.")


def labelled_cases(folder: Path) -> list[Case]:
    """As `find_cases`, but there may be none."""
    records = _datastore_records(folder)
    for scans_name, labels_name in _LAYOUTS:
        scan_dir, label_dir = folder / scans_name, folder / labels_name
        if not (scan_dir.is_dir() and label_dir.is_dir()):
            continue
        scans, cases = _by_name(scan_dir), []
        for name, labels in _by_name(label_dir).items():
            if name not in scans:
                logger.warning("%s is left out: %s has no scan of that name.", labels[0], scan_dir)
                continue
            record = records.get(name, {}).get("labels", {}).get("final", {})
            # A label that is submitted again in another format leaves the old file beside it.
            current = [label for label in labels if label.name == name + record.get("ext", "")]
            names = submitted_names(record.get("info", {})) if current else {}
            cases.append(Case(name, _only(scans[name]), _only(current or labels), names))
        if cases:
            return cases
    return []


def _by_name(folder: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in list_volumes(folder):
        files.setdefault(split_name(path)[0], []).append(path)
    return files


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise LowmemError(f"{paths[0]} and {paths[1]} have the same name. Move one of them away.")
    return paths[0]


def _datastore_records(folder: Path) -> dict[str, Any]:
    path = folder / "datastore_v2.json"
    try:
        return json.loads(path.read_bytes())["objects"] if path.is_file() else {}
    except (ValueError, KeyError) as error:
        raise LowmemError(f"{path}, which names the submitted segments, is damaged ({error}).") from error
