"""Tell Slicer's requests from those of scripts, which may use the very same client.

That client sends no User-Agent. Slicer makes a new one for each request, and first asks `/auth/` whether to log in.
"""

import time
from contextvars import ContextVar
from functools import partial

from monailabel.config import settings
from starlette.types import ASGIApp, Receive, Scope, Send

_AUTH = f"{settings.MONAI_LABEL_API_STR}/auth/"
_FOLLOWS_SECONDS = 10
_host: ContextVar[str | None] = ContextVar("slicer", default=None)
_asked: dict[str, list[float]] = {}  # by host, the times of the questions that no request has followed yet


def recognise_slicer() -> None:
    from monailabel.app import app  # only a server has one

    app.router.middleware_stack = partial(_middleware, app.router.middleware_stack)


def slicer_host() -> str | None:
    """Return the address of the Slicer whose request is being served, or None if it is another client's."""
    return _host.get()


async def _middleware(routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    token = _host.set(_recognise(scope) if scope["type"] == "http" else None)
    try:
        await routes(scope, receive, send)
    finally:
        _host.reset(token)


def _recognise(scope: Scope) -> str | None:
    # Slicer's uploads go through another library, which does name itself.
    if scope["method"] != "PUT" and any(name == b"user-agent" for name, _ in scope["headers"]):
        return None
    host, now = (scope.get("client") or ("",))[0], time.monotonic()
    if scope["path"] == _AUTH:
        _asked[host] = [*(then for then in _asked.get(host, ()) if now - then < _FOLLOWS_SECONDS), now]
    elif scope["path"].startswith(_AUTH):  # it logs in, which may have waited for a password
        for times in filter(None, [_asked.get(host)]):
            times[-1] = now
    elif _asked.get(host) and now - _asked[host].pop() < _FOLLOWS_SECONDS:
        return host
    return None
