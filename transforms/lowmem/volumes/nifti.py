"""NIfTI headers, read and written through NiBabel."""

import logging
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import DECODING_ERRORS, Volume, spatial_shape

logger = logging.getLogger(__name__)

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_SCANNER_ANATOMICAL = 1
_HEADER_ERRORS: tuple[type[Exception], ...] = (ImageFileError, HeaderDataError, ValueError, *DECODING_ERRORS)


def read_header(path: Path) -> Volume:
    try:
        image: Any = nib.load(path)
        voxel_to_world = _voxel_to_world(path, image.header)
    except _HEADER_ERRORS as error:
        raise LowmemError(f"{path} is not a readable NIfTI file ({error}). Copy or export it again.") from error
    return Volume(
        path,
        Geometry(spatial_shape(path, image.shape), voxel_to_world),
        image.dataobj.dtype,
        stream_start=0,
        gzipped=path.name.lower().endswith(".gz"),
        voxels_start=int(image.dataobj.offset),
        slope=float(image.dataobj.slope),
        intercept=float(image.dataobj.inter),
    )


def _voxel_to_world(path: Path, header: Any) -> np.ndarray:
    """Choose between qform and sform as ITK does, so that a mask lies where Slicer shows the scan."""
    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = header.get_qform(coded=True)
    if not sform_code and not qform_code:
        logger.warning("%s does not state its orientation. It is read as LPS, as in Slicer.", path)
        chosen = np.diag([*(header["pixdim"][1:4] * [-1, -1, 1]), 1.0])
    elif not sform_code or not qform_code:
        chosen = sform if sform_code else qform
    elif np.allclose(sform, qform, atol=1e-2):
        chosen = sform
    else:
        name, chosen = ("sform", sform) if sform_code == _SCANNER_ANATOMICAL else ("qform", qform)
        logger.warning("The qform and sform of %s disagree. Its %s is used.", path, name)
    scale = _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return np.diag([scale, scale, scale, 1.0]) @ chosen


def encode_header(geometry: Geometry, dtype: np.dtype) -> bytes:
    """Every byte of a NIfTI file that precedes its voxels."""
    header = nib.Nifti1Header() if max(geometry.shape) < 2**15 else nib.Nifti2Header()
    header.set_data_shape(geometry.shape)
    header.set_data_dtype(dtype)
    header.set_xyzt_units("mm")
    header.set_qform(geometry.voxel_to_world, _SCANNER_ANATOMICAL)
    header.set_sform(geometry.voxel_to_world, _SCANNER_ANATOMICAL)
    header.set_data_offset(header.single_vox_offset)
    return header.binaryblock.ljust(header.single_vox_offset, b"\0")
