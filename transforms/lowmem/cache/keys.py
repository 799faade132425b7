"""Name a volume by its content, without reading it again while it stays untouched.

A *memo* for each path holds its key. The memos therefore also say which entries still have a file.
"""

import hashlib
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lowmem.cache.checksums import read_with_checksum, write_with_checksum

# A file that was written a moment ago can be written again without a new timestamp: FAT counts in 2 s.
_SETTLED_SECONDS = 2.0
KEY_LENGTH = 32


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:KEY_LENGTH]


def file_signature(*paths: Path) -> str:
    """Changes whenever one of the files is written, replaced or deleted."""
    return digest(" ".join(map(_status_text, paths)))


def _status_text(path: Path) -> str:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def hash_files(files: Iterable[Path]) -> str:
    content = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(2**20):
                content.update(block)
    return content.hexdigest()


def content_key(path: Path, files: Sequence[Path], memo_folder: Path, selection: str = "") -> str:
    """The start of the SHA-256 of `files`, which are the volume at `path`, or hold it as `selection`."""
    signature, memo = file_signature(*files), memo_folder / digest(f"{path.resolve()}{selection}")
    known = read_with_checksum(memo)
    if known and known["signature"] == signature:
        return known["key"]

    latest = max(max(status.st_mtime, status.st_ctime) for status in map(Path.stat, files))
    settled = time.time() - latest > _SETTLED_SECONDS
    key = hash_files(files)[:KEY_LENGTH]
    key = digest(f"{key} {selection}") if selection else key
    source = str((path if path.exists() else files[0]).resolve())  # a series among several has a path but is no file
    write_with_checksum(memo, {"source": source, "signature": signature if settled else "", "key": key})
    return key


def keys_with_a_file(memo_folder: Path) -> set[str]:
    """Also deletes the memos of files that are gone."""
    keys = set()
    for memo in memo_folder.glob("[!.]*"):
        with suppress(OSError):
            if (known := read_with_checksum(memo)) and Path(known["source"]).exists():
                keys.add(known["key"])
            else:
                memo.unlink()
    return keys
