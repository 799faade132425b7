"""A folder with one DICOM series, a file for each slice. Headers are read by pydicom, and pixels by SimpleITK."""

import warnings
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydicom

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import LPS_TO_RAS, Geometry
from lowmem.volumes.volume import Volume, shape_and_channels

T = TypeVar("T")
_ADVICE = "Load the series in Slicer's DICOM module, and save it as a .nrrd or .nii.gz file."
# How far a slice may lie from an even grid, in slices: silently, and at all. Positions are often rounded.
_EVEN, NEARLY_EVEN = 0.02, 0.1


@dataclass(frozen=True)
class _Slice:
    path: Path
    series: str
    description: str
    size: tuple[int, int]  # columns and rows
    axes: np.ndarray
    position: np.ndarray
    thickness: float
    holds_integers: bool


@dataclass(frozen=True)
class _Series:
    files: tuple[Path, ...]
    is_compressed = False

    def check_holds(self, nbytes: int) -> None:
        """Each file's length is checked with its header."""

    def planes(self, count: int, values: int, dtype: np.dtype) -> Generator[np.ndarray, None, None]:
        import SimpleITK as sitk  # a large library, which only DICOM needs

        for path in self.files:
            try:  # this decodes every transfer syntax, and applies each slice's own slope and intercept
                plane = sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO")).reshape(values)
            except (RuntimeError, ValueError) as error:
                raise LowmemError(f"{path} is damaged: its pixels cannot be decoded. Copy the series again.") from error
            yield plane


def _is_dicom(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" and path.name != "DICOMDIR"


def holds_series(folder: Path) -> bool:
    return folder.is_dir() and any(map(_is_dicom, folder.iterdir()))


def read_header(folder: Path) -> Volume:
    slices = [found for path in sorted(folder.iterdir()) if _is_dicom(path) and (found := parsed(path, _describe))]
    if not slices:
        raise LowmemError(f"{folder} holds no DICOM images. Give the folder of one series, or a NIfTI or NRRD file.")
    counts = Counter((each.series, each.description) for each in slices)
    if len({series for series, _ in counts}) > 1:
        listed = ", ".join(f"{description or series} ({n} files)" for (series, description), n in counts.items())
        raise LowmemError(f"{folder} holds several DICOM series: {listed}. Give each a folder of its own.")
    first = slices[0]
    for each in slices:
        if each.size != first.size or not np.abs(each.axes - first.axes).max() < 1e-3 * np.abs(first.axes).max():
            raise LowmemError(f"{each.path} and {first.path.name} differ in size, spacing or orientation. {_ADVICE}")

    shape, _ = shape_and_channels(folder, (*first.size, len(slices)))
    normal = np.cross(*first.axes)
    slices.sort(key=lambda each: each.position @ normal)
    notes: tuple[str, ...] = ()
    if len(slices) == 1:
        step = normal / np.linalg.norm(normal) * first.thickness
    else:  # along the positions and not the normal, which keeps a gantry's tilt
        step = (slices[-1].position - slices[0].position) / (len(slices) - 1)
        notes = _check_even(folder, slices, step)
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([*first.axes, step, slices[0].position])
    dtype = np.dtype(np.int32 if all(each.holds_integers for each in slices) else np.float32)
    series = _Series(tuple(each.path for each in slices))
    return Volume(folder, Geometry(shape, LPS_TO_RAS @ matrix), dtype, series, notes=notes)


def _check_even(folder: Path, slices: list[_Slice], step: np.ndarray) -> tuple[str, ...]:
    """A mask has one spacing. Where the slices have none, it would lie beside the anatomy."""
    positions = np.array([each.position for each in slices])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    usual = np.quantile(gaps, 0.5, method="lower")
    worst = int(np.argmin(gaps) if gaps.min() < 1e-3 else np.argmax(np.abs(gaps - usual)))
    pair = f"{slices[worst].path.name} and {slices[worst + 1].path.name}"
    if gaps[worst] < 1e-3:
        raise LowmemError(f"{folder} has two slices at one position, {pair}: copies, phases or echoes. {_ADVICE}")
    astray = np.linalg.norm(positions - positions[0] - np.outer(range(len(slices)), step), axis=1).max()
    if astray <= _EVEN * usual:
        return ()
    found = f"{pair} are {gaps[worst]:.4g} mm apart, and most are {usual:.4g} mm"
    if astray <= NEARLY_EVEN * usual:
        return (f"The slices in {folder} are slightly uneven: {found}. The mask is off by up to {astray:.2g} mm.",)
    raise LowmemError(
        f"The slices in {folder} are uneven, or some are missing: {found}. Copy the whole series, or resample it."
    )


def parsed(path: Path, describe: Callable[[Path, pydicom.Dataset], T]) -> T:
    """What `describe` makes of a file's header. Its pixels stay on the disk."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scanners break the standard in many harmless ways
            return describe(path, pydicom.dcmread(path, defer_size=1024, force=True))
    except LowmemError:
        raise
    except Exception as error:  # parsing a damaged file can raise almost anything
        raise LowmemError(f"{path} is truncated, or is not a readable DICOM file ({error!r}). {_ADVICE}") from error


def stored_pixels(header: pydicom.Dataset) -> Any:
    """The element with their place in the file. Every public way to it would read them."""
    return header._dict[pydicom.tag.Tag("PixelData")]


def in_plane_axes(measures: pydicom.Dataset, orientation: pydicom.Dataset) -> np.ndarray:
    """The LPS step to the next column and to the next row."""
    spacing = np.array(measures.PixelSpacing, float).reshape(2, 1)[::-1]  # between rows first
    return np.array(orientation.ImageOrientationPatient, float).reshape(2, 3) * spacing


def _describe(path: Path, header: pydicom.Dataset) -> _Slice | None:
    """None for what is no slice of a scan, such as a report or a segmentation."""
    if header.Modality in ("SEG", "SR", "PR", "KO", "REG", "DOC", "RTSTRUCT", "RTPLAN", "RTDOSE"):
        return None
    if int(header.get("NumberOfFrames") or 1) > 1 or header.SamplesPerPixel != 1:
        raise LowmemError(f"{path} has several frames or colours, where one grey slice is needed. {_ADVICE}")
    if "MOSAIC" in header.get("ImageType", ""):
        raise LowmemError(f"{path} is a mosaic of slices. {_ADVICE}")
    size = (int(header.Columns), int(header.Rows))
    # GDCM fills what a file lacks with zeros.
    pixels = stored_pixels(header)
    is_plain = pixels.length != 0xFFFFFFFF and not header.file_meta.get("TransferSyntaxUID", "").endswith(".1.99")
    if is_plain and path.stat().st_size - pixels.value_tell < size[0] * size[1] * header.BitsAllocated // 8:
        raise LowmemError(f"{path} is damaged (it is truncated). Copy the series again.")
    axes = in_plane_axes(header, header)
    position = np.array(header.ImagePositionPatient, float).reshape(3)
    if not (np.abs([*axes, position]).max() < 1e6 and np.linalg.norm(np.cross(*axes)) > 0):
        raise ValueError("its position, spacing or orientation is unusable")
    rescale = [float(header.get("RescaleSlope") or 1), float(header.get("RescaleIntercept") or 0)]
    return _Slice(
        path,
        str(header.SeriesInstanceUID),
        str(header.get("SeriesDescription", "")),
        size,
        axes,
        position,
        float(header.get("SliceThickness") or 1),
        header.BitsAllocated <= 16 and all(number.is_integer() and abs(number) < 2**14 for number in rescale),
    )
