"""List the file formats. To add one, write a module in this folder and add a line to `FORMATS`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

from lowmem.volumes.formats import metaimage, nifti, nrrd
from lowmem.volumes.volume import OutputHeader, Volume


class Format(NamedTuple):
    """A format is a reader, perhaps a writer, and the lower-case extensions of its files, longest first.

    `read_header` reads no voxels, and refuses a bad file with a LowmemError that names it. `write` gets an open file,
    the header, and the bytes of each plane with I fastest.
    """

    name: str
    read_header: Callable[[Path], Volume]
    write: Callable[[IO[bytes], OutputHeader, Iterable[bytes]], None] | None
    extensions: tuple[str, ...]  # for files that hold both header and voxels
    header_extensions: tuple[str, ...] = ()  # for detached headers, whose voxels are in another file
    data_extensions: tuple[str, ...] = ()  # for those other files, which a search passes over


# The order counts: where files differ only in their extension, the app takes the one that is listed first.
FORMATS = (
    Format("NIfTI", nifti.read_header, nifti.write, (".nii.gz", ".nii")),
    Format("NRRD", nrrd.read_header, nrrd.write, (".seg.nrrd", ".nrrd"), (".seg.nhdr", ".nhdr"), (".raw", ".raw.gz")),
    Format("MetaImage", metaimage.read_header, None, (".mha",), (".mhd",), (".raw", ".raw.gz", ".zraw")),
    Format("NIfTI", nifti.read_header, None, (), (".hdr.gz", ".hdr"), (".img", ".img.gz")),  # pairs, and Analyze
)
