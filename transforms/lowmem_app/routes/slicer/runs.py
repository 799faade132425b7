"""Show a Run's warnings in place of its mask, and keep the mask for the next click."""

import json
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from fastapi import HTTPException, Response
from monailabel.interfaces.utils.app import app_instance

from lowmem import LowmemError
from lowmem.cache.keys import file_signature
from lowmem.volumes.files import open_volume
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.routes.run_records import runs
from lowmem_app.routes.slicer.dialogs import Told, dialog
from lowmem_app.routes.slicer.recognition import slicer_host
from lowmem_app.tasks.infer import LowmemInferTask
from lowmem_app.tasks.options import WARNING_DIALOG
from lowmem_app.utils.params import parse_params

_MOST_KEPT, _KEPT_SECONDS = 8, 3600
_told = Told(seconds=3600)
# Compressed masks and the times until which they count, the oldest first. Only the thread of the Runs uses this.
_kept: dict[Hashable, tuple[Response, float]] = {}


def with_warnings_first(
    run: Callable[[], Any], model: str, image: str, session_id: str, params: str, has_upload: bool
) -> Any:
    """Return the reply of `run`, unless it has new warnings and the request has the option that only Slicer is offered.

    The same request then gets the kept mask, for as long as the scan and the weights stay as they are.
    """
    options = parse_params(params)
    if options.get(WARNING_DIALOG) is not True:
        return run()
    task = app_instance()._infers.get(model)
    scan_version = None if has_upload else session_id or _version_of(image)
    # Slicer sends `reset_state` only with the first of two requests that are otherwise equal.
    request = (model, image, scan_version, json.dumps(options | {"reset_state": None}, sort_keys=True))
    kept, kept_until = _kept.pop((request, _weights_version(task)), (None, 0))
    if kept and time.monotonic() < kept_until:
        runs.note_reply(_params_in(kept))
        return kept
    reply, version = run(), _weights_version(task)  # the Run may have downloaded the weights
    if not (warnings := _params_in(reply).get("warnings")):
        return reply
    is_automatic = task.info()["type"] == "segmentation"
    # Through a tunnel, all people are one. So whoever waits for a whole Run is told of its scan, if it can be kept.
    occasion = object() if is_automatic and scan_version else (image, scan_version)
    if not (warnings := _news(warnings, task, (str(options.get("client_id"))[:100], model, version), occasion)):
        return reply
    if scan_version:
        _kept[request, version] = reply, time.monotonic() + _KEPT_SECONDS
        while len(_kept) > _MOST_KEPT:
            del _kept[next(iter(_kept))]
    button = "Run" if is_automatic else "Update"
    advice = f"Click {button} to get the mask{', which the server has kept' if scan_version else ''}."
    opening = "Nothing has failed. The mask is ready, but read this first:"
    return dialog(opening, warnings, f"{advice} To do without these messages, untick {WARNING_DIALOG} under Options.")


def _news(warnings: list[str], task: Any, user_and_weights: Hashable, occasion: Hashable) -> list[str]:
    """Return what has not been said on this occasion. What holds for every scan is said once an hour, and last."""
    key = (slicer_host(), user_and_weights)
    general = task.general_warnings() if isinstance(task, LowmemInferTask) else set()
    in_order = sorted(warnings, key=general.__contains__)
    return _told.news({text: key if text in general else (key, occasion) for text in in_order})


def _params_in(reply: Any) -> dict[str, Any]:
    """Return the JSON that is the first part of a reply with a mask. It has no line break."""
    if not (isinstance(reply, Response) and str(reply.media_type).startswith("multipart/")):
        return {}
    body = bytes(reply.body)
    start = body.index(b"\r\n\r\n") + 4
    return json.loads(body[start : body.index(b"\r\n", start)])


def _version_of(image: str) -> str:
    """Look at the scan's files themselves. The catalog can be minutes behind on a network drive."""
    if isinstance(studies := app_instance().datastore(), Studies | ArchiveStudies):
        with suppress(LowmemError, OSError, HTTPException):  # The Run says why.
            return file_signature(*open_volume(studies.require(image).path).files)
    return ""


def _weights_version(task: Any) -> str:
    stages = task.stages if isinstance(task, LowmemInferTask) else ()
    return file_signature(*filter(None, (stage.weights_path() for stage in stages)))
