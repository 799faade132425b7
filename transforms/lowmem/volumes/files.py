"""Open and write volumes, whatever their format."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import DTypeLike

from lowmem.errors import LowmemError
from lowmem.utils.atomic import atomic_write
from lowmem.volumes import channels, metaimage, nifti, nrrd
from lowmem.volumes.dicom import headers, scan, segmentation
from lowmem.volumes.dicom.series import is_title
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.names import DETACHED as DETACHED
from lowmem.volumes.names import EXTENSIONS as EXTENSIONS
from lowmem.volumes.names import READABLE as READABLE
from lowmem.volumes.names import extension_of
from lowmem.volumes.names import scan_name as scan_name
from lowmem.volumes.names import split_name as split_name
from lowmem.volumes.volume import Volume

_READERS = dict.fromkeys((".nii.gz", ".nii", ".hdr.gz", ".hdr"), nifti.read_header)
_READERS |= dict.fromkeys((".seg.nrrd", ".nrrd", ".seg.nhdr", ".nhdr"), nrrd.read_header)
_READERS |= dict.fromkeys((".mha", ".mhd"), metaimage.read_header)


def list_volumes(folder: Path) -> list[Path]:
    """The volume files directly in `folder`, without hidden ones such as macOS's `._scan.nii.gz`."""
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in shown if extension_of(path) and not path.is_dir())


def open_volume(path: Path) -> Volume:
    """Read the header only.

    `path` is a file, or a folder with one DICOM series. Two more kinds of path name no file. `PARENT/TITLE` is one
    series among several in a folder or a multi-frame file. `CASE.nii.gz` is the channels `CASE_0000.nii.gz`,
    `CASE_0001.nii.gz` and so on.
    """
    with _reading(path):
        if path.is_dir():
            return scan.read_folder(path)
        if path.is_file():
            return _open_file(path)
        if extension_of(path) and (files := channels.channel_files(path)):
            return channels.as_scan(path, list(map(open_volume, files)))
        if is_title(path.name) and path.parent.exists() and (series := scan.read_chosen(path)):
            return series
    raise LowmemError(f"There is no file {path}. Give the path of a volume, or of a DICOM series' folder.")


def open_label(path: Path, only: Collection[str] | None = None) -> Volume:
    """As `open_volume`, but a folder of volume files is one label, with a named channel for each file.

    `only` has the names of the files that count, without their extensions.
    """
    with _reading(path):
        files = list_volumes(path) if path.is_dir() else []
    if not files:
        return open_volume(path)
    if not (wanted := [file for file in files if only is None or split_name(file)[0] in only]):
        raise LowmemError(f"{path} has no file for any of these structures: {', '.join(only or ())}.")
    return channels.as_label(path, list(map(open_volume, wanted)))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LowmemError(f"{path} cannot be read ({error}).") from error


def _open_file(path: Path) -> Volume:
    if path.stat().st_size == 0:
        raise LowmemError(f"{path} is empty. Copy or export it again.")
    if extension := extension_of(path):
        return _READERS[extension](path)
    if header := nifti.header_beside(path):
        return nifti.read_header(header)
    contents = headers.contents_of(path)
    if contents.is_unknown:
        raise LowmemError(
            f"{path} is not NIfTI, NRRD, MetaImage or DICOM. Its name must end in one of {', '.join(READABLE)}. "
            "For DICOM, give the folder of the series."
        )
    if contents.other:
        with headers.reading(path):
            if headers.is_segmentation(tags := headers.read_tags(path)):
                return segmentation.describe(path, tags)
    return scan.read_file(path)


def written_extension(path: Path) -> str:
    if (extension := extension_of(path)) not in EXTENSIONS:
        raise LowmemError(f"{path} cannot be written. Its name must end in one of {', '.join(EXTENSIONS)}.")
    return extension


def write_volume(
    path: Path,
    geometry: Geometry,
    dtype: DTypeLike,
    slabs: Iterable[np.ndarray],
    untilted: Geometry | None = None,
    *,
    compress: bool = True,
    segments: Mapping[str, int] | None = None,
) -> None:
    """Write consecutive (I, J, thickness) slabs, atomically, in the format that `path` names.

    With a scan's `untilted` grid, Slicer shows the file where it shows that scan. `compress` applies to NRRD, since
    a NIfTI file's name says whether it is compressed. A .seg.nrrd file gets the names and values of `segments`.
    """
    extension = written_extension(path)
    is_nrrd = extension.endswith(".nrrd")
    stored = np.dtype(dtype)
    with ExitStack() as stack:
        stream: Any = stack.enter_context(atomic_write(path))
        if is_nrrd:
            named = segments if segments and extension == ".seg.nrrd" else {}
            stream.write(nrrd.encode_header(untilted or geometry, stored, compress, named))
        if compress if is_nrrd else extension == ".nii.gz":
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
