"""Give each request a folder for temporary files, which goes however the request ends. They hold patient data."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lowmem.utils.process_ids import is_abandoned, this_process

_PREFIX = "lowmem-request"
_folder: ContextVar[Path] = ContextVar("temp_folder")


def unused_temp_path() -> Path:
    """Return a path for a new temporary folder. If this process leaves the folder behind, the next one deletes it."""
    return Path(tempfile.gettempdir()) / f"{_PREFIX}.{this_process()}.{uuid.uuid4().hex}"


@contextmanager
def new_temp_folder() -> Iterator[Path]:
    """Set a new temporary folder for the block. It is created only when `temp_folder` is called."""
    folder = unused_temp_path()
    token = _folder.set(folder)
    try:
        yield folder
    finally:
        _folder.reset(token)
        shutil.rmtree(folder, ignore_errors=True)


def temp_folder() -> Path:
    """Return the current request's temporary folder, or the system's if a program calls the app without a request."""
    folder = _folder.get(Path(tempfile.gettempdir()))
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def redirect_temporary_files(*modules: Any) -> None:
    """Make these modules of MONAI Label create their temporary files in the request's folder."""
    for module in modules:
        module.tempfile = SimpleNamespace(
            NamedTemporaryFile=lambda **options: tempfile.NamedTemporaryFile(dir=temp_folder(), **options),  # noqa: SIM115
            TemporaryDirectory=lambda **options: tempfile.TemporaryDirectory(dir=temp_folder(), **options),
        )


def remove_abandoned_temp_folders() -> None:
    """Delete the temporary folders that killed servers have left."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}.*.*"):
        if is_abandoned(folder, folder.name.split(".")[1]):
            shutil.rmtree(folder, ignore_errors=True)
