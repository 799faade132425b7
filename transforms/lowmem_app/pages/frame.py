"""Add the routes of the pages, with what they share: the login, the guard against other sites, and the templates.

A page itself holds no data, since a browser sends no token when it opens one. Its script fetches all the rest.
"""

import functools
import hashlib
import inspect
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from fastapi import Depends, HTTPException, Response
from fastapi.responses import HTMLResponse, JSONResponse
from monailabel.config import settings
from monailabel.endpoints.user.auth import RBAC
from monailabel.interfaces.utils.app import app_instance
from starlette.concurrency import run_in_threadpool

from lowmem.reporting.pages import css_colour
from lowmem.utils.progress import duration_text
from lowmem.utils.units import size_text
from lowmem_app.routes.origins import require_same_origin
from lowmem_app.routes.threads import add_route
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import as_strict_json

USER = settings.MONAI_LABEL_AUTH_ROLE_USER
ANNOTATOR = settings.MONAI_LABEL_AUTH_ROLE_ANNOTATOR
ADMIN = settings.MONAI_LABEL_AUTH_ROLE_ADMIN

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}  # Windows may have registered others.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:; "
    "connect-src 'self'; form-action 'none'; base-uri 'self'; frame-ancestors 'none'"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _within_studies(text: str) -> str:
    """Shorten the paths in a message to what follows the studies folder."""
    return re.sub(rf"(?<!\S){re.escape(app_instance().studies + os.sep)}", "", text)


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "colour": css_colour,
    "size": size_text,
    "within_studies": _within_studies,
    "clock": duration_text,
    "time": lambda seconds: f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}",
    "id": lambda text: hashlib.sha256(ascii(text).encode()).hexdigest()[:12],
}


def render(template: str, **values: Any) -> HTMLResponse:
    """Fill in a template. Names stay text whatever they hold, even if they are not UTF-8."""
    return HTMLResponse(_templates.get_template(template).render(values).encode(errors="backslashreplace"))


def add_page(path: str, template: str, values: Callable[[], dict[str, Any]] = dict) -> None:
    """Serve a page to anyone. Its links start from `root`, which is relative, so that a proxy may move the server."""
    root = "../" * (path.count("/") - 1) or "./"
    add_page_route(path, lambda: render(template, root=root, **values()), role=None)


def add_page_route(path: str, endpoint: Callable[..., Any], method: str = "GET", role: str | None = USER) -> None:
    """Serve a page's data or one of its buttons, to this server's own pages and to users who have `role`.

    `endpoint` has FastAPI's parameters, and returns a response or what JSON can hold. Unless it is a coroutine
    function, it runs in a thread.
    """

    @functools.wraps(endpoint)
    async def answer(**arguments: Any) -> Response:
        with as_http_errors():
            is_async = inspect.iscoroutinefunction(endpoint)
            reply = await (endpoint(**arguments) if is_async else run_in_threadpool(endpoint, **arguments))
        response = reply if isinstance(reply, Response) else JSONResponse(as_strict_json(reply))
        response.headers.update(_HEADERS)
        return response

    checks = [Depends(require_same_origin), *([Depends(RBAC(role))] if role else [])]
    add_route(path, answer, methods=[method], dependencies=checks)


def serve_shared_files() -> None:
    add_page_route("/pages/{name}", _shared_file, role=None)


def _shared_file(name: str) -> Response:
    if not (file := next((each for each in (_FOLDER / "static").iterdir() if each.name == name), None)):
        raise HTTPException(404, f"The pages have no file {name!r}.")
    return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix])
