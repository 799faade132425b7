"""Check what kind of file an uploaded scan or label is, and refuse those that cannot be stored."""

import logging
from pathlib import Path

from lowmem import LowmemError
from lowmem.cache.keys import KEY_LENGTH, hash_files
from lowmem.utils.atomic import copy_file
from lowmem.volumes.dicom.headers import inspect_file
from lowmem.volumes.files import open_volume
from lowmem.volumes.names import DETACHED, READABLE, extension_of
from lowmem_app.datastore.pairing import DICOM, SEGMENTATION

logger = logging.getLogger(__name__)

_SLICE_FOLDER = ".uploaded_dicom"


def require_one_file(path: Path) -> None:
    """Refuse a detached header, which could name any file on the server. The readers let no other format do so."""
    if extension_of(path) in DETACHED:
        raise LowmemError("An upload cannot be a header that names another file. Save it as one .nrrd or .nii.gz file.")


def uploaded_extension(upload: Path, is_scan: bool) -> str:
    """Return the extension under which an upload is stored. A scan may be a multi-frame DICOM file of any name."""
    require_one_file(upload)
    if extension := extension_of(upload):
        return ".nrrd" if extension == SEGMENTATION else extension
    if is_scan and not inspect_file(upload).is_unknown:
        try:
            open_volume(upload)
        except LowmemError as error:
            raise LowmemError(str(error).replace(str(upload), "The upload")) from error
        return DICOM
    known = [each for each in READABLE if each not in DETACHED] + ([DICOM] if is_scan else [])
    raise LowmemError(f"An upload's name must end in one of {', '.join(known)}.")


def is_slice(upload: Path) -> bool:
    """Tell whether an upload is a DICOM file that is no scan by itself. Slicer's "Include DICOM files" sends one."""
    if extension_of(upload):
        return False
    contents = inspect_file(upload)
    return not (contents.is_unknown or contents.fault) and len(contents.frames) <= 1


def keep_slice(upload: Path, studies: Path) -> None:
    """Store a DICOM slice under a hash of its content, since Slicer gives every patient's slice the same name."""
    target = studies / _SLICE_FOLDER / f"{hash_files([upload])[:KEY_LENGTH]}{DICOM}"
    copy_file(upload, target)
    logger.info("The uploaded DICOM file is no scan by itself. It is kept as %s", target)
