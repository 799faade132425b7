"""Turn errors into HTTP replies, since a client shows a reply's body but nothing of a traceback."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastapi import HTTPException

from lowmem import LowmemError
from lowmem.utils.atomic import explaining_full_disk

logger = logging.getLogger(__name__)


@contextmanager
def as_http_errors() -> Iterator[None]:
    """Log a `LowmemError` or an `OSError` from the block, and raise it again with the status 400 or 500."""
    try:
        with explaining_full_disk(Path(tempfile.gettempdir())):  # code that writes elsewhere names its own path
            yield
    except (LowmemError, OSError) as error:
        reason = str(error).encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
        logger.error("%s", reason)
        raise HTTPException(400 if isinstance(error, LowmemError) else 500, reason) from error
