"""No value in a request may choose code, or a path outside the studies and the sessions.

MONAI Label joins several of them to its folders unchecked, and has no hooks for this. So its functions are wrapped.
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

from fastapi import HTTPException
from monailabel.endpoints import datastore, session, wsi_infer
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.task import AsyncTask

from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import own_extension
from lowmem_app.tasks.scribbles import HISTOGRAM, MIXTURE
from lowmem_app.utils.http_errors import refusing
from lowmem_app.utils.params import check_names, is_plain, json_object

# A task gets its request on its command line.
_MOST_TASK_BYTES = 16_000 if os.name == "nt" else 100_000


def _before(owner: Any, name: str, check: Callable[[dict[str, Any]], object]) -> None:
    """Show the arguments of `owner.name`, by their names, to `check` before each call. It may change them."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind(*args, **kwargs)
        arguments.apply_defaults()
        check(arguments.arguments)
        return function(*arguments.args, **arguments.kwargs)

    setattr(owner, name, checked)


def guard_routes() -> None:
    _before(datastore, "add_image", _name_and_check_scan)
    _before(datastore, "save_label", _check_submit)
    for name in ("update_image_info", "update_label_info"):
        _before(datastore, name, lambda given: json_object(given["info"]))
    for name in ("get_session", "remove_session"):
        _before(session, name, lambda given: check_names(session_id=given["session_id"]))
    _before(wsi_infer, "run_wsi_inference", _refuse_slides)
    _before(AsyncTask, "run", lambda given: _check_task({**(given["request"] or {}), **(given["params"] or {})}))
    # A session can be a tar archive, whose members and links may name any path.
    if hasattr(tarfile, "data_filter"):
        tarfile.TarFile.extraction_filter = staticmethod(tarfile.data_filter)
    else:
        _before(session, "create_session", _refuse_archives)


def check_run(model: str, image: str, session_id: str, params: str, is_upload: bool) -> None:
    options = json_object(params)
    if "label" in options and options.get("model", model) in (HISTOGRAM, MIXTURE):  # which would take it for a path
        raise HTTPException(400, "Send the scribbles as the file 'label', not in params.")
    check_names(label_tag=options.get("label_tag"), session_id=session_id)
    if session_id:
        # MONAI Label would fall back on a scan of the same name, which need not be the same scan.
        if not ((sessions := app_instance().sessions()) is not None and sessions.get_session(session_id)):
            raise HTTPException(404, f"The session {session_id} has expired. Open the volume again.")
    elif "image" in options or not is_upload:
        _check_image(options.get("image", image))


def _check_task(request: Mapping[str, Any]) -> None:
    if "bundle_path" in request:  # which would be put on the task's PYTHONPATH
        raise HTTPException(400, "A request cannot set 'bundle_path'.")
    if len(json.dumps(request, default=str)) > _MOST_TASK_BYTES:
        raise HTTPException(413, f"The options of a task are too large. The limit is {_MOST_TASK_BYTES:,} bytes.")
    if isinstance(studies := app_instance().datastore(), Studies):
        with refusing():
            studies.catalog.require_present()  # or the task's process would make it anew
    gpus = request.get("gpus") or "all"
    if not (isinstance(gpus, str) and re.fullmatch(r"[\w, /-]+", gpus)):
        raise HTTPException(400, f'gpus cannot be {gpus!r}. Give all, or the cards\' numbers as text, such as "0,1".')
    check_names(label_tag=request.get("label_tag"))
    if not isinstance(images := request.get("images", ""), str):
        for image in images if isinstance(images, list) else [images]:
            _check_image(image)


def _name_and_check_scan(given: dict[str, Any]) -> None:
    """`Studies` checks the name itself. Slicer sends a DICOM slice under a path, which is not used."""
    json_object(given["params"])
    name = Path(given["file"].filename or "")
    extension = own_extension(name)
    if extension and not given["image"]:  # MONAI Label would cut it at its first dot
        given["image"] = name.name[: -len(extension)]
    if not isinstance(app_instance().datastore(), Studies):
        check_names(image=given["image"])


def _check_submit(given: dict[str, Any]) -> None:
    json_object(given["params"])
    check_names(image=None if _is_scan(given["image"]) else given["image"], tag=given["tag"])


def _is_scan(image: str) -> bool:
    studies = app_instance().datastore()
    return isinstance(studies, Studies) and bool(studies.get_image_uri(image))


def _check_image(image: Any) -> None:
    """A scan's id, or the path of a file in the studies."""
    if not (isinstance(image, str) and image):
        raise HTTPException(400, "Name a scan with 'image', or send one as 'file' or as a session.")
    studies = app_instance().datastore()
    if _is_scan(image) or (is_plain(image) and not Path(image).exists()):
        return
    if not (isinstance(studies, Studies) and "\0" not in image and _is_in(Path(image).absolute(), studies)):
        raise HTTPException(403, f"{image!r} is not in the studies folder. Give a scan's id, or upload the scan.")


def _is_in(path: Path, studies: Studies) -> bool:
    """By its text alone. On Windows, merely resolving a path can reach out to another machine."""
    linked = (scan.resolve() for scan in studies.scans().values())
    return studies.holds(path) or path in linked


def _refuse_archives(given: Mapping[str, Any]) -> None:
    if given["uncompress"]:
        raise HTTPException(400, "This Python cannot unpack archives safely. Upload the files, or update Python.")


def _refuse_slides(_: object) -> None:
    raise HTTPException(404, "This app serves no whole-slide images. Use POST /infer/MODEL.")
