"""The files of an inference request."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowmem import LowmemError
from lowmem.volumes.files import EXTENSIONS, split_name
from lowmem_app.scratch import scratch_folder


def mask_path(scan: Path, request: Mapping[str, Any]) -> Path:
    """The server deletes this file once it has replied."""
    own = split_name(scan)[1]
    extension = request.get("result_extension") or (own if own in EXTENSIONS else ".nrrd")
    if extension not in EXTENSIONS:
        raise LowmemError(f"result_extension cannot be {extension!r}. Choose from {', '.join(EXTENSIONS)}.")
    return scratch_folder() / f"mask-{uuid.uuid4().hex}{extension}"


def is_compressed(request: Mapping[str, Any]) -> bool:
    """Whether a NRRD mask is. OHIF asks for a raw one, and cannot unpack one with an odd number of voxels."""
    return str(request.get("result_compress", True)).lower() != "false"
