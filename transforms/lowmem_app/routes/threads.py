"""Move MONAI Label's routes to threads. It does all their work on its event loop, where /info would have to wait."""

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
from starlette.types import ASGIApp, Receive, Scope, Send

from lowmem_app.routes.guards import with_checked_body
from lowmem_app.routes.origins import guards_every_route, require_same_origin
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import as_strict_json
from lowmem_app.utils.temp_files import new_temp_folder, redirect_temporary_files

_PREFIX = settings.MONAI_LABEL_API_STR


def add_route(path: str, endpoint: Callable[..., Any], **options: Any) -> None:
    """Put a route in front of MONAI Label's for that path, which stays to describe the API."""
    from monailabel.app import app  # only a server has one

    app.add_api_route(_PREFIX + path, endpoint, response_model=None, include_in_schema=False, **options)
    app.router.routes.insert(0, app.router.routes.pop())


def serve_in_threads(is_local: bool) -> None:
    """Give each request a thread and a temporary folder. Only a local datastore serves several requests at once."""
    from monailabel.app import app

    _move_to_threads(datastore, ("GET", "HEAD", "PUT", "DELETE"), take_turns=not is_local)
    _move_to_threads(session, ("PUT",), take_turns=False)
    for module in (activelearning, train, batch_infer, scoring):
        _move_to_threads(module, ("POST",), take_turns=True)
    for module in (train, batch_infer, scoring):
        _move_to_threads(module, ("DELETE",), take_turns=False)
    _move_to_threads(logs, ("GET",), take_turns=False)
    _move_to_threads(model, ("GET", "PUT", "DELETE"), take_turns=True)
    gc.freeze()  # otherwise each full collection stops all threads to walk through what torch has imported
    redirect_temporary_files(datastore, infer, session, sessions)
    app.router.middleware_stack = functools.partial(_middleware, app.router.middleware_stack)


def _move_to_threads(module: Any, methods: Collection[str], take_turns: bool) -> None:
    turn = asyncio.Lock() if take_turns else nullcontext()
    for route in reversed(module.router.routes):
        if route.methods <= set(methods):
            add_route(route.path, _in_a_thread(route.endpoint, turn), methods=route.methods)


def _in_a_thread(endpoint: Callable[..., Any], turn: Any) -> Callable[..., Any]:
    """Wrap an endpoint. The wrapper keeps its signature, and so its parameters and its check of the user's role."""

    def work(arguments: dict[str, Any]) -> Any:
        with as_http_errors():
            return as_strict_json(asyncio.run(endpoint(**arguments)))

    @functools.wraps(endpoint)
    async def threaded(**arguments: Any) -> Any:
        async with turn:
            return await run_in_threadpool(work, arguments)

    return threaded


async def _middleware(routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Check a request's origin and body, pass it on to the routes, and delete its temporary files afterwards."""
    if scope["type"] == "http" and guards_every_route():
        await require_same_origin(Request(scope))
    is_proxied = scope["path"].startswith(f"{_PREFIX}/proxy/")  # such a request goes to the DICOMweb archive
    if scope.get("method") in ("POST", "PUT") and not is_proxied:
        receive = await with_checked_body(Request(scope, receive))
    with new_temp_folder() as folder:
        try:
            await routes(scope, receive, send)
        finally:
            if folder.exists():  # deleting a large file takes a while
                await run_in_threadpool(shutil.rmtree, folder, ignore_errors=True)
