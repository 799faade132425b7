"""Convert a scan of several files to one NRRD file, and pack the labelled scans into a zip file, for a download."""

import logging
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lowmem import LowmemError
from lowmem.utils.atomic import explaining_full_disk
from lowmem.utils.disk import require_disk
from lowmem.volumes.files import dicom_labels, open_label, open_volume, write_volume
from lowmem.volumes.names import DETACHED, extension_of, scan_name
from lowmem.volumes.volume import Volume
from lowmem_app.datastore.pairing import FINAL, Scan
from lowmem_app.utils.temp_files import temp_folder

logger = logging.getLogger(__name__)


def as_one_file(path: Path) -> Path:
    """Convert a DICOM series or a detached header to a temporary NRRD file, so Slicer shows the grid that Run uses."""
    if not _is_several_files(path):
        return path
    convert(open_volume(path), target := temp_folder() / "volume.nrrd")
    return target


def convert(volume: Volume, target: Path) -> None:
    """Write a scan in the format that `target` names, one slice at a time."""
    if volume.channels > 1:
        logger.warning("Of the %d channels of %s, the first is downloaded.", volume.channels, volume.path)
    is_scaled = (volume.slope, volume.intercept) != (1, 0)
    planes = (slab for channel, _, slab in volume.read_slabs([1] * volume.geometry.shape[2]) if channel == 0)
    values = (plane * np.float64(volume.slope) + volume.intercept if is_scaled else plane for plane in planes)
    dtype = np.dtype(np.float32) if is_scaled else volume.dtype.newbyteorder("=")
    write_volume(target, volume.geometry, dtype, values, volume.untilted)


def write_dataset_zip(scans: Iterable[Scan], records: bytes) -> Path:
    """Write a temporary zip file in MONAI Label's layout. A volume of several files gets a folder in it."""
    members: dict[str, Path] = {}
    for scan in scans:
        try:
            members |= _members(f"image/{scan.id}", scan.path) | _members(f"label/{scan.id}", scan.labels[FINAL])
        except LowmemError as error:
            raise LowmemError(f"The data set cannot be downloaded with {scan.id} in it. {error}") from error
    target = temp_folder() / "dataset.zip"
    require_disk(target.parent, sum(path.stat().st_size for path in members.values()), "the data set's archive")
    with explaining_full_disk(target), zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        for name, path in members.items():
            archive.write(path, name)
        archive.writestr("metadata.json", records)
    return target


def _is_several_files(path: Path) -> bool:
    return extension_of(path) in ("", *DETACHED) or path.is_dir()


def _members(name: str, path: Path) -> dict[str, Path]:
    """Map the names that a volume's files get in the zip file to their paths."""
    if not _is_several_files(path):
        return {name + extension_of(path): path}
    files = (path,) if dicom_labels(path) else open_label(path).files
    top = os.path.commonpath([os.path.abspath(file.parent) for file in files])  # noqa: PTH100
    return {f"{name}/{scan_name(os.path.relpath(file, top))}": file for file in files}
