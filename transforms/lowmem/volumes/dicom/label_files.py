"""Tell from the first tags of an RTSTRUCT or SEG file which structures it has, and which series they are drawn on."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue

from lowmem.utils.disk import file_version
from lowmem.volumes.dicom.headers import NO_IMAGE, inspect_file, is_segmentation, is_structure_set
from lowmem.volumes.dicom.sequences import long_sequence
from lowmem.volumes.names import extension_of

RTSTRUCT, SEG = "RTSTRUCT", "SEG"
_RT_SERIES = ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence")
_DCMJS_EQUIPMENT = {"Manufacturer": "Unspecified", "ManufacturerModelName": "Unspecified", "SoftwareVersions": "0"}


@dataclass(frozen=True)
class LabelFile:
    """This describes an RTSTRUCT or SEG file, without its contours or frames."""

    path: Path
    modality: str  # RTSTRUCT or SEG
    names: tuple[str, ...]  # of its structures
    uid: str  # its own SOPInstanceUID
    patient: str
    series_uids: frozenset[str]  # the series that it refers to
    frames_of_reference: frozenset[str]
    summary: str  # such as "RTSTRUCT Plan 1, 20240115, APPROVED"
    is_label_map: bool  # it has one value for each voxel, and not a mask for each structure
    is_automatic: bool  # all its structures are marked as made by a program
    is_ours: bool  # this package wrote it
    is_from_ohif: bool  # it is a SEG by OHIF's writer


def read_label_file(path: Path) -> LabelFile | None:
    """Describe an RTSTRUCT or SEG file, or return None for any other path. A damaged one is refused."""
    if extension_of(path) or not path.is_file() or inspect_file(path).reason != NO_IMAGE:
        return None
    return _read_label_file(path, file_version(path))


@functools.lru_cache(maxsize=64)
def _read_label_file(path: Path, version: tuple[int, ...]) -> LabelFile | None:
    if path.name.upper() == "DICOMDIR":
        return None
    with long_sequence(path) as file:
        header = file.header
        if is_segmentation(header):
            modality, structures, names = SEG, header.get("SegmentSequence"), segment_names(header)
        elif is_structure_set(header):
            modality, structures, names = RTSTRUCT, header.get("StructureSetROISequence"), roi_names(header)
        else:
            return None
        if structures is None:
            raise EOFError
        how = {text_of(item, "SegmentAlgorithmType") or text_of(item, "ROIGenerationAlgorithm") for item in structures}
        frames = [header, *_nested(header, _RT_SERIES[:1])]
        frame_uids = _texts(frames, "FrameOfReferenceUID") | _texts(structures, "ReferencedFrameOfReferenceUID")
        title = text_of(header, "StructureSetLabel") or text_of(header, "SeriesDescription")
        date = text_of(header, "StructureSetDate") or text_of(header, "ContentDate")
        return LabelFile(
            path,
            modality,
            tuple(names.values()),
            text_of(header, "SOPInstanceUID"),
            text_of(header, "PatientID"),
            _texts(_referenced_series(header), "SeriesInstanceUID"),
            frame_uids,
            ", ".join(filter(None, [f"{modality} {title}".strip(), date])),
            is_label_map=text_of(header, "SegmentationType") == "LABELMAP",
            is_automatic=how == {"AUTOMATIC"},
            is_ours=is_ours(header),
            is_from_ohif=modality == SEG and _is_from_ohif(header),
        )


def is_ours(header: Dataset) -> bool:
    """Return whether this package has written the file, which then holds a mask that nobody has corrected."""
    return "lowmem" in text_of(header, "ManufacturerModelName").lower()


def _is_from_ohif(header: Dataset) -> bool:
    """Return whether the file has the equipment that dcmjs, with which OHIF writes, states if it is given none.

    The file's meta information names dcmjs outright. But an archive may rewrite that, and a program that only
    anonymises with dcmjs leaves it on anybody's file.
    """
    return all(text_of(header, keyword) == value for keyword, value in _DCMJS_EQUIPMENT.items())


def referenced_instances(label: LabelFile) -> set[str]:
    """Return the UIDs of the images that the contours or frames lie on, or else of all that the file refers to."""
    outer, inner = "DerivationImageSequence", "SourceImageSequence"
    if label.modality == RTSTRUCT:
        outer, inner = "ContourSequence", "ContourImageSequence"
    with long_sequence(label.path) as file:
        images = (image for item in file for part in file.items(item, outer) for image in file.items(part, inner))
        if uids := {file.text(image, "ReferencedSOPInstanceUID") for image in images} - {""}:
            return uids
        listed = [
            image
            for owner in (file.header, *_referenced_series(file.header))
            for keyword in (inner, "ReferencedInstanceSequence")
            for image in owner.get(keyword) or ()
        ]
        return set(_texts(listed, "ReferencedSOPInstanceUID"))


def roi_names(header: Dataset) -> dict[int, str]:
    """Return the name of each ROI of a structure set, by its number."""
    items = header.get("StructureSetROISequence") or ()
    return {int(item.ROINumber): text_of(item, "ROIName") or f"ROI {item.ROINumber}" for item in items}


def segment_names(header: Dataset) -> dict[int, str]:
    """Return the name of each segment of a segmentation, by its number."""
    items = header.get("SegmentSequence") or ()
    return {int(item.SegmentNumber): text_of(item, "SegmentLabel") or f"Segment {item.SegmentNumber}" for item in items}


def text_of(item: Dataset, keyword: str) -> str:
    value: Any = item.get(keyword) or ""
    return ("\\".join(value) if isinstance(value, MultiValue) else str(value)).strip()  # A name may hold a backslash.


def _texts(items: Iterable[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(text_of(item, keyword) for item in items) - {""}


def _referenced_series(header: Dataset) -> list[Dataset]:
    if series := list(_nested(header, _RT_SERIES)):
        return series
    other_studies = ("StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence")
    return [*_nested(header, other_studies[1:]), *_nested(header, other_studies)]


def _nested(item: Dataset, keywords: tuple[str, ...]) -> Iterator[Dataset]:
    for inner in item.get(keywords[0]) or ():
        yield from _nested(inner, keywords[1:]) if keywords[1:] else [inner]
