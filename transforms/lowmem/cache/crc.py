"""Guard the cache's files with CRC-32. Blosc2 has no checksum, and would turn a flipped bit into a wrong voxel."""

import json
from pathlib import Path
from typing import Any

from isal import isal_zlib

from lowmem.utils.atomic import write_json


def file_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = isal_zlib.crc32(block, crc)
    return crc


def write_checked_json(path: Path, content: Any) -> None:
    write_json(path, {"checksum": isal_zlib.crc32(json.dumps(content).encode()), "content": content})


def read_checked_json(path: Path) -> Any:
    """Return the content that `write_checked_json` stored, or None if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        is_intact = stored["checksum"] == isal_zlib.crc32(json.dumps(stored["content"]).encode())
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return stored["content"] if is_intact else None
