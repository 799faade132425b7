"""The files of an inference request."""

import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowmem import LowmemError
from lowmem.volumes.files import DETACHED, EXTENSIONS, split_name


def served_file(name: str) -> Path:
    path = Path(name)
    if split_name(path)[1] in DETACHED:
        raise LowmemError(f"{path.name} names another file, so only the 'lowmem' command reads it. Save it as .nrrd.")
    return path


def mask_path(scan: Path, request: Mapping[str, Any]) -> Path:
    """The server deletes this file once it has replied."""
    own = split_name(scan)[1]
    extension = request.get("result_extension") or (own if own in EXTENSIONS else ".nrrd")
    if extension not in EXTENSIONS:
        raise LowmemError(f"result_extension cannot be {extension!r}. Choose from {', '.join(EXTENSIONS)}.")
    return Path(tempfile.gettempdir()) / f"mask-{uuid.uuid4().hex}{extension}"
