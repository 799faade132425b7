"""Connect to the DICOMweb archive that is the server's studies, as MONAI Label's settings say."""

import functools
import hashlib
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from monailabel.config import settings

from lowmem.archive.connection import TIMEOUT_SECONDS, ArchiveError, Connection, Login, basic_login

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class ServerConnection(Connection):
    """Like MONAI Label's own client, it follows the redirection of a GET. The login stays with the archive's host."""

    login_advice = "Set MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD, and start the server again."
    timeout_advice = "If it is only slow, raise MONAI_LABEL_DICOMWEB_READ_TIMEOUT."
    follows_redirects = True

    def __init__(self, studies: str) -> None:
        parts = urlsplit(studies.strip())
        user, password = settings.MONAI_LABEL_DICOMWEB_USERNAME, settings.MONAI_LABEL_DICOMWEB_PASSWORD
        if not (user and password):
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
        login = basic_login(user, password) if user else None
        prefixes = {
            service: (getattr(settings, f"MONAI_LABEL_{service.upper()}_PREFIX") or "").strip("/")
            for service in ("qido", "wado", "stow")
        }
        if f".{parts.hostname}".endswith(".googleapis.com"):
            login, prefixes = _google_login(), {}
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        # MONAI Label declares 5 s and never applies them. A search of a large archive takes longer.
        super().__init__(url, max(TIMEOUT_SECONDS, settings.MONAI_LABEL_DICOMWEB_READ_TIMEOUT), login, prefixes)


def download_folder(studies: str) -> Path:
    """Return the folder in which MONAI Label keeps what it has downloaded from this archive."""
    root = settings.MONAI_LABEL_DICOMWEB_CACHE_PATH.strip() or Path.home() / ".cache" / "monailabel" / "dicom"
    return Path(root).resolve() / hashlib.md5(studies.rstrip("/").strip().encode(), usedforsecurity=False).hexdigest()


def _google_login() -> Login:
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import Request

    credentials = functools.cache(lambda: google.auth.default(scopes=[_GOOGLE_SCOPE])[0])

    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        try:
            credentials().before_request(Request(), request.method, request.url, request.headers)  # renews the token
        except GoogleAuthError as error:
            raise ArchiveError(f"Google Cloud gives no login for the archive. {error}") from None
        return request

    return authorize
