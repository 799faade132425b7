"""Replace the routes by which a client downloads a scan, a label or the records of the studies."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from fastapi.responses import FileResponse, Response
from monailabel.endpoints import datastore as routes
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.others.generic import file_checksum, get_mime_type
from starlette.types import Receive, Scope, Send

from lowmem import LowmemError
from lowmem.volumes.files import open_volume
from lowmem.volumes.names import DETACHED, LAYERED, extension_of
from lowmem_app.datastore.export import as_one_file
from lowmem_app.datastore.pairing import spelt_extension

_ALGORITHMS = ("SHA256", "SHA512", "MD5")
_PREDICTED = "original"  # the tag of the labels that a batch stores


class _Download(FileResponse):
    """This response says 404 if another client removes its file before that is opened."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except RuntimeError as error:
            if isinstance(error.__context__, FileNotFoundError):
                raise HTTPException(404, f"{self.filename} has just been removed.") from error
            raise


def serve_downloads() -> None:
    summary = routes.datastore

    def records_or_summary(output: Any = None) -> Any:
        """Send the records as the JSON in which they are kept, since Slicer asks for them at every Next Sample."""
        if output == routes.ResultType.all:
            return Response(app_instance().datastore().records_as_json(), media_type="application/json")
        return summary(output)

    routes.datastore = records_or_summary
    routes.download_image, routes.download_label = _download_scan, _download_label


def _download_scan(image: str, check_only: bool = False, check_sum: str | None = None) -> Any:
    scan = (studies := app_instance().datastore()).require(image)
    path = Path(studies.get_image_uri(scan.id) or scan.path)
    if check_sum:
        algorithm, _, digest = check_sum.rpartition(":")
        if (algorithm := algorithm or _ALGORITHMS[0]) not in _ALGORITHMS:
            raise HTTPException(400, f"A checksum cannot be {algorithm!r}. Choose from {', '.join(_ALGORITHMS)}.")
        if file_checksum(as_one_file(path), algorithm) != f"{algorithm}:{digest}":
            raise HTTPException(404, f"The scan {image!r} has another checksum.")
    return {} if check_only else _reply(scan.id, as_one_file(path))


def _download_label(label: str, tag: str, check_only: bool = False) -> Any:
    scan = (studies := app_instance().datastore()).require(label)
    if not (uri := tag and studies.get_label_uri(scan.id, tag)):
        raise HTTPException(404, f"The scan {label!r} has no label with the tag {tag!r}.")
    if check_only:
        return {}
    path = Path(uri)
    if path.is_dir() or (extension_of(path) in DETACHED and open_volume(path).channels > 1):
        raise HTTPException(400, f"The label of {label!r} is several files. GET /datastore/dataset has them.")
    if tag == _PREDICTED and extension_of(path) == ".nrrd" and _has_layers(path):
        return _reply(scan.id, path, LAYERED)  # Slicer reads layers only under this name.
    return _reply(scan.id, as_one_file(path) if extension_of(path) else path)


def _has_layers(path: Path) -> bool:
    with suppress(LowmemError):  # A file that cannot be read is sent as it is.
        label = open_volume(path)
        return label.channels > 1 and bool(label.segment_names)
    return False


def _reply(image_id: str, file: Path, extension: str = "") -> FileResponse:
    name = image_id + (extension or spelt_extension(file).lower())
    return _Download(file, media_type=get_mime_type(name), filename=name)
