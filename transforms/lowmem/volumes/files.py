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
from lowmem.volumes import nifti, nrrd
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.volume import Volume

EXTENSIONS = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd")


def split_name(path: Path) -> tuple[str, str]:
    """A volume's file name as (stem, lower-case extension)."""
    for extension in EXTENSIONS:
        if path.name.lower().endswith(extension):
            return path.name[: -len(extension)], extension
    raise LowmemError(f"{path} is not NIfTI or NRRD. Its name must end in one of {', '.join(EXTENSIONS)}.")


def list_volumes(folder: Path) -> list[Path]:
    """The volumes directly in `folder`, without hidden files such as macOS's `._scan.nii.gz`."""
    named = (path for path in folder.iterdir() if path.name.lower().endswith(EXTENSIONS))
    return sorted(path for path in named if not path.name.startswith(".") and not path.is_dir())


def scans_in(paths: list[Path]) -> list[Path]:
    """Files as they are, and for a folder the volumes in it."""
    scans = []
    for path in paths:
        found = list_volumes(path) if path.is_dir() else [path]
        if not found:
            raise LowmemError(f"{path} holds no NIfTI or NRRD files.")
        scans += found
    return list(dict.fromkeys(scans))


def open_volume(path: Path) -> Volume:
    """Read the header only."""
    if not path.is_file():
        raise LowmemError(f"There is no file {path}. Give the path of a NIfTI or NRRD volume.")
    _, extension = split_name(path)
    return (nrrd if extension.endswith(".nrrd") else nifti).read_header(path)


def write_volume(path: Path, geometry: Geometry, dtype: DTypeLike, slabs: Iterable[np.ndarray]) -> None:
    """Write consecutive (I, J, thickness) slabs, atomically, in the format that `path` names."""
    _, extension = split_name(path)
    is_nrrd = extension.endswith(".nrrd")
    stored = np.dtype(dtype)
    with ExitStack() as stack:
        stream: Any = stack.enter_context(atomic_write(path))
        if is_nrrd:
            stream.write(nrrd.encode_header(geometry, stored))
        if extension != ".nii":
            stream = stack.enter_context(igzip.IGzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0))
        if not is_nrrd:
            stream.write(nifti.encode_header(geometry, stored))
        written = 0
        for slab in slabs:
            for plane in slab.T:
                stream.write(plane.astype(stored, copy=False).tobytes())
            written += slab.size
        if written != np.prod(geometry.shape):
            raise ValueError(f"Got {written} voxels for {path}, whose shape is {geometry.shape}.")
