"""Get the reason for a refusal to the client, which shows an HTTP error's body but nothing of a traceback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.task import AsyncTask
from monailabel.utils.async_tasks.utils import processes

from lowmem import LowmemError

logger = logging.getLogger(__name__)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except (LowmemError, OSError) as error:
        logger.error("%s", error)
        raise HTTPException(400 if isinstance(error, LowmemError) else 500, str(error)) from error


def check_train_requests() -> None:
    """Have the app's `check_train` see each Train request while the client still waits for the reply.

    MONAI Label offers no hook for this: it first shows the options to the app in a subprocess, whose
    early failure Slicer presents as a finished run.
    """
    run = AsyncTask.run

    def checked_run(
        method: str, request: Any = None, params: Any = None, force_sync: bool = False, enqueue: bool = False
    ) -> Any:
        if method == "train" and (enqueue or not processes(method)):  # otherwise the reply is "busy"
            app_instance().check_train({**(request or {}), **(params or {})})
        with refusing():
            return run(method, request, params, force_sync, enqueue)

    AsyncTask.run = staticmethod(checked_run)
