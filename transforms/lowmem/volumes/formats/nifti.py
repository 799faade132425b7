"""Read NIfTI and Analyze files and write NIfTI, with NiBabel for the headers."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from lowmem.errors import LowmemError
from lowmem.utils.disk import file_version
from lowmem.volumes.formats.data_files import GZIP_MAGIC, DataFile, Encoding, gzip_writer
from lowmem.volumes.formats.itk_header import parse_with_itk
from lowmem.volumes.geometry import Geometry, Size
from lowmem.volumes.volume import OutputHeader, Volume, no_orientation_note, shape_and_channels

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_SCANNER_ANATOMICAL = 1
_START_BYTES = 4096
_HEADER_EXTENSIONS, _IMAGE_EXTENSIONS = (".hdr", ".hdr.gz"), (".img", ".img.gz")
_HEADER_ERRORS = (HeaderDataError, WrapStructError, ValueError, KeyError, OverflowError)


def read_header(path: Path) -> Volume:
    """Read a bounded part of the file. `nibabel.load` would read header extensions of any size that it claims."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    # The first bytes tell a file that was written anew within one tick of its clock.
    version = (*file_version(path), hash(start))
    is_pair = path.name.lower().endswith(_HEADER_EXTENSIONS)
    read = _read_volume.__wrapped__ if is_pair else _read_volume  # a pair is not cached, as its .img may change alone
    return read(path, "deflate" if start.startswith(GZIP_MAGIC) else "raw", is_pair, version)


def header_beside(path: Path) -> Path | None:
    """Return the .hdr file that belongs to an .img file, or None."""
    return _other_file_of_pair(path, _IMAGE_EXTENSIONS, _HEADER_EXTENSIONS)


def _other_file_of_pair(path: Path, extensions: tuple[str, ...], others: tuple[str, ...]) -> Path | None:
    stems = [path.name[: -len(extension)] for extension in extensions if path.name.lower().endswith(extension)]
    named = (
        path.with_name(stem + case(other)) for stem in stems for other in others for case in (str.lower, str.upper)
    )
    return next(filter(Path.is_file, named), None)


@functools.lru_cache(maxsize=4096)  # a Train looks at each header several times, and this takes milliseconds
def _read_volume(path: Path, encoding: Encoding, is_pair: bool, _version: tuple[int, ...]) -> Volume:
    with DataFile(path, encoding=encoding).opened() as decoded:
        block = decoded.read(nib.Nifti2Header.sizeof_hdr)
    try:
        header = _parse(block, is_pair)
        sizes = header.get_data_shape()
        shape, channels = shape_and_channels(path, [*sizes[:3], *(size or 1 for size in sizes[3:])])
        with np.errstate(all="ignore"):
            geometry, untilted, notes = (_grids if _is_standard(header) else _nonstandard_grids)(path, header, shape)
        if is_pair:
            data = _image_file(path, header.get_data_offset())
        else:
            data = DataFile(path, 0, encoding, max(header.get_data_offset(), header.single_vox_offset))
        slope, intercept = _scaling(header)
        if intercept and float(header["scl_slope"]) != slope:
            notes.append(f"{path} has no valid slope, but an intercept of {intercept:g}. That is added, as in Slicer.")
        volume = Volume(path, geometry, header.get_data_dtype(), data, channels, slope=slope, intercept=intercept)
        return replace(volume, untilted=untilted, notes=tuple(notes))
    except _HEADER_ERRORS as error:
        raise LowmemError(f"{path} is not a readable NIfTI file ({error}). Copy or export it again.") from error


def _parse(block: bytes, is_pair: bool) -> Any:
    """Parse the header without NiBabel's repairs, since ITK makes other ones."""
    for kind in (nib.Nifti1Header, nib.Nifti2Header):
        if kind.may_contain_header(block):
            return kind(block[: kind.sizeof_hdr], check=False)
    if is_pair and nib.AnalyzeHeader.may_contain_header(block):
        return nib.Spm99AnalyzeHeader(block[: nib.AnalyzeHeader.sizeof_hdr], check=False)
    raise ValueError("it is truncated, or does not start with a NIfTI header")


def _image_file(path: Path, offset: int) -> DataFile:
    if (image := _other_file_of_pair(path, _HEADER_EXTENSIONS, _IMAGE_EXTENSIONS)) is None:
        raise LowmemError(f"{path} keeps its voxels in an .img file, which is missing. Copy both files together.")
    return DataFile(image, 0, "deflate" if image.suffix.lower() == ".gz" else "raw", offset)


def _scaling(header: Any) -> tuple[float, float]:
    """Return the slope and the intercept. ITK takes a number that is not finite for 0, and applies none to Analyze."""
    if not isinstance(header, nib.Nifti1Header):
        return 1.0, 0.0
    slope, intercept = np.nan_to_num([float(header["scl_slope"]), float(header["scl_inter"])], posinf=0, neginf=0)
    return float(slope) if abs(slope) > np.finfo(float).eps else 1.0, float(intercept)


def _is_standard(header: Any) -> bool:
    """Return True if the grid is stated as the standard asks. Only then do NiBabel and ITK read the same numbers."""
    if not isinstance(header, nib.Nifti1Header):
        return False
    quaternion = np.array([header[f"quatern_{name}"] for name in "bcd"], float)
    numbers = [*header["pixdim"][:4], *quaternion, *(header[f"qoffset_{name}"] for name in "xyz")]
    return bool(
        np.isfinite([*numbers, *header.get_sform().ravel()]).all()
        and (header["pixdim"][1:4] > 0).all()
        and {int(header["qform_code"]), int(header["sform_code"])} <= set(range(6))
        and (not header["qform_code"] or (abs(header["pixdim"][0]) == 1 and quaternion @ quaternion < 1 + 1e-7))
        and (not header["sform_code"] or np.linalg.det(header.get_sform()) != 0)
    )


def _nonstandard_grids(path: Path, header: Any, shape: Size) -> tuple[Geometry, Geometry | None, list[str]]:
    """Read a flawed header as ITK does. NiBabel repairs what ITK cannot read, such as a tilt or NIfTI 2."""
    if isinstance(header, nib.Nifti1Header):
        notes = [] if header["qform_code"] > 0 or header["sform_code"] > 0 else [no_orientation_note(path)]
    else:
        notes = [f"{path} is an Analyze file, which does not say which side is left. It is read as in Slicer."]
    if not (header["pixdim"][1:4] > 0).all():
        notes.append(f"The pixdim of {path} is not positive. It is read as in Slicer. Check the mask.")
    spatial = header.copy()
    spatial["dim"] = [3, *shape, 1, 1, 1, 1]
    spatial.set_data_dtype(np.uint8)
    if isinstance(header, nib.Nifti1Header):
        spatial["intent_code"], spatial["magic"] = 0, header.pair_magic
    try:
        return Geometry(shape, parse_with_itk(spatial.binaryblock, "NiftiImageIO", ".hdr")[1]), None, notes
    except ValueError:
        if not isinstance(header, nib.Nifti1Header):
            raise
    header.check_fix()
    return _grids(path, header, shape)


def _grids(path: Path, header: Any, shape: Size) -> tuple[Geometry, Geometry | None, list[str]]:
    """Return the grid, the untilted grid and notes. Choose qform or sform as ITK does, to agree with Slicer."""
    scale = _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)

    def grid(matrix: np.ndarray) -> Geometry:
        return Geometry(shape, np.diag([scale, scale, scale, 1.0]) @ matrix)

    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = header.get_qform(coded=True)
    pixdim = header["pixdim"][1:4].astype(float)
    if not sform_code and not qform_code:
        return grid(np.diag([*(pixdim * [-1, -1, 1]), 1.0])), None, [no_orientation_note(path)]
    if not sform_code:
        return grid(qform), None, []

    by_sform, notes = grid(sform), []
    if qform_code and not by_sform.coincides_with(by_qform := grid(qform), voxels=0.01):
        # A qform's quaternion is coarse, so less than half a voxel is not worth a note.
        differ = not by_sform.coincides_with(by_qform, voxels=0.5)
        if by_sform.is_tilted_form_of(by_qform):
            note = f"The sform of {path} has tilted axes, which are kept. Slicer shows the qform, which has none."
            return by_sform, by_qform, [note] if differ else []
        name = "sform" if sform_code == _SCANNER_ANATOMICAL and not by_sform.is_sheared else "qform"
        notes = [f"The qform and sform of {path} disagree. Its {name} is used, as in Slicer."] if differ else []
        if name == "qform":
            return by_qform, None, notes

    stretch = scale * pixdim / by_sform.spacing_mm
    if by_sform.is_sheared or np.allclose(stretch, 1, rtol=0, atol=1e-4):
        return by_sform, None, notes
    notes.append(f"The pixdim and sform of {path} disagree on the spacing. Its pixdim is used, as in Slicer.")
    return grid(sform @ np.diag([*stretch, 1.0])), None, notes


def write(file: IO[bytes], output: OutputHeader, planes: Iterable[bytes]) -> None:
    header = nib.Nifti1Header() if max(output.geometry.shape) < 2**15 else nib.Nifti2Header()
    header.set_data_shape(output.geometry.shape)
    header.set_data_dtype(output.dtype)
    header.set_xyzt_units("mm")
    header.set_qform((output.untilted or output.geometry).voxel_to_world, _SCANNER_ANATOMICAL)
    header.set_sform(output.geometry.voxel_to_world, _SCANNER_ANATOMICAL)
    header.set_data_offset(header.single_vox_offset)
    with gzip_writer(file, output.extension == ".nii.gz") as stream:
        stream.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
        stream.writelines(planes)
