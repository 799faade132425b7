"""Write a binary DICOM segmentation. highdicom describes it, and the frames are streamed in after that."""

import functools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from lowmem.dicom_output.codes import code, code_item
from lowmem.dicom_output.description import (
    SOFTWARE,
    Structure,
    finish,
    long_string,
    new_series,
    renaming_notes,
    structures_named,
)
from lowmem.dicom_output.encoding import LONGEST_VALUE, Encoder, copying_faults, dataset, decimals, item, write_file
from lowmem.dicom_output.source import ReferencedSeries
from lowmem.errors import LowmemError
from lowmem.postprocessing.structures import StructureMasks
from lowmem.utils.atomic import atomic_write
from lowmem.utils.progress import with_progress

# highdicom demands these of a scan, and refuses what anonymisers put there. So it gets blanks, which `finish` fills.
_DEMANDED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def write_seg(
    path: Path,
    source: ReferencedSeries,
    masks: StructureMasks,
    names: Sequence[str],
    algorithm: str,
    *,
    submitted_in: str = "",
    replaces: Mapping[str, str] | None = None,
) -> list[str]:
    """Write the masks atomically, and return notes for the user. Structure number n is `names[n - 1]`.

    `algorithm` is the model's name. A label that a person has `submitted_in` some program may have none. It `replaces`
    earlier labels, which are given as the study's UID by each series' UID.
    Peak memory is one structure's part of a slab, and a few numbers for each frame.
    """
    structures = structures_named(names)
    planes = {structure.number: masks.planes_with(structure.number) for structure in structures}
    # Readers take the grid from the frames, and a file needs one. So both ends of the scan get a frame, if only empty.
    ends = {0, masks.shape[2] - 1}.difference(*planes.values())
    first = next((number for number in planes if planes[number]), 1)
    planes[first] = sorted({*planes[first], *ends})
    count = sum(map(len, planes.values()))
    if (length := -(-count * masks.shape[0] * masks.shape[1] // 16) * 2) > LONGEST_VALUE:
        raise LowmemError(
            f"{path} would have {count:,} frames, which is more than the 4 GiB of pixels that DICOM allows. "
            "Keep fewer structures, or write the mask in another format."
        )
    with copying_faults(), atomic_write(path) as file:
        header = _header(source, structures, algorithm or submitted_in)
        if submitted_in:
            _mark_as_label(header, submitted_in, replaces or {}, is_drawn=not algorithm)
        header.NumberOfFrames, (header.Columns, header.Rows) = count, masks.shape[:2]
        header.SegmentsOverlap = "YES" if masks.any_overlap() else "NO"
        encoder = Encoder.of(header)
        frames = with_progress(_frames(masks, planes), count, "Writing the frames")
        groups = encoder.sequence("PerFrameFunctionalGroupsSequence", _frame_groups(encoder, source, planes))
        write_file(
            file, header, {"PerFrameFunctionalGroupsSequence": groups, "PixelData": _pixels(encoder, frames, length)}
        )
    return [*renaming_notes(structures), *_grid_notes(path, source)]


def _header(source: ReferencedSeries, structures: Sequence[Structure], algorithm: str) -> Dataset:
    """Return all tags but those of the frames. highdicom wants whole arrays, so it is shown a scan of one voxel."""
    from highdicom.seg import Segmentation

    first, scan = source.slices[0], source.header
    axes = np.reshape(first.axes, (2, 3))
    spacing = np.linalg.norm(axes, axis=1)
    (distance,) = decimals([round(float(source.voxel_to_lps[:3, 2] @ first.normal), 6)])
    one_voxel = dataset(
        **dict.fromkeys(_DEMANDED),
        **{keyword: scan.get(keyword) for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        SOPClassUID=uid.CTImageStorage,
        SOPInstanceUID=first.instance_uid,
        Rows=1,
        Columns=1,
        ImagePositionPatient=[0, 0, 0],
        ImageOrientationPatient=decimals((axes / spacing[:, None]).ravel().round(12)),
        PixelSpacing=decimals(spacing[::-1].round(7)),
        SliceThickness=distance,  # Some readers take this for the distance, so it is not the scan's.
        SpacingBetweenSlices=distance,
    )
    header = Segmentation(
        [one_voxel],
        np.ones((1, 1, 1), np.uint8),
        "BINARY",
        list(_segments(structures, long_string(algorithm))),
        content_label="AUTOMATIC",
        content_description="Not reviewed by a person",
        **new_series(algorithm),
    )
    files = {frame.instance_uid: frame for frame in source.slices}.values()
    header.ReferencedSeriesSequence[0].ReferencedInstanceSequence = [source.reference(each, True) for each in files]
    del header.SourceImageSequence  # Each frame names its own.
    if scan.get("LossyImageCompression") == "01":
        header.update(dataset(**{keyword: scan.get(keyword) for keyword in scan.dir("LossyImageCompression")}))
    finish(header, source)
    return header


def _mark_as_label(header: Dataset, program: str, replaces: Mapping[str, str], is_drawn: bool) -> None:
    """Say that a person stands for the segments. Train tells a model's own mask by its ManufacturerModelName."""
    header.ManufacturerModelName = long_string(program)
    header.SeriesDescription = long_string(f"Label submitted in {program}")
    header.ContentLabel = "SUBMITTED"
    header.ContentDescription = "Drawn or reviewed by a person" if is_drawn else "Accepted unchanged by a person"
    for segment in header.SegmentSequence if is_drawn else ():
        segment.SegmentAlgorithmType = "SEMIAUTOMATIC"  # Nothing tells how much of it a model has drawn.
        (algorithm,) = segment.SegmentationAlgorithmIdentificationSequence
        algorithm.AlgorithmFamilyCodeSequence = [code_item("DCM.ManualProcessing")]
    if replaces:
        header.RelatedSeriesSequence = [
            dataset(StudyInstanceUID=study, SeriesInstanceUID=series, PurposeOfReferenceCodeSequence=[])
            for series, study in replaces.items()
        ]


def _segments(structures: Sequence[Structure], algorithm: str) -> Iterator[Any]:
    from highdicom import AlgorithmIdentificationSequence
    from highdicom.color import CIELabColor
    from highdicom.seg import SegmentDescription
    from skimage.color import rgb2lab

    family = code("DCM.ArtificialIntelligence")
    made_by = AlgorithmIdentificationSequence(algorithm, family, version(SOFTWARE), SOFTWARE)
    for structure in structures:
        codes = structure.codes
        segment: Any = SegmentDescription(
            structure.number, structure.label, code(codes.category), code(codes.type), "AUTOMATIC", made_by
        )
        segment.SegmentedPropertyTypeCodeSequence = [codes.type_item()]
        if codes.region:
            segment.AnatomicRegionSequence = [codes.region_item()]
        if structure.description:
            segment.SegmentDescription = structure.description
        segment.RecommendedDisplayCIELabValue = list(CIELabColor(*rgb2lab(np.array(structure.colour) / 255)).value)
        yield segment


def _frame_groups(encoder: Encoder, source: ReferencedSeries, planes: dict[int, list[int]]) -> Iterator[bytes]:
    """Yield the functional groups of each frame. pydicom takes a millisecond for one, so each part is encoded once."""
    ranks = {plane: rank for rank, plane in enumerate(sorted(set().union(*planes.values())), start=1)}
    derivation = encoder.tags(dataset(DerivationCodeSequence=[code_item("cid7203.Segmentation")]))
    purpose = [code_item("DCM.SourceImageForImageProcessingOperation")]

    def one_item(keyword: str, tags: bytes) -> bytes:
        return encoder.value(keyword, item(tags))

    @functools.cache
    def of_plane(plane: int) -> tuple[bytes, bytes]:
        images = [source.reference(frame) for frame in source.slices_behind(plane)]
        for image in images:
            image.PurposeOfReferenceCodeSequence = purpose
            image.SpatialLocationsPreserved = "YES" if len(images) == 1 else "NO"
        position = encoder.value("ImagePositionPatient", "\\".join(decimals(source.position(plane))).encode())
        sources = encoder.tags(dataset(SourceImageSequence=images))
        return one_item("DerivationImageSequence", sources + derivation), one_item("PlanePositionSequence", position)

    for number, own in planes.items():
        reference = encoder.value("ReferencedSegmentNumber", struct.pack("<H", number))
        segment = one_item("SegmentIdentificationSequence", reference)
        for plane in own:
            sources, position = of_plane(plane)
            indices = encoder.value("DimensionIndexValues", struct.pack("<II", number, ranks[plane]))
            yield sources + one_item("FrameContentSequence", indices) + position + segment


def _frames(masks: StructureMasks, planes: dict[int, list[int]]) -> Iterator[np.ndarray]:
    """Yield each frame as (rows, columns) zeros and ones."""
    for number, own in planes.items():
        for corner, inside in masks.planes(number, own):
            frame = np.zeros(masks.shape[1::-1], np.uint8)
            frame[corner[1] :, corner[0] :][: inside.shape[1], : inside.shape[0]] = inside.T
            yield frame


def _pixels(encoder: Encoder, frames: Iterable[np.ndarray], length: int) -> Iterator[bytes]:
    """Yield PixelData of `length` bytes. A frame starts at the bit after the last one's, which may be within a byte."""
    yield encoder.start("PixelData", length)
    rest = np.zeros(0, np.uint8)
    for frame in frames:
        bits = np.concatenate([rest, frame.ravel()]) if len(rest) else frame.ravel()
        whole_bytes = len(bits) // 8
        yield np.packbits(bits[: 8 * whole_bytes], bitorder="little").tobytes()
        rest, length = bits[8 * whole_bytes :], length - whole_bytes
    yield np.packbits(rest, bitorder="little").tobytes().ljust(length, b"\0")


def _grid_notes(path: Path, source: ReferencedSeries) -> Iterator[str]:
    if source.is_interpolated:
        yield (
            f"The scan's slices are unevenly spaced, so some frames of {path.name} lie between them, on the mask's "
            "grid. A viewer that cannot resample may not show it. An RTSTRUCT lies on the slices themselves."
        )
