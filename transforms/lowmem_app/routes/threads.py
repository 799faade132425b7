"""Keep the server answering. MONAI Label does the work of every route on its event loop, where /info would wait."""

import asyncio
import functools
import gc
import shutil
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

from fastapi import Request
from monailabel.config import settings
from monailabel.endpoints import activelearning, batch_infer, datastore, infer, logs, model, scoring, session, train
from monailabel.utils import sessions
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowmem_app.utils.http_errors import refusing
from lowmem_app.utils.params import MOST_BYTES, as_strict_json, json_object, too_large
from lowmem_app.utils.temp_files import redirect_temporary_files, scratch_space

_FORM_BYTES = 3 * MOST_BYTES  # a URL-encoded byte may take three


def add_route(path: str, endpoint: Callable[..., Any], **options: Any) -> None:
    """Put it before MONAI Label's, which stays for the API's description."""
    from monailabel.app import app  # only a server has one

    app.add_api_route(
        f"{settings.MONAI_LABEL_API_STR}{path}", endpoint, response_model=None, include_in_schema=False, **options
    )
    app.router.routes.insert(0, app.router.routes.pop())


def serve_in_threads(is_local: bool) -> None:
    """Of the datastores, only a local one can serve several requests at once."""
    from monailabel.app import app

    _move_to_threads(datastore, ("GET", "HEAD", "PUT", "DELETE"), take_turns=not is_local)
    _move_to_threads(session, ("PUT",), take_turns=False)
    for module in (activelearning, train, batch_infer, scoring):
        _move_to_threads(module, ("POST",), take_turns=True)
    _move_to_threads(train, ("DELETE",), take_turns=False)
    _move_to_threads(logs, ("GET",), take_turns=False)
    _move_to_threads(model, ("GET", "PUT", "DELETE"), take_turns=True)
    gc.freeze()  # or every full collection would stop all threads for a walk through what torch has imported
    redirect_temporary_files(datastore, infer, session, sessions)
    app.router.middleware_stack = functools.partial(_serve, app.router.middleware_stack)


def _move_to_threads(module: Any, methods: Collection[str], take_turns: bool) -> None:
    turn = asyncio.Lock() if take_turns else nullcontext()
    for route in reversed(module.router.routes):
        if route.methods <= set(methods):
            add_route(route.path, _in_a_thread(route.endpoint, turn), methods=route.methods)


def _in_a_thread(endpoint: Callable[..., Any], turn: Any) -> Callable[..., Any]:
    """With the endpoint's signature, and so with its parameters and its check of the user's role."""

    def work(arguments: dict[str, Any]) -> Any:
        with refusing():
            return as_strict_json(asyncio.run(endpoint(**arguments)))

    @functools.wraps(endpoint)
    async def threaded(**arguments: Any) -> Any:
        async with turn:
            return await run_in_threadpool(work, arguments)

    return threaded


async def _serve(routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    is_proxied = scope["path"].startswith(f"{settings.MONAI_LABEL_API_STR}/proxy/")  # to the DICOMweb archive
    if scope.get("method") in ("POST", "PUT") and not is_proxied:
        receive = await _with_checked_body(Request(scope, receive))
    with scratch_space() as folder:
        try:
            await routes(scope, receive, send)
        finally:
            if folder.exists():  # deleting a large file takes a while
                await run_in_threadpool(shutil.rmtree, folder, ignore_errors=True)


async def _with_checked_body(request: Request) -> Receive:
    """Before FastAPI reads all of it into memory. The fields of a multipart body are checked by their routes."""
    kind = request.headers.get("content-type", "").lower()
    if kind.startswith("multipart/form-data"):
        return request.receive
    is_form, body = kind.startswith("application/x-www-form-urlencoded"), bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > (_FORM_BYTES if is_form else MOST_BYTES):
            raise too_large()
    if not is_form and body.strip() != b"null":
        json_object(bytes(body))
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive
