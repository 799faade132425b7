"""Pass OHIF's requests on to the archive. MONAI Label's proxy drops their query, and so mixes up patients."""

import logging
import tempfile
from collections.abc import Iterator
from typing import IO
from urllib.parse import quote

import requests
from fastapi import HTTPException, Request
from fastapi.responses import StreamingResponse
from monailabel.config import settings
from monailabel.endpoints import proxy
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from lowmem.archive.connection import ArchiveError
from lowmem.archive.transfer import CHUNK_BYTES
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.utils.temp_files import temp_folder

logger = logging.getLogger(__name__)

_FIRST_LIST_SECONDS = 5  # Slicer reads the counts once, when it connects.
_OF_CONTENT = ("content-type", "content-encoding")
# A user's cookies and token are meant for this server, and stay here.
_REQUEST_HEADERS = (*_OF_CONTENT, "accept", "accept-charset", "accept-encoding", "range", "if-none-match")
_REPLY_HEADERS = (
    *(*_OF_CONTENT, "content-length", "content-range", "content-location", "content-disposition"),
    *("cache-control", "etag", "expires", "last-modified", "retry-after", "vary", "warning"),
)
_BAD_GATEWAY = 502


def serve_archive(archive: ArchiveStudies) -> None:
    """Start to keep the archive's lists current, and to pass requests on to it."""
    logging.getLogger("dicomweb_client").setLevel(logging.WARNING)  # It would log each page of each listing.
    archive.index.serve(_FIRST_LIST_SECONDS)
    for path in archive.unsent():
        logger.warning("The archive has not taken the Submit %s. Send it with 'lowmem archive store'.", path)
    _replace_proxy(archive)


def _replace_proxy(archive: ArchiveStudies) -> None:
    """Replace the function behind MONAI Label's routes, which keep their check of the user's role."""
    connection = archive.connection
    session = requests.Session()  # The connection itself would turn some statuses into errors, and repeat requests.
    timeout = max(connection.timeout, settings.MONAI_LABEL_DICOMWEB_PROXY_TIMEOUT)

    def send(request: Request, url: str, body: IO[bytes] | None) -> requests.Response:
        headers = {"accept-encoding": "identity"} | {
            name: ", ".join(values) for name in _REQUEST_HEADERS if (values := request.headers.getlist(name))
        }
        try:
            return session.request(
                request.method,
                url,
                headers=headers,
                data=body,
                auth=connection.auth,
                timeout=timeout,
                stream=True,
                allow_redirects=body is None,
            )
        except requests.RequestException as error:
            raise HTTPException(_BAD_GATEWAY, str(connection.broken(error))) from None
        except ArchiveError as error:
            raise HTTPException(_BAD_GATEWAY, str(error)) from None

    async def proxy_dicom(request: Request, op: str, path: str) -> StreamingResponse:
        if ".." in path.replace("\\", "/").split("/"):  # The login may open more of that host than its DICOMweb.
            raise HTTPException(400, "A path in the archive cannot hold '..'.")
        service = "wado" if op == "qido" and path.endswith("metadata") else op  # Some versions of OHIF ask there.
        query = request.scope["query_string"].decode("latin-1")
        url = f"{connection.url_of(service)}/{quote(path, safe='/,:^')}{'?' * bool(query)}{query}"
        if request.method != "POST":
            return _streamed(await run_in_threadpool(send, request, url, None))
        # Archives want to know a body's length beforehand, so it waits on the disk.
        with tempfile.TemporaryFile(dir=temp_folder()) as body:
            async for chunk in request.stream():
                await run_in_threadpool(body.write, chunk)
            body.seek(0)
            reply = await run_in_threadpool(send, request, url, body)
        archive.index.expire()
        return _streamed(reply)

    proxy.proxy_dicom = proxy_dicom


def _streamed(reply: requests.Response) -> StreamingResponse:
    def chunks() -> Iterator[bytes]:
        with reply:
            yield from reply.raw.stream(CHUNK_BYTES, decode_content=False)

    headers = {name: reply.headers[name] for name in _REPLY_HEADERS if name in reply.headers}
    return StreamingResponse(chunks(), reply.status_code, headers, background=BackgroundTask(reply.close))
