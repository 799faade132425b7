"""Get the reason for a refusal to the client, which shows an HTTP error's body but nothing of a traceback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import BackgroundTasks, HTTPException

from lowmem import LowmemError

logger = logging.getLogger(__name__)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except (LowmemError, OSError) as error:
        logger.error("%s", error)
        raise HTTPException(400 if isinstance(error, LowmemError) else 500, str(error)) from error


@contextmanager
def deleting_uploads(cleanup: BackgroundTasks | None) -> Iterator[None]:
    """MONAI Label deletes a request's files after its reply, and so not after a refusal."""
    try:
        yield
    except Exception:
        for task in cleanup.tasks if cleanup else []:
            task.func(*task.args, **task.kwargs)
        raise
