"""Write a file so that readers see the old content or the new, never a part."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from lowmem.errors import DiskError
from lowmem.utils.process_ids import is_abandoned, this_process

_DISK_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` if the block ends without an error."""
    with atomic_writes() as writing, writing(path) as file:
        yield file


@contextmanager
def atomic_writes() -> Iterator[Callable[[Path], AbstractContextManager[BinaryIO]]]:
    """Yield a function like `atomic_write`, whose files take their places only once all of them are whole."""
    partials: dict[Path, Path] = {}

    @contextmanager
    def writing(path: Path) -> Iterator[BinaryIO]:
        partials[partial := path.with_name(f".lowmem.{this_process()}.{uuid.uuid4().hex[:8]}.partial")] = path
        with explaining_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())

    try:
        yield writing
        for partial, path in partials.items():
            with explaining_full_disk(path):
                replace_patiently(partial, path)
    except OSError as error:
        if path_meant := partials.get(Path(str(error.filename))):
            error.filename = str(path_meant)
        raise
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn a full disk into a DiskError that names `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it
        if isinstance(cause, OSError) and cause.errno in _DISK_FULL:
            raise DiskError(f"Cannot write {path} ({cause.strerror}). Free some disk space.") from error
        raise


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=1, allow_nan=False).encode())


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as old, atomic_write(target) as new:
        shutil.copyfileobj(old, new)


def remove_abandoned(*folders: Path) -> None:
    """Delete the unfinished files that `atomic_write` left in these folders when its process was killed."""
    for folder in folders:
        for partial in folder.glob(".lowmem.*.*.partial"):
            if is_abandoned(partial, partial.name.split(".")[2]):
                with suppress(OSError):
                    partial.unlink()


def replace_patiently(source: Path, target: Path) -> None:
    # Windows refuses to replace a file while another process is reading it.
    for _ in range(50):
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(0.1)
    source.replace(target)
