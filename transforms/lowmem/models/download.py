"""Fetch pretrained weights."""

import http.client
import logging
import urllib.request
from pathlib import Path

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.checksums import record_download, sha256_of
from lowmem.utils.atomic import atomic_write
from lowmem.utils.progress import with_progress

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_BLOCK_BYTES = 2**20


def download(url: str, path: Path, sha256: str = "") -> None:
    """Save `url` at `path` and record its checksum, which must equal any `sha256`. A failure leaves no file."""
    logger.info("Downloading %s to %s", url, path)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply, atomic_write(path) as file:
            length = int(reply.headers.get("Content-Length", 0))
            blocks = iter(lambda: reply.read(_BLOCK_BYTES), b"")
            for block in with_progress(blocks, -(-length // _BLOCK_BYTES), f"Downloading {path.name} (MiB)"):
                file.write(block)
            if file.tell() < length:
                raise OSError("the connection closed early")
            file.flush()
            try:
                read_checkpoint(Path(file.name))
            except LowmemError as error:  # The reply may be the login page of a hospital's proxy.
                raise ValueError("the reply is not a weights file") from error
            if (found := sha256_of(Path(file.name))) != sha256 and sha256:
                raise ValueError(f"its SHA-256 is {found}, but 'pretrained_sha256' is {sha256}")
            record_download(path, found)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise LowmemError(
            f"The pretrained weights could not be downloaded from {url} ({error}). "
            f"Save that file as {path}, or train the model."
        ) from error
