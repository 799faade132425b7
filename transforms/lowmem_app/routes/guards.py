"""Refuse a request that is too large, or that chooses code or a path outside the studies and the sessions.

MONAI Label joins several of a request's values to its folders unchecked, so its functions are wrapped.
"""

import functools
import inspect
import json
import os
import re
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request
from monailabel.endpoints import datastore, session, wsi_infer
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.task import AsyncTask
from starlette.types import Message, Receive

from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import spelt_extension
from lowmem_app.routes.origins import settle_access
from lowmem_app.tasks.scribbles import HISTOGRAM, MIXTURE
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import MOST_BYTES, is_plain_name, parse_params, require_plain_names, too_large

_MOST_TASK_BYTES = 16_000 if os.name == "nt" else 100_000  # a task gets its request on its command line
_MOST_FORM_BYTES = 3 * MOST_BYTES  # a URL-encoded byte may take three


def call_before(owner: Any, name: str, check: Callable[[dict[str, Any]], object]) -> None:
    """Call `check` before each call of `owner.name`. It gets the arguments by name, and may change them."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind(*args, **kwargs)
        arguments.apply_defaults()
        check(arguments.arguments)
        return function(*arguments.args, **arguments.kwargs)

    setattr(owner, name, checked)


def guard_routes() -> None:
    settle_access()
    call_before(datastore, "add_image", _name_and_check_scan)
    call_before(datastore, "save_label", _check_submit)
    for name in ("update_image_info", "update_label_info"):
        call_before(datastore, name, lambda arguments: parse_params(arguments["info"]))
    for name in ("get_session", "remove_session"):
        call_before(session, name, lambda arguments: require_plain_names(session_id=arguments["session_id"]))
    call_before(wsi_infer, "run_wsi_inference", _refuse_whole_slides)
    call_before(AsyncTask, "run", _check_task)
    # A session can be a tar archive, whose members and links may name any path.
    if hasattr(tarfile, "data_filter"):
        tarfile.TarFile.extraction_filter = staticmethod(tarfile.data_filter)
    else:
        call_before(session, "create_session", _refuse_archives)


async def with_checked_body(request: Request) -> Receive:
    """Check a body before FastAPI reads all of it into memory. The routes check the fields of a multipart body."""
    kind = request.headers.get("content-type", "").lower()
    if kind.startswith("multipart/form-data"):
        return request.receive
    is_form, body = kind.startswith("application/x-www-form-urlencoded"), bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > (_MOST_FORM_BYTES if is_form else MOST_BYTES):
            raise too_large()
    if not is_form and body.strip() != b"null":
        parse_params(bytes(body))
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive


def check_run(model: str, image: str, session_id: str, params: str, is_upload: bool) -> None:
    options = parse_params(params)
    if "label" in options and options.get("model", model) in (HISTOGRAM, MIXTURE):  # they would take it for a path
        raise HTTPException(400, "Send the scribbles as the file 'label', not in params.")
    require_plain_names(label_tag=options.get("label_tag"), session_id=session_id)
    if session_id:
        # MONAI Label would fall back on a scan of the same name, which need not be the same scan.
        if not ((sessions := app_instance().sessions()) is not None and sessions.get_session(session_id)):
            raise HTTPException(404, f"The session {session_id} has expired. Open the volume again.")
    elif "image" in options or not is_upload:
        _check_image(options.get("image", image))


def _check_task(arguments: Mapping[str, Any]) -> None:
    request = {**(arguments["request"] or {}), **(arguments["params"] or {})}
    if "bundle_path" in request:  # MONAI Label would put it on the task's PYTHONPATH
        raise HTTPException(400, "A request cannot set 'bundle_path'.")
    if len(json.dumps(request, default=str)) > _MOST_TASK_BYTES:
        raise HTTPException(413, f"The options of a task are too large. The limit is {_MOST_TASK_BYTES:,} bytes.")
    if isinstance(studies := app_instance().datastore(), Studies):
        with as_http_errors():
            studies.catalog.require_present()  # otherwise the task's process would create the folder anew
    gpus = request.get("gpus") or "all"
    if not (isinstance(gpus, str) and re.fullmatch(r"[\w, /-]+", gpus)):
        raise HTTPException(400, f'gpus cannot be {gpus!r}. Give all, or the GPU numbers as text, such as "0,1".')
    require_plain_names(label_tag=request.get("label_tag"))
    if not isinstance(images := request.get("images", ""), str):
        for image in images if isinstance(images, list) else [images]:
            _check_image(image)


def _name_and_check_scan(arguments: dict[str, Any]) -> None:
    """Name an uploaded scan. `Studies` checks the name later, since Slicer sends a DICOM slice under an unused path."""
    parse_params(arguments["params"])
    name = Path(arguments["file"].filename or "")
    extension = spelt_extension(name)
    if extension and not arguments["image"]:  # MONAI Label would cut it at its first dot
        arguments["image"] = name.name[: -len(extension)]
    if not isinstance(app_instance().datastore(), Studies):
        require_plain_names(image=arguments["image"])


def _check_submit(arguments: dict[str, Any]) -> None:
    parse_params(arguments["params"])
    require_plain_names(image=None if _is_scan_id(arguments["image"]) else arguments["image"], tag=arguments["tag"])


def _is_scan_id(image: str) -> bool:
    studies = app_instance().datastore()
    return isinstance(studies, Studies) and bool(studies.get_image_uri(image))


def _check_image(image: Any) -> None:
    """Refuse an image that is neither a scan's id nor the path of a file in the studies folder."""
    if not (isinstance(image, str) and image):
        raise HTTPException(400, "Name a scan with 'image', or send one as 'file' or as a session.")
    studies = app_instance().datastore()
    if _is_scan_id(image) or (is_plain_name(image) and not Path(image).exists()):
        return
    if not (isinstance(studies, Studies) and "\0" not in image and _is_in_studies(Path(image).absolute(), studies)):
        raise HTTPException(403, f"{image!r} is not in the studies folder. Give a scan's id, or upload the scan.")


def _is_in_studies(path: Path, studies: Studies) -> bool:
    """Judge a path by its text alone, since on Windows merely resolving it can contact another machine."""
    linked = (scan.resolve() for scan in studies.scans().values())
    return studies.holds(path) or path in linked


def _refuse_archives(arguments: Mapping[str, Any]) -> None:
    if arguments["uncompress"]:
        raise HTTPException(400, "This Python cannot unpack archives safely. Upload the files, or update Python.")


def _refuse_whole_slides(_: object) -> None:
    raise HTTPException(404, "This app serves no whole-slide images. Use POST /infer/MODEL.")
