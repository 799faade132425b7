import socket
from functools import partialmethod

import pytest
import requests

_REPLY_SECONDS = 240


@pytest.fixture(scope="module", autouse=True)
def deadline_on_every_request():
    """Limit the wait for a reply, also in MONAI Label's client, which has no option for that."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_REPLY_SECONDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests.Session, "request", partialmethod(requests.Session.request, timeout=_REPLY_SECONDS))
        yield
    socket.setdefaulttimeout(before)
