"""Check the SHA-256 of downloaded weights. Torch would silently load a file whose numbers have changed."""

import functools
from pathlib import Path

from lowmem.cache.keys import file_signature, hash_files
from lowmem.errors import LowmemError
from lowmem.utils.atomic import atomic_write


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256. The file is read once in a process, and again whenever it has been touched."""
    return _sha256(path, file_signature(path))


@functools.lru_cache(maxsize=64)
def _sha256(path: Path, signature: str) -> str:
    return hash_files([path])


def require_sha256(weights: Path, stated: str) -> None:
    if (found := sha256_of(weights)) != stated:
        raise LowmemError(
            f"The SHA-256 of {weights} is {found}, but 'pretrained_sha256' is {stated}. "
            "Delete the file to have it downloaded again, or correct the setting."
        )


def _record_path(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.download.sha256")


def record_download(weights: Path, sha256: str) -> None:
    """Write the checksum beside the weights, in the format of `sha256sum`."""
    with atomic_write(_record_path(weights)) as file:
        file.write(f"{sha256}  {weights.name}\n".encode(errors="surrogateescape"))


def require_as_downloaded(weights: Path) -> None:
    """Refuse weights that differ from the record of their download. Weights without such a record pass."""
    record = _record_path(weights)
    if record.is_file() and weights.is_file() and not record.read_bytes().startswith(sha256_of(weights).encode()):
        raise LowmemError(
            f"{weights} has been cut or changed since it was downloaded. Delete it to have it downloaded again or, "
            f"if you put other weights there on purpose, delete {record.name} beside it."
        )
