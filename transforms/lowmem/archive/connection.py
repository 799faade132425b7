"""Send requests to the archive with a deadline and the user's credentials, and explain those that fail."""

import base64
import logging
import math
import os
from collections.abc import Callable, Mapping
from http.client import responses
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from lowmem.errors import LowmemError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 120
URL_ADVICE = "Give the address of the DICOMweb service, such as https://HOST/dicom-web, without /studies."
_TOKEN, _USER, _PASSWORD = "LOWMEM_ARCHIVE_TOKEN", "LOWMEM_ARCHIVE_USER", "LOWMEM_ARCHIVE_PASSWORD"
_LOGIN_ADVICE = f"Set {_USER} and {_PASSWORD}, or {_TOKEN}, in the environment."
# Every request may be repeated, since storing an instance twice stores it once.
_RETRY = Retry(
    total=3,
    connect=0,
    read=1,
    other=0,
    status_forcelist=(429, 502, 503, 504),
    allowed_methods=None,
    backoff_factor=1,
    raise_on_status=False,
    respect_retry_after_header=False,
)
Login = Callable[[requests.PreparedRequest], requests.PreparedRequest]


class ArchiveError(LowmemError):
    """The archive cannot be reached or does not let us in, so there is no use in trying the next series or file."""


class Connection(requests.Session):
    """This session gives every request a deadline, and follows no redirection, which might lead to another host.

    Without a `login`, it takes that of the environment. `prefixes` has the path of each of the services "qido", "wado"
    and "stow" that lies below `url`.
    """

    login_advice, timeout_advice, follows_redirects = _LOGIN_ADVICE, "Try a longer --timeout.", False

    def __init__(
        self, url: str, timeout: float, login: Login | None = None, prefixes: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        if not 0 < timeout < math.inf:
            raise LowmemError(f"The timeout must be a number of seconds above 0, not {timeout}.")
        self.url, self.timeout, self.auth = _checked_url(url), timeout, login or _login()
        self.prefixes = dict(prefixes or {})
        self.mount(f"{urlsplit(self.url).scheme}://", HTTPAdapter(max_retries=_RETRY))
        parts = urlsplit(self.url)
        if self.auth and parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
            logger.warning("%s is not encrypted, so the credentials can be read on their way. Prefer https.", self.url)

    def url_of(self, service: str) -> str:
        return "/".join(filter(None, [self.url, self.prefixes.get(service)]))

    def request(self, method: Any, url: Any, *arguments: Any, **options: Any) -> requests.Response:
        # dicomweb-client sets a Host that lacks the port, and escapes the wildcard, which Orthanc then takes for text.
        headers = {name: value for name, value in (options.get("headers") or {}).items() if name != "Host"}
        follows = self.follows_redirects and method == "GET"
        options |= {"headers": headers, "timeout": self.timeout, "allow_redirects": follows}
        try:
            response = super().request(method, url.replace("%2A", "*"), *arguments, **options)
        except (requests.RequestException, ValueError) as error:
            raise self.broken(error) from None
        if response.status_code == 401:
            response.close()
            problem = "does not accept the credentials" if self.auth else "asks for credentials"
            raise ArchiveError(f"The archive {self.url} {problem} (401). {self.login_advice}")
        if response.is_redirect:
            response.close()
            target = response.headers["Location"].partition("?")[0].rpartition("@")[2]
            raise ArchiveError(f"{self.url} redirects to {target!r}, which is not followed. {URL_ADVICE}")
        response.headers.pop("Warning", None)  # dicomweb-client would log "there are more results" for every page
        return response

    def broken(self, error: BaseException) -> ArchiveError:
        """Explain a request that got no whole answer. Only the first cause is quoted, which holds no header."""
        while cause := error.__cause__ or error.__context__:
            error = cause
        if isinstance(error, TimeoutError):
            return ArchiveError(f"The archive {self.url} was silent for {self.timeout:g} s. {self.timeout_advice}")
        reason = getattr(error, "strerror", None) or type(error).__name__
        advice = "Check the address and the network."
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            advice = "If your hospital issues its own certificates, name their file in REQUESTS_CA_BUNDLE."
        return ArchiveError(f"The connection to the archive {self.url} failed ({reason}). {advice}")


def status_text(response: requests.Response) -> str:
    return f"{response.status_code} {responses.get(response.status_code, '')}".strip()


def _checked_url(url: str) -> str:
    """No message repeats a URL that is refused, since it may hold a secret."""
    url = url.strip().rstrip("/")
    if set(url) & set("@?#"):
        raise LowmemError(f"The archive's URL may hold no login and no query. {_LOGIN_ADVICE}")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl()
    except ValueError:
        pass
    raise LowmemError(f"The archive's URL is not an http or https address. {URL_ADVICE}")


def _login() -> Login | None:
    token, user, password = (os.environ.get(name, "").strip("\r\n") for name in (_TOKEN, _USER, _PASSWORD))
    if (token and (user or password)) or (password and not user):
        raise LowmemError(f"Set either {_TOKEN}, or both {_USER} and {_PASSWORD}.")
    if not (token.isascii() and token.isprintable()):
        raise LowmemError(f"{_TOKEN} holds a line break or another character that no token has.")
    if not (token or user):
        return None
    return _sending(f"Bearer {token.strip().removeprefix('Bearer ')}") if token else basic_login(user, password)


def basic_login(user: str, password: str) -> Login:
    """Send the name and the password in UTF-8. requests would send them in Latin-1."""
    return _sending("Basic " + base64.b64encode(f"{user}:{password}".encode(errors="surrogateescape")).decode())


def _sending(value: str) -> Login:
    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = value
        return request

    return authorize
