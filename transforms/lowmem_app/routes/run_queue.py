"""Queue Runs in a thread of their own, so that the server answers meanwhile. MONAI Label's route would block it."""

import asyncio
import contextvars
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import BackgroundTasks, Depends, File, Form, HTTPException, Request, UploadFile
from monailabel.config import settings
from monailabel.endpoints.infer import ResultType, run_inference
from monailabel.endpoints.user.auth import RBAC
from starlette.concurrency import run_in_threadpool

from lowmem.devices.openmp import shorten_spinning
from lowmem.devices.ram import release_ram
from lowmem.inference.segment import prepare
from lowmem.models.model import Model
from lowmem.utils.progress import CancelledError, cancelled_by
from lowmem_app.datastore.pairing import DICOM
from lowmem_app.routes.guards import check_run
from lowmem_app.routes.run_records import runs
from lowmem_app.routes.slicer.runs import with_warnings_first
from lowmem_app.routes.threads import add_route
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import parse_params

logger = logging.getLogger(__name__)

T = TypeVar("T")
_POLL_SECONDS = 0.2
_CLIENT_HUNG_UP = 499
# Runs take turns: each plans for the memory that is free when it starts.
_thread = ThreadPoolExecutor(1, thread_name_prefix="Run")


class _Prefetcher:
    """The prefetcher caches the scan that Next Sample has just opened. It waits its turn among the Runs."""

    def __init__(self) -> None:
        self._image, self._superseded = "", threading.Event()

    def start(self, image: str, scan: Path, model: Model) -> None:
        self._superseded.set()
        self._image, self._superseded = image, threading.Event()
        _thread.submit(self._prepare, scan, model, self._superseded)

    def give_way_to(self, image: str) -> None:
        """Cancel the caching, unless the Run on `image` needs that same scan."""
        if image != self._image:
            self._superseded.set()

    @staticmethod
    def _prepare(scan: Path, model: Model, superseded: threading.Event) -> None:
        try:
            with suppress(CancelledError), cancelled_by(superseded):
                prepare(scan, model)
        except Exception as error:  # a Run will meet the same error, and report it
            logger.warning("%s is not cached ahead of its Run. %s", scan.name, error)
        release_ram()


prefetcher = _Prefetcher()


def serve_runs_in_a_thread() -> None:
    dependencies = [Depends(RBAC(settings.MONAI_LABEL_AUTH_ROLE_USER))]
    add_route("/infer/{model}", _infer_route, methods=["POST"], dependencies=dependencies)


async def _infer_route(
    request: Request,
    cleanup: BackgroundTasks,
    model: str,
    image: str = "",
    session_id: str = "",
    params: Annotated[str, Form()] = "{}",
    file: Annotated[UploadFile | None, File()] = None,
    label: Annotated[UploadFile | None, File()] = None,
    output: ResultType | None = None,
) -> Any:
    await run_in_threadpool(check_run, model, image, session_id, params, is_upload=file is not None)
    if is_seg := output == ResultType.dicom_seg:  # MONAI Label would convert the mask with dcmqi.
        params, output = json.dumps(parse_params(params) | {"result_extension": DICOM}), ResultType.image
    work = partial(run_inference, cleanup, model, image, session_id, params, file, label, output)
    work = partial(with_warnings_first, work, model, image, session_id, params, has_upload=bool(file or label))
    reply = await run_in_turn(request, work, scan=image or (file and file.filename) or "an upload", model=model)
    if is_seg:
        reply.headers["Content-Type"] = "application/dicom"
    return reply


async def run_in_turn(request: Request, work: Callable[[], T], scan: str, model: str) -> T:
    """Do the work of a Run when its turn comes. It is cancelled if the client hangs up, or on the status page."""
    shorten_spinning()  # MONAI Label has imported torch before the app.
    prefetcher.give_way_to(scan)
    run, has_hung_up = runs.add(scan, model), False

    def recorded_work() -> T:
        try:
            with runs.running(run), as_http_errors():
                return work()
        finally:
            release_ram()

    reply = asyncio.wrap_future(_thread.submit(contextvars.copy_context().run, recorded_work))
    try:
        while not (await asyncio.wait([reply], timeout=_POLL_SECONDS))[0]:
            if has_hung_up := await request.is_disconnected():
                run.cancel.set()
        return reply.result()
    except CancelledError as error:
        if not has_hung_up:
            raise HTTPException(409, "The Run was stopped on the server's status page.") from error
        logger.info("The Run on %s is cancelled, since its client has hung up.", scan)
        raise HTTPException(_CLIENT_HUNG_UP, "The Run was cancelled.") from error
    finally:
        run.cancel.set()  # in case the server is shutting down
