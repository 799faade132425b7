"""Give a volume a key that depends on its content, without hashing it again while its files stay untouched.

The key of each path is saved in a small file. Those files therefore also say which entries still have a source.
"""

import hashlib
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lowmem.cache.crc import read_checked_json, write_checked_json
from lowmem.utils.disk import file_version

# A file that was written a moment ago can be written again without a new timestamp: FAT counts in 2 s.
_SETTLED_SECONDS = 2.0
KEY_LENGTH = 32


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:KEY_LENGTH]


def file_signature(*paths: Path) -> str:
    """Return a text that changes whenever one of the files is written, replaced or deleted."""
    return digest(" ".join("-".join(map(str, file_version(path))) or "missing" for path in paths))


def hash_files(files: Iterable[Path]) -> str:
    """Return the SHA-256 of the files' contents, joined in this order."""
    content = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(2**20):
                content.update(block)
    return content.hexdigest()


def content_key(path: Path, files: Sequence[Path], keys_folder: Path, selection: str = "") -> str:
    """Return the key of the volume at `path`, which is the start of the SHA-256 of its `files` and `selection`."""
    signature, key_file = file_signature(*files), keys_folder / digest(f"{path.resolve()}{selection}")
    saved = read_checked_json(key_file)
    if saved and saved["signature"] == signature:
        return saved["key"]

    latest = max(max(status.st_mtime, status.st_ctime) for status in map(Path.stat, files))
    is_settled = time.time() - latest > _SETTLED_SECONDS
    key = hash_files(files)[:KEY_LENGTH]
    key = digest(f"{key} {selection}") if selection else key
    source = str((path if path.exists() else files[0]).resolve())  # a series among several has a path but is no file
    write_checked_json(key_file, {"source": source, "signature": signature if is_settled else "", "key": key})
    return key


def keys_of_existing_files(keys_folder: Path) -> set[str]:
    """Return the keys whose source still exists, and delete the saved keys of the others."""
    keys = set()
    for key_file in keys_folder.glob("[!.]*"):
        with suppress(OSError):
            if (saved := read_checked_json(key_file)) and Path(saved["source"]).exists():
                keys.add(saved["key"])
            else:
                key_file.unlink()
    return keys
