"""Define a case, which is a scan with its label, and what a search for cases returns."""

import logging
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowmem.data.dataset_info import DatasetInfo
from lowmem.data.submissions import final_records, submitted_names
from lowmem.volumes.names import extension_of, scan_name
from lowmem.volumes.search import FoundScan
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)

_ANALYZE = (".hdr", ".hdr.gz")


@dataclass(frozen=True)
class Case:
    """A case names the files of one scan and its label."""

    name: str
    scan: Path
    label: Path  # a file, or a folder with a file for each structure
    names: Mapping[int, str] = field(default_factory=dict)  # each value's name; empty if the values are the model's
    fault: str = ""  # why the case cannot be used, if its folder or its header shows that
    folder_notes: tuple[str, ...] = field(default=(), compare=False, repr=False)  # warnings about files left out
    studies: Path | None = field(default=None, compare=False)  # the folder in which it can be submitted again
    record: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the source of `names`
    dataset: DatasetInfo | None = field(default=None, compare=False, repr=False)  # what its data set says of itself
    header: Volume | None = field(default=None, compare=False, repr=False)  # the scan's, set by `survey_cases`
    more_labels: tuple[Path, ...] = ()  # further RTSTRUCT or SEG files of the scan, whose structures are added
    # These are all its volumes, if it has several. A model with named channels chooses among them.
    candidates: tuple[FoundScan, ...] = field(default=(), compare=False, repr=False)
    is_undecided: bool = field(default=False, compare=False, repr=False)  # its fault is only that it has several scans
    channels: Mapping[str, Path] = field(default_factory=dict)  # each channel's path, if the caller has named them
    title: str = field(default="", compare=False)  # what a person would call it, if its name is only a UID

    @property
    def display_name(self) -> str:
        return self.title or self.name

    def as_submitted_now(self) -> "Case":
        """Return this very case, unless its label has been submitted again, perhaps in another format or renamed."""
        return self._with_record(final_records(self.studies)) if self.studies else self

    def _with_record(self, records: Mapping[str, Mapping[str, Any]]) -> "Case":
        record = records.get(scan_name(self.name))
        if not record or record == self.record:
            return self
        spelt = self.label.name[: -len(extension_of(self.label) or self.label.suffix)]
        for stem in (spelt, self.name, unicodedata.normalize("NFD", self.name)):
            if (label := self.label.parent / (stem + record.get("ext", ""))).is_file():
                return replace(self, label=label, names=submitted_names(record.get("info", {})), record=record)
        return self


@dataclass
class Found:
    """The search of one layout returns its cases, and notes on what it leaves out."""

    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def cases_with_notes(self) -> list[Case]:
        """Log the notes, and return the cases with the notes attached."""
        for note in self.notes:
            logger.warning("%s", note)
        shared = tuple(self.notes)
        return [replace(case, folder_notes=shared) for case in self.cases]


def preferred_files(paths: list[Path]) -> list[Path]:
    """Prefer a volume file to the DICOM or Analyze files of the same name, from which it was probably made."""
    return [path for path in paths if extension_of(path) not in ("", *_ANALYZE)] or paths
