"""Unpack a zip file that nobody has vouched for, so that its folder appears whole or not at all."""

import hashlib
import lzma
import re
import shutil
import stat
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from lowmem.errors import LowmemError
from lowmem.utils.atomic import explaining_full_disk, replace_patiently
from lowmem.utils.disk import require_disk
from lowmem.utils.process_ids import is_abandoned, this_process
from lowmem.utils.progress import with_progress
from lowmem.utils.units import GIB, MIB, size_text

# The largest models, with five folds in each of several configurations, stay well below these.
MOST_FILES = 100_000
MOST_BYTES = 64 * GIB
# Windows drops dots and spaces at the end of a name, and has drives and devices by name.
_UNSAFE_NAME = re.compile(r"[. ]+|[a-z]:.*", re.IGNORECASE | re.DOTALL)
_DEVICE = re.compile(r"^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$))", re.IGNORECASE)
_IS_ENCRYPTED = 1  # This is a bit of a member's flags.

_Files = dict[tuple[str, ...], zipfile.ZipInfo]  # A key has the names of a file's folders, and then its own.


class BadZipError(LowmemError):
    """A file is no whole zip, or holds something that is not safe to unpack."""


def unzip(archive: Path, folder: Path) -> None:
    """Make `folder` from the folder of the same name in `archive` or, if there is none, from all of `archive`."""
    with _opened(archive) as zipped:
        files = _files(zipped, archive)
        inside = {path[path.index(folder.name) + 1 :]: files[path] for path in files if folder.name in path[:-1]}
        _unpack(zipped, inside or files, archive, folder)


def unzipped(archive: Path, parent: Path) -> Path:
    """Return a folder in `parent` with the files of `archive`, less the folders that hold all of them.

    Equal zips are unpacked only once.
    """
    with _opened(archive) as zipped:
        files = _files(zipped, archive)
        # The first and the last of the sorted folders share no more than all of them do.
        first, last = min(path[:-1] for path in files), max(path[:-1] for path in files)
        shared = next(count for count in range(len(first), -1, -1) if first[:count] == last[:count])
        files = {path[shared:]: member for path, member in files.items()}
        listing = sorted((path, member.file_size, member.CRC) for path, member in files.items())
        folder = parent / hashlib.sha256(ascii(listing).encode()).hexdigest()[:16]
        if not folder.is_dir():
            _unpack(zipped, files, archive, folder)
    return folder


def _unpack(zipped: zipfile.ZipFile, files: _Files, archive: Path, folder: Path) -> None:
    """If another process makes `folder` in the meantime, that one is kept."""
    require_disk(folder.parent, sum(member.file_size for member in files.values()), f"unpacking {archive.name}")
    with _atomic_folder(folder) as partial:
        for path, member in with_progress(files.items(), len(files), f"Unpacking {archive.name} (files)"):
            # A log may have the time in its name, and on Windows a colon would name a stream of another file.
            file = partial.joinpath(*(_DEVICE.sub("_", name.replace(":", "%3A")) for name in path))
            file.parent.mkdir(parents=True, exist_ok=True)
            # Zipfile reads no more than the size that a member states, and then checks its CRC.
            with zipped.open(member) as source, file.open("xb") as target:
                shutil.copyfileobj(source, target, MIB)


@contextmanager
def _opened(archive: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(archive) as zipped:
            yield zipped
    except (FileExistsError, NotADirectoryError) as error:
        raise BadZipError(f"{archive} cannot be unpacked: two of its files have the same name.") from error
    except NotImplementedError as error:
        raise BadZipError(f"{archive} cannot be unpacked ({error}). Unpack it with another program.") from error
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise BadZipError(f"{archive} is cut, damaged or no zip file ({error}). Fetch it again.") from error


def _files(zipped: zipfile.ZipFile, archive: Path) -> _Files:
    """Return the files but for macOS's own, after checking that all are safe to unpack."""
    files: _Files = {}
    for member in zipped.infolist():
        name = member.filename.replace("\\", "/")  # PowerShell has written backslashes.
        path = PurePosixPath(name)
        if name.endswith("/") or "__MACOSX" in path.parts or path.name == ".DS_Store" or path.name.startswith("._"):
            continue
        if fault := _fault(path, member) or (path.parts in files and "occurs twice"):
            raise BadZipError(f"{archive} is not unpacked, because {member.filename!r} in it {fault}.")
        files[path.parts] = member
    if not files:
        raise BadZipError(f"{archive} holds no files.")
    size = sum(member.file_size for member in files.values())
    if len(files) > MOST_FILES or size > MOST_BYTES:
        raise BadZipError(
            f"{archive} holds {len(files):,} files of {size_text(size)} in all, which is too much for a model. "
            "If you trust it, unpack it with another program."
        )
    return files


def _fault(path: PurePosixPath, member: zipfile.ZipInfo) -> str:
    if path.is_absolute() or not path.parts or any(map(_UNSAFE_NAME.fullmatch, path.parts)):
        return "has a name that could lead out of the folder"
    if stat.S_ISLNK(member.external_attr >> 16):
        return "is a link"
    if member.header_offset < 0:
        return "is damaged"
    return "needs a password" if member.flag_bits & _IS_ENCRYPTED else ""


@contextmanager
def _atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that is renamed to `folder` if the block ends without an error."""
    for other in folder.parent.glob(".lowmem.*.*.unpacking"):
        if is_abandoned(other, other.name.split(".")[2]):
            shutil.rmtree(other, ignore_errors=True)
    partial = folder.with_name(f".lowmem.{this_process()}.{uuid.uuid4().hex[:8]}.unpacking")
    try:
        with explaining_full_disk(folder):
            partial.mkdir(parents=True)
            yield partial
        try:
            replace_patiently(partial, folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
