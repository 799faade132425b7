"""NIfTI headers, read and written through NiBabel."""

import functools
import os
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import Geometry, Size
from lowmem.volumes.stream import Compression, Stream
from lowmem.volumes.volume import Volume, no_orientation_note, shape_and_channels

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_SCANNER_ANATOMICAL = 1
_START_BYTES = 4096
_HEADER_ERRORS = (HeaderDataError, WrapStructError, ValueError, KeyError, OverflowError)


def read_header(path: Path) -> Volume:
    """Not through `nibabel.load`, which would read extensions of any size that the header claims."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        # The first bytes tell a file that was written anew within one tick of its clock.
        start = file.read(_START_BYTES)
    compression: Compression = "gzip" if start.startswith(b"\x1f\x8b") else "raw"
    return _volume_of(path, compression, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, hash(start)))


@functools.lru_cache(maxsize=4096)  # a Train looks at each header several times, and this takes milliseconds
def _volume_of(path: Path, compression: Compression, _version: tuple[int, ...]) -> Volume:
    with Stream(path, compression=compression).opened() as decoded:
        block = decoded.read(nib.Nifti2Header.sizeof_hdr)
    try:
        header = _parse(block)
        shape, channels = shape_and_channels(path, header.get_data_shape())
        slope, intercept = header.get_slope_inter()
        with np.errstate(all="ignore"):
            geometry, untilted, notes = _grids(path, header, shape)
        return Volume(
            path,
            geometry,
            header.get_data_dtype(),
            Stream(path, 0, compression, max(header.get_data_offset(), header.single_vox_offset)),
            channels,
            slope=1.0 if slope is None else slope,
            intercept=intercept or 0.0,
            untilted=untilted,
            notes=tuple(notes),
        )
    except _HEADER_ERRORS as error:
        raise LowmemError(f"{path} is not a readable NIfTI file ({error}). Copy or export it again.") from error


def _parse(block: bytes) -> Any:
    for kind in (nib.Nifti1Header, nib.Nifti2Header):
        if kind.may_contain_header(block):
            header = kind(block[: kind.sizeof_hdr])
            if header["magic"] == kind.single_magic:
                return header
    raise ValueError("it is truncated, or does not start with the header of a .nii file")


def _grids(path: Path, header: Any, shape: Size) -> tuple[Geometry, Geometry | None, list[str]]:
    """Choose between qform and sform as ITK does, so that a mask lies where Slicer shows the scan."""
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
        # A qform's quaternion is coarse, so less than half a voxel is not worth a word.
        differ = not by_sform.coincides_with(by_qform, voxels=0.5)
        if by_sform.is_tilted_form_of(by_qform):
            note = f"The sform of {path} has tilted axes, which are kept. Slicer shows the qform, which has none."
            return by_sform, by_qform, [note] * differ
        name = "sform" if sform_code == _SCANNER_ANATOMICAL and not by_sform.is_sheared else "qform"
        notes = [f"The qform and sform of {path} disagree. Its {name} is used, as in Slicer."] * differ
        if name == "qform":
            return by_qform, None, notes

    stretch = scale * pixdim / by_sform.spacing_mm
    if by_sform.is_sheared or np.allclose(stretch, 1, rtol=0, atol=1e-4):
        return by_sform, None, notes
    notes.append(f"The pixdim and sform of {path} disagree on the spacing. Its pixdim is used, as in Slicer.")
    return grid(sform @ np.diag([*stretch, 1.0])), None, notes


def encode_header(geometry: Geometry, dtype: np.dtype, untilted: Geometry | None) -> bytes:
    """Every byte of a NIfTI file that precedes its voxels."""
    header = nib.Nifti1Header() if max(geometry.shape) < 2**15 else nib.Nifti2Header()
    header.set_data_shape(geometry.shape)
    header.set_data_dtype(dtype)
    header.set_xyzt_units("mm")
    header.set_qform((untilted or geometry).voxel_to_world, _SCANNER_ANATOMICAL)
    header.set_sform(geometry.voxel_to_world, _SCANNER_ANATOMICAL)
    header.set_data_offset(header.single_vox_offset)
    return header.binaryblock.ljust(header.single_vox_offset, b"\0")
