"""Name a file by its content, without reading it again while it stays untouched."""

import hashlib
import time
from pathlib import Path

from lowmem.atomic import atomic_write

# A file that was written a moment ago can be written again without a new timestamp: FAT counts in 2 s.
_SETTLED_SECONDS = 2.0
_KEY_LENGTH = 32


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:_KEY_LENGTH]


def file_signature(path: Path) -> str:
    """Changes whenever the file is written or replaced."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def content_key(path: Path, memo_folder: Path) -> str:
    signature = file_signature(path)
    memo = memo_folder / digest(str(path.resolve()))
    if memo.is_file():
        remembered, _, key = memo.read_text(errors="replace").partition(" ")
        if remembered == signature and len(key) == _KEY_LENGTH:
            return key

    status = path.stat()
    settled = time.time() - max(status.st_mtime, status.st_ctime) > _SETTLED_SECONDS
    content = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            content.update(block)
    key = content.hexdigest()[:_KEY_LENGTH]
    if settled:
        with atomic_write(memo) as note:
            note.write(f"{signature} {key}".encode())
    return key
