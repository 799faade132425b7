"""Show a Run's warnings in place of its mask, and keep the mask for the next click."""

import json
from collections.abc import Callable, Hashable
from typing import Any

from fastapi import Response
from monailabel.interfaces.utils.app import app_instance

from lowmem.cache.keys import file_signature
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.routes.run_records import runs
from lowmem_app.routes.slicer.dialogs import Told, dialog
from lowmem_app.routes.slicer.recognition import slicer_host
from lowmem_app.tasks.infer import LowmemInferTask
from lowmem_app.tasks.options import WARNING_DIALOG
from lowmem_app.utils.params import parse_params

_MOST_KEPT = 8
_told = Told(seconds=3600)
_kept: dict[Hashable, Response] = {}  # compressed masks, the oldest first. Only the thread of the Runs uses this.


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
    reply = _kept.pop((request, _weights_version(task)), None) or run()
    if not (result := _params_in(reply)):
        return reply
    runs.note_reply(result)
    if not (warnings := _news(result.get("warnings", []), task, (image, scan_version), options.get("client_id"))):
        return reply
    if scan_version:
        _kept[request, _weights_version(task)] = reply  # the Run may have downloaded the weights
        while len(_kept) > _MOST_KEPT:
            del _kept[next(iter(_kept))]
    button = "Run" if task.info()["type"] == "segmentation" else "Update"
    advice = f"Click {button} to get the mask{', which the server has kept' if scan_version else ''}."
    opening = "Nothing has failed. The mask is ready, but read this first:"
    return dialog(opening, warnings, f"{advice} To do without these messages, untick {WARNING_DIALOG} under Options.")


def _news(warnings: list[str], task: Any, scan: Hashable, client_id: Any) -> list[str]:
    """Return what this person has not been told of this scan. What holds for every scan is said only once."""
    person = (slicer_host(), str(client_id)[:100])
    fresh = _told.news(dict.fromkeys(warnings, (person, scan)))
    general = task.general_warnings() if fresh and isinstance(task, LowmemInferTask) else ()
    return [text for text in fresh if text not in general or _told.news({text: person})]


def _params_in(reply: Any) -> dict[str, Any]:
    """Return the JSON that is the first part of a reply with a mask. It has no line break."""
    if not (isinstance(reply, Response) and str(reply.media_type).startswith("multipart/")):
        return {}
    body = bytes(reply.body)
    start = body.index(b"\r\n\r\n") + 4
    return json.loads(body[start : body.index(b"\r\n", start)])


def _version_of(image: str) -> str:
    studies = app_instance().datastore()
    return studies.signature(image) if isinstance(studies, Studies | ArchiveStudies) else ""


def _weights_version(task: Any) -> str:
    stages = task.stages if isinstance(task, LowmemInferTask) else ()
    return file_signature(*filter(None, (stage.weights_path() for stage in stages)))
