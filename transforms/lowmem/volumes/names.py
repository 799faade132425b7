"""Split file names into a scan's name and its format's extension, and build the names of scans."""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from lowmem.volumes.formats.registry import FORMATS

EXTENSIONS = tuple(extension for row in FORMATS if row.write for extension in row.extensions)  # the writable ones
DETACHED = tuple(extension for row in FORMATS for extension in row.header_extensions)
READABLE = (*(extension for row in FORMATS for extension in row.extensions), *DETACHED)
LAYERED = ".seg.nrrd"  # Only this can be written with labels that overlap.
DICOM_SUFFIXES = (".dcm", ".ima", ".dicom")  # though most DICOM files have none
_LONGEST_NAME = 180  # bytes. File systems allow 255, of which extensions and temporary names need some.
# A file's name cannot hold these characters on every system, and a leading dot would hide the file.
_UNFIT_FOR_FILES = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|^[. ]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³]) *(\.|$)", re.IGNORECASE)
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}  # Python holds bytes that are no UTF-8 as surrogates


def scan_name(text: str) -> str:
    """Return one spelling for a name, whether it was stored composed, decomposed as on macOS, or in Latin-1."""
    return unicodedata.normalize("NFC", text.translate(_LATIN_1))


def joined_name(names: Sequence[str]) -> str:
    """Join folder and file names into a scan's name. If that is too long for a file, a hash replaces its middle."""
    name = "_".join(names).encode(errors="replace")
    if len(names) > 1 and len(name) > _LONGEST_NAME:
        kept = _LONGEST_NAME // 2 - 5
        name = b"_".join([name[:kept], hashlib.sha256(name).hexdigest()[:8].encode(), name[-kept:]])
    return name.decode(errors="ignore")


def structure_files(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Give each structure a file `NAME.nii.gz` of its own, directly in `folder`, that every file system can hold."""
    files, taken = {}, set()
    for name in names:
        fit = _UNFIT_FOR_FILES.sub("_", unicodedata.normalize("NFC", name))
        fit = "_" * bool(_WINDOWS_DEVICE.match(fit)) + fit.encode()[:_LONGEST_NAME].decode(errors="ignore")
        stems = (f"{fit}_{number}" if number > 1 else fit for number in itertools.count(1))
        stem = next(stem for stem in stems if stem.casefold() not in taken)
        taken.add(stem.casefold())
        files[name] = folder / f"{stem}.nii.gz"
    return files


def is_hidden(name: str, may_be_slice: bool) -> bool:
    """Return True for a leading dot, except on a DICOM slice: exports name slices after a patient, who may be blank."""
    is_slice = may_be_slice and name.lower().endswith(DICOM_SUFFIXES) and not name.startswith("._")
    return name.startswith(".") and not is_slice


def extension_of(path: Path) -> str:
    """Return the extension of a volume file in lower case, or an empty text for any other name."""
    name = path.name.lower()
    return next((extension for extension in READABLE if name.endswith(extension)), "")


def split_name(path: Path) -> tuple[str, str]:
    """Return a volume's name and its extension in lower case. A DICOM series has no extension."""
    if extension := extension_of(path):
        return scan_name(path.name[: -len(extension)]), extension
    if path.suffix.lower() == ".dcm" and not path.is_dir():
        return scan_name(path.stem), ""
    return scan_name(path.resolve().name if path.is_dir() else path.name), ""
