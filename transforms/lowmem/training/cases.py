"""Labelled scans, as files."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.training.submissions import final_record, submitted_names
from lowmem.volumes.files import list_volumes, split_name

logger = logging.getLogger(__name__)

# (scans, labels): a MONAI Label studies folder, the plain layout, and the Decathlon's.
_STUDIES = (".", "labels/final")
_LAYOUTS = (_STUDIES, ("images", "labels"), ("imagesTr", "labelsTr"))


@dataclass(frozen=True)
class Case:
    name: str
    scan: Path
    label: Path
    names: Mapping[int, str] = field(default_factory=dict)  # of the label's values; empty for the model's own
    fault: str = ""  # why it cannot be used, if its folder shows that
    notes: tuple[str, ...] = ()
    studies: Path | None = field(default=None, compare=False)  # where it can be submitted again
    record: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # that `names` are from

    def as_submitted_now(self) -> "Case":
        """Itself, unless it has been submitted again, perhaps in another format or with other names."""
        record = final_record(self.studies, self.name) if self.studies else {}
        if not record or record == self.record:
            return self
        label = self.label.with_name(self.name + record.get("ext", ""))
        names = submitted_names(record.get("info", {}))
        return replace(self, label=label, names=names, record=record) if label.is_file() else self


def find_cases(folder: str | Path) -> list[Case]:
    """The scans in `folder` that have a label of the same name, with the segment names that Slicer submitted."""
    folder = Path(folder)
    if cases := labelled_cases(folder):
        return cases
    expected = "; or ".join(f"in {folder / scans} with labels in {folder / labels}" for scans, labels in _LAYOUTS)
    raise LowmemError(f"Found no labelled scans. Put NIfTI or NRRD files of equal names {expected}.")


def labelled_cases(folder: Path) -> list[Case]:
    """As `find_cases`, but there may be none."""
    for layout in _LAYOUTS:
        scan_dir, label_dir = (folder / name for name in layout)
        if not (scan_dir.is_dir() and label_dir.is_dir()):
            continue
        scans, cases = _by_name(scan_dir), []
        for name, labels in _by_name(label_dir).items():
            if name in scans:
                cases.append(_case(name, scans[name], labels, folder if layout == _STUDIES else None))
            else:
                logger.warning("%s is left out: %s has no scan of that name.", labels[0], scan_dir)
        if cases:
            return cases
    return []


def _case(name: str, scans: list[Path], labels: list[Path], studies: Path | None) -> Case:
    # A folder of DICOM slices beside the file that was made of them is no second scan.
    scans = [scan for scan in scans if not scan.is_dir()] or scans
    case = Case(name, scans[0], labels[0], studies=studies).as_submitted_now()
    if twins := next((files for files in (scans, [] if case.record else labels) if len(files) > 1), None):
        return replace(case, fault=f"{twins[0]} and {twins[1]} have the same name. Move one of them away.")
    unused = (label for label in labels if label != case.label)
    return replace(
        case, notes=tuple(f"{label} is not used: the scan's label is {case.label.name}." for label in unused)
    )


def _by_name(folder: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in list_volumes(folder):
        files.setdefault(split_name(path)[0], []).append(path)
    return files
