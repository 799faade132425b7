"""Open and write volumes, whatever their format."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import DTypeLike

from lowmem.atomic import atomic_write
from lowmem.errors import LowmemError
from lowmem.volumes import dicom, dicom_seg, metaimage, nifti, nrrd
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume

EXTENSIONS = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd")  # that are written too
DETACHED = (".seg.nhdr", ".nhdr", ".mhd")  # headers that name another file
_READERS = {".nii.gz": nifti, ".nii": nifti, ".seg.nrrd": nrrd, ".nrrd": nrrd, ".seg.nhdr": nrrd, ".nhdr": nrrd}
_READERS |= {".mha": metaimage, ".mhd": metaimage}
READABLE = tuple(_READERS)


def split_name(path: Path) -> tuple[str, str]:
    """A volume's file name as (stem, lower-case extension). A DICOM series is a folder, and has none."""
    for extension in READABLE:
        if path.name.lower().endswith(extension):
            return path.name[: -len(extension)], extension
    if path.is_dir():
        return path.resolve().name, ""
    raise LowmemError(
        f"{path} is not NIfTI, NRRD or MetaImage. Its name must end in one of {', '.join(READABLE)}. "
        "For DICOM, give the folder of the series."
    )


def list_volumes(folder: Path) -> list[Path]:
    """The files and DICOM series directly in `folder`, without hidden ones such as macOS's `._scan.nii.gz`."""
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in shown if _is_series(path) or _is_volume_file(path))


def _is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(READABLE) and not path.is_dir()


def _is_series(path: Path) -> bool:
    try:
        return dicom.holds_series(path)
    except PermissionError:  # such as lost+found
        return False


def scans_in(paths: list[Path]) -> list[Path]:
    """Files as they are, and for a folder the volumes in it, and itself if it holds DICOM slices."""
    scans = []
    for path in paths:
        found = [path] * _is_series(path) + list_volumes(path) if path.is_dir() else [path]
        if not found:
            raise LowmemError(f"{path} holds no NIfTI, NRRD, MetaImage or DICOM files.")
        scans += found
    return list(dict.fromkeys(scans))


def open_volume(path: Path) -> Volume:
    """Read the header only."""
    try:
        if path.is_dir():
            return dicom.read_header(path)
        if not path.is_file():
            raise LowmemError(f"There is no file {path}. Give the path of a volume, or of a DICOM series' folder.")
        reader = dicom_seg if path.suffix.lower() == ".dcm" else _READERS[split_name(path)[1]]
        if path.stat().st_size == 0:
            raise LowmemError(f"{path} is empty. Copy or export it again.")
        return reader.read_header(path)
    except OSError as error:
        raise LowmemError(f"{path} cannot be read ({error}).") from error


def written_extension(path: Path) -> str:
    if not path.name.lower().endswith(EXTENSIONS):
        raise LowmemError(f"{path} cannot be written. Its name must end in one of {', '.join(EXTENSIONS)}.")
    return split_name(path)[1]


def write_volume(
    path: Path, geometry: Geometry, dtype: DTypeLike, slabs: Iterable[np.ndarray], untilted: Geometry | None = None
) -> None:
    """Write consecutive (I, J, thickness) slabs, atomically, in the format that `path` names.

    With a scan's `untilted` grid, Slicer shows the file where it shows that scan.
    """
    extension = written_extension(path)
    is_nrrd = extension.endswith(".nrrd")
    stored = np.dtype(dtype)
    with ExitStack() as stack:
        stream: Any = stack.enter_context(atomic_write(path))
        if is_nrrd:
            stream.write(nrrd.encode_header(untilted or geometry, stored))
        if extension != ".nii":
            stream = stack.enter_context(igzip.IGzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0))
        if not is_nrrd:
            stream.write(nifti.encode_header(geometry, stored, untilted))
        written = 0
        for slab in slabs:
            for plane in slab.T:
                stream.write(plane.astype(stored, copy=False).tobytes())
            written += slab.size
        if written != np.prod(geometry.shape, dtype=np.int64):
            raise ValueError(f"Got {written} voxels for {path}, whose shape is {geometry.shape}.")
