"""Other sites are refused, programs and the server's own pages pass, and an open server says so. Nothing listens."""

import functools
import os
import sys
import types
from pathlib import Path

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from monailabel.config import settings
from pydantic import AnyHttpUrl

from lowmem.utils.origins import ALLOWED_ORIGINS
from lowmem_app.routes import origins, threads
from lowmem_app.server.listening import announcement

LOCAL, LAN = "127.0.0.1:8000", "ward7:8000"
LINK = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate", "sec-fetch-dest": "document"}
START = ["main.py", "start_server", "--app", "app", "--studies", "scans", "--conf", "models", "a"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != ALLOWED_ORIGINS})
    monkeypatch.setattr(sys, "argv", [*START, "--host", "127.0.0.1"])


@pytest.mark.parametrize(
    ("method", "host", "headers", "passes"),
    [
        ("POST", LOCAL, {}, True),  # Slicer
        ("GET", "localhost:8000", {"sec-fetch-site": "none"}, True),  # a typed address
        ("POST", "[::1]:8000", {"sec-fetch-site": "same-origin", "origin": "http://[::1]:8000"}, True),
        ("POST", "localhost:9000", {"sec-fetch-site": "same-origin", "origin": "http://localhost:9000"}, True),  # SSH
        ("GET", LOCAL, LINK, True),
        ("POST", LOCAL, LINK | {"origin": "https://other.example"}, False),  # a form
        ("GET", LOCAL, LINK | {"sec-fetch-dest": "iframe"}, False),
        ("GET", LOCAL, {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors", "sec-fetch-dest": "image"}, False),
        ("GET", LOCAL, {"sec-fetch-site": "same-site", "origin": "http://127.0.0.1:3000"}, False),
        ("GET", "other.example:8000", {}, False),  # DNS rebinding
        ("GET", "localhost.other.example:8000", {}, False),
        ("GET", "127.0.0.1.other.example", {"sec-fetch-site": "same-origin"}, False),
        ("POST", LAN, {}, True),
        ("POST", LAN, {"origin": "http://ward7:8000"}, True),
        ("POST", LAN, {"origin": "http://ward7:3000"}, False),
        ("POST", LAN, {"origin": "http://ward7"}, False),
        ("GET", LAN, {"origin": "http://other.example:8000"}, False),
        ("POST", LAN, {"origin": "null"}, False),
    ],
)
def test_who_passes(method, host, headers, passes):
    assert (origins.refusal(method, headers | {"host": host}, [], is_private=host != LAN) is None) == passes


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"host": LOCAL, "sec-fetch-site": "same-site", "origin": "http://127.0.0.1:3000"}, "http://127.0.0.1:3000"),
        ({"host": "Proxy.example", "sec-fetch-site": "same-origin"}, "https://proxy.example"),
        ({"host": LOCAL, "origin": "http://proxy.example"}, "http://proxy.example"),  # this proxy rewrites Host
    ],
)
def test_the_way_out_that_a_refusal_names_works(headers, allowed):
    assert "--allow-origin" in origins.refusal("POST", headers, ["https://other.example"], is_private=True)
    assert origins.refusal("POST", headers, [allowed], is_private=True) is None


def statuses(origin):
    """POST a form from `origin` to a route like MONAI Label's, and to one like a page's."""
    app = FastAPI()
    app.post("/train")(lambda: {})
    app.post("/button", dependencies=[Depends(origins.require_same_origin)])(lambda: {})
    app.router.middleware_stack = functools.partial(threads._middleware, app.router.middleware_stack)
    client = TestClient(app, f"http://{LOCAL}", headers={"Origin": origin})
    return [client.post(path, data={"a": "b"}).status_code for path in ("/train", "/button")]


def test_monai_labels_routes_refuse_other_sites_only_once_the_variable_is_set():
    origins.settle_access()
    assert statuses("http://localhost:3000") == [200, 403]
    os.environ[ALLOWED_ORIGINS] = ""
    assert (statuses("http://localhost:3000"), statuses(f"http://{LOCAL}")) == ([403, 403], [200, 200])
    os.environ[ALLOWED_ORIGINS] = "http://localhost:3000"
    assert (statuses("http://localhost:3000"), statuses("http://localhost:3001")) == ([200, 200], [403, 403])


def test_monai_labels_own_list_holds_for_simple_posts_too(monkeypatch):
    named = [AnyHttpUrl("http://localhost:3000")]
    monkeypatch.setattr(settings, "MONAI_LABEL_CORS_ORIGINS", named)
    monkeypatch.setitem(sys.modules, "monailabel.app", app := types.SimpleNamespace(origins=list(map(str, named))))
    origins.settle_access()
    assert (statuses("http://localhost:3000"), statuses("http://localhost:3001")) == ([200, 200], [403, 403])
    assert app.origins == ["http://localhost:3000"]


@pytest.mark.parametrize(
    ("arguments", "has_login", "place"),
    [
        (START, False, "every interface"),
        ([*START, "-i", "::"], False, "every interface"),
        ([*START, "--host=192.0.2.7"], False, "192.0.2.7"),
        (["uvicorn", "monailabel.app:app", "--host", "0.0.0.0"], False, "every interface"),
        (START, True, None),
        ([*START, "--ho", "127.0.0.1"], False, None),
        ([*START, "-i", "LocalHost"], False, None),
        ([*START, "--host", "::1"], False, None),
        (["uvicorn", "monailabel.app:app"], False, None),
    ],
)
def test_a_server_warns_if_it_is_open_and_has_no_login(monkeypatch, caplog, arguments, has_login, place):
    monkeypatch.setattr(sys, "argv", arguments)
    monkeypatch.setattr(settings, "MONAI_LABEL_AUTH_ENABLE", has_login)
    origins.settle_access()
    warnings = [record.message.partition(" and")[0] for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ([f"The server listens on {place}"] if place else [])


def test_the_announcement_gives_addresses_that_work():
    log = Path("model", "server.log")
    assert "OHIF" not in (text := announcement("::1", 8000, "scans", log))
    assert "http://[::1]:8000/\n" in text
    assert "http://127.0.0.1:8000/ohif/\n" in announcement("127.0.0.1", 8000, "https://pacs.example", log)
    assert "put http://127.0.0.1:81 into the field" in (text := announcement("0.0.0.0", 81, "http://pacs.example", log))
    assert "has no login" in text
