"""The proxy passes a request on as it came, and the archive's answer back as that comes."""

import gzip
import socket
import threading

import pytest
import requests
import uvicorn
from fastapi import FastAPI
from monailabel.config import settings
from monailabel.endpoints import proxy

from lowmem.archive.transfer import CHUNK_BYTES
from lowmem.cache.store import Cache
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.routes.proxy import serve_archive
from tests.app.clients import wait_for
from tests.archive.fake import FakeArchive


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    """Yield an archive, and the address of MONAI Label's routes of the proxy."""
    with (
        FakeArchive() as archive,
        pytest.MonkeyPatch.context() as patch,
        socket.create_server(("127.0.0.1", 0)) as port,
    ):
        patch.setenv("no_proxy", "*")
        patch.setattr(proxy, "proxy_dicom", proxy.proxy_dicom)
        own = {"DICOMWEB_CACHE_PATH": str(tmp_path_factory.mktemp("proxy")), "WADO_PREFIX": "rs"}
        for name, value in (own | {"DICOMWEB_USERNAME": "a", "DICOMWEB_PASSWORD": "b"}).items():
            patch.setattr(settings, f"MONAI_LABEL_{name}", value)
        serve_archive(ArchiveStudies(archive.url, Cache))
        (app := FastAPI()).include_router(proxy.router)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        (thread := threading.Thread(target=server.run, args=[[port]], daemon=True)).start()
        wait_for(lambda: server.started, 30)
        yield archive, f"http://127.0.0.1:{port.getsockname()[1]}/proxy/dicom"
        server.should_exit = True
        thread.join(30)


@pytest.mark.parametrize("status", [200, 206, 401, 404, 503])
def test_the_query_the_headers_and_the_status_pass(proxied, status):
    archive, url = proxied
    kind = 'multipart/related; type="application/dicom"; boundary=a'
    headers = {"Content-Type": kind, "Content-Encoding": "gzip", "Set-Cookie": "the=archives"}
    archive.interfere = lambda _: (status, headers, gzip.compress(b"content"))
    query = "PatientID=Zo%C3%AB%20A%2BB%26C%2C*&includefield=1&includefield=2&empty=&a+b"
    sent = {"Accept": "application/dicom+json; q=0.9, */*", "Authorization": "Bearer mine", "Cookie": "my=own"}
    reply = requests.get(f"{url}/qido/studies?{query}", headers=sent)
    request = archive.requests[-1]
    assert request.path == f"/web/studies?{query}"
    assert (request.headers["Accept"], request.headers["Authorization"]) == (sent["Accept"], "Basic YTpi")
    assert "my=own" not in request.headers.get("Cookie", "")
    assert (reply.status_code, reply.headers["Content-Type"], reply.content) == (status, kind, b"content")
    assert not reply.cookies


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("wado/studies/1/frames/1,2", "rs/studies/1/frames/1,2"),
        ("qido/1/metadata", "rs/1/metadata"),
        ("a%3Fb", "a%3Fb"),
    ],
)
def test_a_path_goes_to_its_service(proxied, path, expected):
    archive, url = proxied
    archive.interfere = lambda _: (204, {}, b"")
    assert requests.get(f"{url}/{path}").status_code == 204
    assert archive.requests[-1].path == f"/web/{expected}"


def test_a_path_stays_within_the_archives_address(proxied):
    archive, url = proxied
    count = len(archive.requests)
    assert requests.get(f"{url}/qido/..%2Fpatients").status_code == 400
    assert len(archive.requests) == count


def test_a_store_passes(proxied):
    archive, url = proxied
    archive.interfere, body = lambda _: (409, {}, b"refused"), bytes(range(256)) * 5000
    reply = requests.post(f"{url}/stow/studies", data=iter([body]), headers={"Content-Type": "multipart/related"})
    assert (reply.status_code, reply.content) == (409, b"refused")
    assert (archive.requests[-1].body, archive.requests[-1].headers["Content-Type"]) == (body, "multipart/related")


def test_the_start_of_an_answer_arrives_before_its_end_is_sent(proxied):
    archive, url = proxied
    has_start, waits = threading.Event(), []

    def slowly(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(2 * CHUNK_BYTES))
        waits.append(has_start.wait(30))
        return 200, {}, b"the end"

    archive.interfere = slowly
    chunks = requests.get(f"{url}/wado/studies/1", stream=True).iter_content(1024)
    next(chunks)
    has_start.set()
    assert b"".join(chunks).endswith(b"the end") and waits == [True]


def test_an_archive_that_hangs_up_is_named(proxied):
    archive, url = proxied
    archive.interfere = lambda request: request.connection.shutdown(socket.SHUT_RDWR) or (200, {}, b"")
    reply = requests.get(f"{url}/qido/studies")
    assert reply.status_code == 502 and archive.url in reply.text
