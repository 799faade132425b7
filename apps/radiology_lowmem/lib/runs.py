"""Run in a thread of its own, so that the server answers meanwhile. MONAI Label's route would block its event loop."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import BackgroundTasks, Depends, File, Form, HTTPException, Request, UploadFile
from monailabel.config import settings
from monailabel.endpoints.infer import ResultType, run_inference
from monailabel.endpoints.user.auth import RBAC

from lib.guards import check_run
from lib.refusals import deleting_uploads
from lowmem.memory.ram import release_ram
from lowmem.progress import CancelledError, cancelled_by

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_CLIENT_HUNG_UP = 499
# Runs take turns: each plans for the memory that is free when it starts.
_thread = ThreadPoolExecutor(1, thread_name_prefix="Run")


def serve_runs_in_a_thread() -> None:
    """Put our route before MONAI Label's, which stays for the API's description."""
    from monailabel.app import app  # only a server has one

    app.add_api_route(
        f"{settings.MONAI_LABEL_API_STR}/infer/{{model}}",
        _run,
        methods=["POST"],
        dependencies=[Depends(RBAC(settings.MONAI_LABEL_AUTH_ROLE_USER))],
        response_model=None,
        include_in_schema=False,
    )
    app.router.routes.insert(0, app.router.routes.pop())


async def _run(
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
    check_run(image, session_id, params, is_upload=file is not None)
    hung_up = threading.Event()

    def work() -> Any:
        try:
            with cancelled_by(hung_up), deleting_uploads(cleanup):
                return run_inference(cleanup, model, image, session_id, params, file, label, output)
        finally:
            release_ram()

    reply = asyncio.wrap_future(_thread.submit(work))
    try:
        while not (await asyncio.wait([reply], timeout=_POLL_SECONDS))[0]:
            if await request.is_disconnected():
                hung_up.set()
        return reply.result()
    except CancelledError as error:
        logger.info("The Run on %s is cancelled, since its client has hung up.", image or "an upload")
        raise HTTPException(_CLIENT_HUNG_UP, "The Run was cancelled.") from error
    finally:
        hung_up.set()  # should the server be shutting down
