"""Temporary files hold patient data. So each request has a folder for them, which goes when it ends in any way."""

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
_folder: ContextVar[Path] = ContextVar("scratch")


@contextmanager
def scratch_space() -> Iterator[Path]:
    """Yield the folder, which is made only when `scratch_folder` asks for it."""
    folder = Path(tempfile.gettempdir()) / f"{_PREFIX}.{this_process()}.{uuid.uuid4().hex}"
    token = _folder.set(folder)
    try:
        yield folder
    finally:
        _folder.reset(token)
        shutil.rmtree(folder, ignore_errors=True)


def scratch_folder() -> Path:
    """The current request's. A program that calls the app itself gets the system's."""
    folder = _folder.get(Path(tempfile.gettempdir()))
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def redirect_temporary_files(*modules: Any) -> None:
    """Have those of MONAI Label's modules made in the request's folder."""
    for module in modules:
        module.tempfile = SimpleNamespace(
            NamedTemporaryFile=lambda **options: tempfile.NamedTemporaryFile(dir=scratch_folder(), **options),  # noqa: SIM115
            TemporaryDirectory=lambda **options: tempfile.TemporaryDirectory(dir=scratch_folder(), **options),
        )


def remove_abandoned_scratch() -> None:
    """That of killed servers."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}.*.*"):
        if is_abandoned(folder, folder.name.split(".")[1]):
            shutil.rmtree(folder, ignore_errors=True)
