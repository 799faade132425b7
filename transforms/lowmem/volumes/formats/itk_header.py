"""Ask ITK, which Slicer reads with, for the data type and the affine that a header states."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from lowmem.volumes.geometry import LPS_TO_RAS


@functools.lru_cache(maxsize=1024)
def parse_with_itk(header: bytes, image_io: str, extension: str) -> tuple[np.dtype, np.ndarray]:
    """Return the native data type and the 4×4 voxel-to-RAS matrix, or raise a ValueError with ITK's reason.

    ITK gets a copy with only the fields in question, which the caller has bounded. So it opens no file that a header
    names, and no path that it cannot spell.
    """
    import SimpleITK as sitk  # a large library, which NIfTI does not need

    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    with tempfile.TemporaryDirectory(prefix="lowmem-") as folder:
        (path := Path(folder) / f"header{extension}").write_bytes(header)
        reader.SetFileName(str(path))
        try:
            reader.ReadImageInformation()
            dtype = sitk.GetArrayFromImage(sitk.Image(1, 1, reader.GetPixelID())).dtype
        except RuntimeError as error:
            raise ValueError(str(error).strip().splitlines()[-1].replace(str(path), "it")) from error
    axes = reader.GetDimension()
    matrix = np.eye(4)
    matrix[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
    matrix[:3, 3] = reader.GetOrigin()[:3]
    return dtype, LPS_TO_RAS @ matrix
