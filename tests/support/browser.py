"""A real Chromium, driven by Playwright, that can reach nothing but 127.0.0.1."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

from run import find_chromium

DEADLINE_MS = 60_000
OUTSIDE = re.compile(r"^(?:http|ws)s?://(?!127\.0\.0\.1[:/](?![^/]*@))")
FLAGS = [
    # A page's routes do not see redirects, sockets or the browser's own requests. These two flags stop them too.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    # Pages are drawn without a GPU, and WebGL in software.
    "--disable-gpu",
    "--enable-unsafe-swiftshader",
]


@contextmanager
def chromium() -> Iterator[Browser]:
    """Yield a headless browser, or skip the test. While it is open, this thread cannot call `asyncio.run`."""
    if not (executable := find_chromium()):
        pytest.skip("needs a Chromium that runs. `python run.py test` fetches one only where apt has Debian's package.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=FLAGS) as browser:
        yield browser


def open_page(browser: Browser, **context_options) -> Page:
    """Return a page with cookies and storage of its own. Close it, or use it in a `with` statement.

    Its list `script_errors` has the exceptions that no script caught. Its list `outside_requests` has the address of
    each request to a host other than 127.0.0.1, none of which is sent.
    """
    page = browser.new_page(**{"service_workers": "block", **context_options})
    page.set_default_timeout(DEADLINE_MS)
    page.script_errors, page.outside_requests = [], []

    def record(request) -> None:
        if OUTSIDE.match(request.url):
            page.outside_requests.append(request.url)

    page.context.route(OUTSIDE, lambda route: route.abort())
    page.context.on("request", record)
    page.context.on("weberror", lambda event: page.script_errors.append(event.error.message))
    page.on("websocket", record)
    return page
