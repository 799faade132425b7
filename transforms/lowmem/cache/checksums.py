"""Checksums. Blosc2 has none, and would turn a flipped bit into a wrong voxel without a word."""

import json
from pathlib import Path
from typing import Any

from isal import isal_zlib

from lowmem.utils.atomic import write_json


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = isal_zlib.crc32(block, crc)
    return crc


def write_with_checksum(path: Path, content: Any) -> None:
    write_json(path, {"checksum": isal_zlib.crc32(json.dumps(content).encode()), "content": content})


def read_with_checksum(path: Path) -> Any:
    """None if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        is_whole = stored["checksum"] == isal_zlib.crc32(json.dumps(stored["content"]).encode())
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return stored["content"] if is_whole else None
