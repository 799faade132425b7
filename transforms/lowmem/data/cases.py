"""Find labelled scans in a MONAI Label studies folder, an nnU-Net or Decathlon data set, or a folder for each case."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowmem.data.dataset_info import DATASET_JSON, DatasetInfo, read_dataset_info
from lowmem.data.submissions import final_records, submitted_names
from lowmem.errors import LowmemError
from lowmem.utils.label_names import name_key
from lowmem.utils.text import list_text
from lowmem.volumes.channels import channel_files, joined_path
from lowmem.volumes.files import list_volumes
from lowmem.volumes.folders import Tree, left_out_messages
from lowmem.volumes.labels import is_anatomy
from lowmem.volumes.names import READABLE, extension_of, scan_name, split_name
from lowmem.volumes.search import FoundScan, find_scans
from lowmem.volumes.volume import Volume

logger = logging.getLogger(__name__)

_FINAL = "labels/final"
_LAYOUTS = (("images", "labels"), ("imagesTr", "labelsTr"))  # the second is nnU-Net's and the Decathlon's
_STRUCTURES = "segmentations"
_USUAL_SCAN_NAMES = ("ct", "mr", "mri", "image", "imaging", "scan")
_LABEL_NAME = r"((combined|all)[\W_]*)?(labels?|labelmap|segs?|segmentations?|masks?)"
_ANALYZE = (".hdr", ".hdr.gz")
_ByName = dict[str, list[Path]]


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


Cases = str | Path | Iterable[Case | Mapping[str, Any]]


@dataclass
class _Found:
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def cases_with_notes(self) -> list[Case]:
        """Log the notes, and return the cases with the notes attached."""
        for note in self.notes:
            logger.warning("%s", note)
        shared = tuple(self.notes)
        return [replace(case, folder_notes=shared) for case in self.cases]


def find_cases(folder: str | Path) -> list[Case]:
    """Return the labelled scans of a studies folder or a data set, with the names that Slicer or dataset.json gives.

    Files that are left out are named in the log.
    """
    folder = Path(folder)
    if (found := _search(folder)).cases:
        return found.cases_with_notes()
    raise LowmemError(
        f"Found no labelled scans in {folder}. It needs scans with labels of the same names in {_FINAL}; or "
        f"{', or '.join(' and '.join(layout) for layout in _LAYOUTS)}; or a folder for each case, with its scan and "
        f"{_STRUCTURES}/NAME.nii.gz. {' '.join(found.notes[:3])}".strip()
    )


def as_cases(cases: Cases) -> list[Case]:
    """Accept a folder, the result of `find_cases`, or MONAI's dictionaries with paths under "image" and "label"."""
    if isinstance(cases, str | Path):
        return find_cases(cases)
    items: list[Any] = list(cases)
    try:
        files = {n: (Path(it["image"]), Path(it["label"])) for n, it in enumerate(items) if not isinstance(it, Case)}
    except (KeyError, TypeError) as error:
        raise LowmemError(f"Each case needs paths under 'image' and 'label' ({error!r}). Or give a folder.") from error
    counts = Counter(split_name(scan)[0] for scan, _ in files.values())
    for n, (scan, label) in files.items():  # the path tells CASE1/ct.nii.gz from CASE2/ct.nii.gz
        name = split_name(scan)[0]
        items[n] = Case(name if counts[name] == 1 else scan_name(scan.as_posix()), scan, label)
    return items


def labelled_cases(folder: Path) -> list[Case]:
    """Return what `find_cases` does, or an empty list where it would refuse the folder."""
    return found.cases_with_notes() if (found := _search(folder)).cases else []


def pair_with_labels(scans: Mapping[str, list[Path]], label_dir: Path, studies: Path | None) -> list[Case]:
    """Pair `scans`, given by name, with the labels in `label_dir`. The datastore in `studies` has their records."""
    labels, notes = _labels_in(label_dir)
    found = _pair({scan_name(name): paths for name, paths in scans.items()}, labels, studies)
    return _Found(found.cases, found.notes + notes).cases_with_notes()


def dataset_notes(cases: Iterable[Case], labels: Mapping[str, int]) -> list[str]:
    """Warn where a model with these `labels` reads the cases' values otherwise than their data sets name them."""
    return [note for dataset in datasets_of(cases) for note in dataset.notes_for(labels)]


def datasets_of(cases: Iterable[Case]) -> list[DatasetInfo]:
    return list(dict.fromkeys(case.dataset for case in cases if case.dataset))


def _search(folder: Path) -> _Found:
    """Return the cases of the first layout that has any, or else no cases and the notes of every layout."""
    if not folder.is_dir():
        return _Found()
    notes = []
    for layout in (_search_studies, _search_dataset, _search_case_folders):
        if (found := layout(folder)).cases:
            return found
        notes += found.notes
    return _Found([], notes)


def _search_studies(folder: Path) -> _Found:
    """Search a MONAI Label studies folder. Scans without a label are normal here, and so are other files."""
    if not (folder / _FINAL).is_dir():
        return _Found()
    scans, left_out = _scans_in(folder, [path for path in folder.iterdir() if path.name != "labels"])
    labels, notes = _labels_in(folder / _FINAL)
    found = _pair(scans, labels, folder)
    return _Found(found.cases, found.notes + notes + (left_out if len(found.cases) < len(labels) else []))


def _search_dataset(folder: Path) -> _Found:
    """Search a data set with a folder of scans and one of labels. `folder` may also be one of those, like imagesTs."""
    pairs = [(folder / scans, folder / labels) for scans, labels in _LAYOUTS]
    for path in dict.fromkeys((folder.absolute(), folder.resolve())):  # dataset.json lies beside a link, not its target
        if path.name.startswith("images"):
            pairs.append((path, _labels_beside(path)))
    notes = []
    for scan_dir, label_dir in pairs:
        if scan_dir.is_dir() and label_dir.is_dir():
            if (found := _pair_dataset(scan_dir, label_dir)).cases:
                _log_other_parts(folder, scan_dir)
                return found
            notes += found.notes
    return _Found([], list(dict.fromkeys(notes)))


def _labels_beside(scan_dir: Path) -> Path:
    return scan_dir.with_name(scan_dir.name.replace("images", "labels", 1))


def _log_other_parts(folder: Path, used: Path) -> None:
    """Log the data set's other folders of scans, such as imagesTs, or the imagesVa of AMOS."""
    for other in sorted(folder.glob("images*")):
        if other != used and other.is_dir() and any(other.glob("[!.]*")):
            how = " Name that folder to use it." if _labels_beside(other).is_dir() else ""
            logger.info("%s is another part of the data set, and is not used.%s", other, how)


def _pair_dataset(scan_dir: Path, label_dir: Path) -> _Found:
    """Pair the scans with the labels, joining nnU-Net's channel files and reading the dataset.json beside them."""
    (scans, notes), (labels, about_labels) = _scans_in(scan_dir), _labels_in(label_dir)
    all_scans, channels = {path for paths in scans.values() for path in paths}, _find_channels(scans, labels)
    info = None
    if (path := scan_dir.parent / DATASET_JSON).is_file():
        try:
            info = read_dataset_info(path)
        except LowmemError as error:
            if channels:  # it is an nnU-Net data set, whose labels may hold voxels that must be ignored
                raise
            notes.append(f"{error} The labels' values are taken to be those that the model declares.")
    ending = info.file_ending if info else ""
    if ending and not labels and not ending.endswith(READABLE):
        raise LowmemError(f"{path} has the file_ending {ending}. Only {', '.join(READABLE)} can be read.")

    faults, used = {}, set()
    for name, by_number in channels.items():
        files = {number: _with_ending(paths, ending) for number, paths in sorted(by_number.items())}
        used |= {path for paths in files.values() for path in paths}
        scan, faults[name] = _joined_channels(name, files, len(info.channels) if info else 0)
        scans[name] = [scan]
    found = _pair(scans, labels, None, ending)
    used |= {case.scan for case in found.cases}
    unused = left_out_messages(("a scan without a label", path) for path in sorted(all_scans - used))
    cases = [replace(case, fault=faults.get(case.name) or case.fault, dataset=info) for case in found.cases]
    return _Found(cases, [*found.notes, *unused, *notes, *about_labels])


def _find_channels(scans: _ByName, labels: Collection[str]) -> dict[str, dict[int, list[Path]]]:
    """Return the files CASE_0000, CASE_0001 and so on, by number, for each label CASE.

    Names such as CASE_0001 may also be those of cases. Then the reading that gives more labels a scan is taken.
    """
    are_channels = sum(f"{name}_0000" in scans for name in labels) > sum(name in scans for name in labels)
    channels: dict[str, dict[int, list[Path]]] = {}
    for name, paths in scans.items():
        match = re.fullmatch(r"(.+)_(\d{4})", name) if all(map(extension_of, paths)) else None
        if match and match[1] in labels and (are_channels or (name not in labels and match[1] not in scans)):
            channels.setdefault(match[1], {})[int(match[2])] = paths
    return channels


def _joined_channels(name: str, files: Mapping[int, list[Path]], stated: int) -> tuple[Path, str]:
    """Return the path that opens `files` as one scan, and a fault unless they are the `stated` number of channels."""
    paths = [path for each in files.values() for path in each]
    first, count = paths[0], stated or max(files) + 1
    joined, extension = joined_path(first), first.name[-len(extension_of(first)) :]
    if missing := [f"{name}_{number:04d}{extension}" for number in range(count) if number not in files]:
        lack = f"{first.parent} lacks {list_text(missing)}."
        return first, f"{lack} Each case needs a file for each of {count} channel(s)."
    if len(files) > count:
        return first, f"{files[max(files)][0]} is past the {count} channel(s) that {DATASET_JSON} names."
    if channel_files(joined) != paths:
        return first, f"{list_text(list(map(str, paths)))} must be one file for each channel, with one extension."
    return first if count == 1 else joined, ""


def _search_case_folders(folder: Path) -> _Found:
    """Search for CASE/ct.nii.gz with CASE/segmentations/NAME.nii.gz. `folder` may itself be one such case."""
    children = [folder] if (folder / _STRUCTURES).is_dir() else sorted(folder.glob("[!.]*"))
    homes = [path for path in children if _is_folder(path / _STRUCTURES)]
    if not homes:
        return _Found()
    left_out = [(f"a folder without {_STRUCTURES}", path) for path in sorted({*children} - {*homes}) if path.is_dir()]
    left_out += [("a scan without a label", path) for path in children if extension_of(path) and not path.is_dir()]
    found, structures = _Found(), dict[str, str]()
    for home in homes:
        name, tree = scan_name(home.name or home.resolve().name), Tree.of(home / _STRUCTURES)
        files = list_volumes(home / _STRUCTURES)
        others = [*(path for paths in tree.others.values() for path in paths), *sorted({*tree.volumes} - {*files})]
        left_out += [("a file that is no structure's mask", path) for path in others]
        scans = find_scans(home, [path for path in home.iterdir() if path.name != _STRUCTURES])
        if not files:
            left_out.append(("a case without a label", home))
        elif all(_is_label(scan) for scan in scans.scans):
            found.notes += [f"{home} is left out: it has labels, but no scan.", *scans.left_out]
        else:
            likely = _likeliest_scans({scan.path: scan.name for scan in scans.scans if not _is_label(scan)}, name)
            left_out += [("a second volume of a case", scan.path) for scan in scans.scans if scan.path not in likely]
            fault = f"{home} has several scans: {list_text([path.name for path in likely])}. Move all but one away."
            found.cases.append(Case(name, likely[0], home / _STRUCTURES, fault=fault if len(likely) > 1 else ""))
            structures |= {name_key(stem): stem for stem, _ in map(split_name, files) if is_anatomy(stem)}
    names = dict(enumerate((structures[key] for key in sorted(structures)), start=1))
    info = DatasetInfo(folder, names, has_values=False)
    return _Found([replace(case, dataset=info) for case in found.cases], found.notes + left_out_messages(left_out))


def _is_label(found: FoundScan) -> bool:
    """Return True if the name is clearly a label's. Some data sets publish their labels apart from the scans."""
    return extension_of(found.path).startswith(".seg.") or bool(re.fullmatch(_LABEL_NAME, found.name.lower()))


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except PermissionError:  # such as in lost+found
        return False


def _likeliest_scans(names: Mapping[Path, str], case: str) -> list[Path]:
    """Return the likeliest scans among a case's volumes. Another may be a combined label, or the scan's source."""
    scans = [path for path, name in names.items() if not re.search("label|seg|mask", name.lower())] or list(names)
    return _preferred([path for path in scans if names[path].lower() in (*_USUAL_SCAN_NAMES, case.lower())] or scans)


def _pair(scans: _ByName, labels: _ByName, studies: Path | None, ending: str = "") -> _Found:
    found, records = _Found(), final_records(studies) if studies else {}
    for name, label_files in labels.items():
        if name not in scans:
            found.notes.append(f"{label_files[0]} is left out: there is no scan of that name.")
            continue
        # A segmentation beside its scan is no second scan.
        files = [scan for scan in scans[name] if extension_of(scan) != ".seg.nrrd"] or scans[name]
        files, likely = (_preferred(_with_ending(paths, ending)) for paths in (files, label_files))
        case = Case(name, files[0], likely[0], studies=studies)._with_record(records)
        if twins := next((each for each in (files, [] if case.record else likely) if len(each) > 1), None):
            case = replace(case, fault=f"{twins[0]} and {twins[1]} have the same name. Move one of them away.")
        else:
            unused = [path for path in label_files if path != case.label]
            found.notes += [f"{path} is left out: its scan's label is {case.label.name}." for path in unused]
        found.cases.append(case)
    return found


def _with_ending(paths: list[Path], ending: str) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(ending)] or paths


def _preferred(paths: list[Path]) -> list[Path]:
    """Prefer a volume file to the DICOM or Analyze files of the same name, from which it was probably made."""
    return [path for path in paths if extension_of(path) not in ("", *_ANALYZE)] or paths


def _scans_in(folder: Path, entries: Sequence[Path] | None = None) -> tuple[_ByName, list[str]]:
    """Return the scans by name, and notes on the rest. A subfolder's only series also goes by the subfolder's name."""
    findings = find_scans(folder, entries)
    scans: _ByName = {}
    for scan in findings.scans:
        scans.setdefault(scan.name, []).append(scan.path)
    steps = {scan.path: scan.path.relative_to(folder).parts for scan in findings.scans}
    tops = {path: parts[0] for path, parts in steps.items() if len(parts) > 1}
    counts = Counter(tops.values())
    return {scan_name(top): [path] for path, top in tops.items() if counts[top] == 1} | scans, findings.left_out


def _labels_in(folder: Path) -> tuple[_ByName, list[str]]:
    """Return the labels by name, and notes on the rest. A label is a volume, a DICOM SEG, or a folder of masks."""
    tree = Tree.of(folder) if folder.is_dir() else Tree()
    others = [path for paths in tree.others.values() for path in paths]
    found = {path if path.parent == folder else path.parent for path in tree.volumes if folder in path.parents[:2]}
    found |= {path for path in others if path.parent == folder and path.suffix.lower() == ".dcm"}
    labels: _ByName = {}
    for path in sorted(found):
        labels.setdefault(scan_name(path.name) if path.is_dir() else split_name(path)[0], []).append(path)
    rest = [path for path in others if path not in found]
    rest += [path for path in tree.volumes if path not in found and path.parent not in found]
    return labels, left_out_messages(("a file that is no label", path) for path in rest)
