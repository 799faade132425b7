"""Refuse the requests that a page of another site makes through the user's browser.

MONAI Label lets every origin read its replies, so a token in a page would be no secret. The headers that a browser
sets itself decide instead. A program such as Slicer sends none of them, and passes.
"""

import argparse
import functools
import ipaddress
import logging
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from fastapi import HTTPException, Request
from monailabel.config import settings

from lowmem.utils.origins import ALLOWED_ORIGINS, parse_origins
from lowmem.utils.text import printable

logger = logging.getLogger(__name__)

EVERY_INTERFACE = ("0.0.0.0", "::", "")
_WAY_OUT = f"give its address to 'lowmem serve --allow-origin', or in the environment variable {ALLOWED_ORIGINS}"


async def require_same_origin(request: Request) -> None:
    """Answer with 403 if another site has made the request. Use it as a FastAPI dependency."""
    if reason := refusal(request.method, request.headers, allowed_origins(), is_loopback(listening_host(sys.argv))):
        _log_once(reason)  # a page such as OHIF does not show it
        raise HTTPException(403, reason)


@functools.lru_cache(maxsize=100)
def _log_once(reason: str) -> None:
    logger.warning("A request was refused. %s", printable(reason))


def refusal(method: str, headers: Mapping[str, str], allowed: Collection[str], is_private: bool) -> str | None:
    """Say why a request is refused, or return None. `is_private` tells that the server listens on loopback alone."""
    host, origin, site = headers.get("host", "").lower(), headers.get("origin"), headers.get("sec-fetch-site")
    # Another site can have its own name resolve to 127.0.0.1 (DNS rebinding), and then passes for the same origin.
    if is_private and host and not is_loopback(name := _host_name(host)) and name not in map(_host_name, allowed):
        return f"This server listens on this computer alone, and is not {name!r}. If that is your proxy, {_WAY_OUT}."
    if origin in allowed or site in ("same-origin", "none"):
        return None
    if site is None:  # a browser sends Sec-Fetch-Site only to https and to loopback
        if origin is None or origin.partition("://")[2] == host:
            return None
    elif method == "GET" and (headers.get("sec-fetch-mode"), headers.get("sec-fetch-dest")) == ("navigate", "document"):
        return None  # the user has followed a link, and the page that had it cannot read the reply
    return f"A page of {origin or 'another site'} may not use this server. If you trust that page, {_WAY_OUT}."


def allowed_origins() -> list[str]:
    return parse_origins(os.environ.get(ALLOWED_ORIGINS, ""))


def guards_every_route() -> bool:
    """Return whether MONAI Label's own routes refuse other sites too. They do once the variable is set, even empty."""
    return ALLOWED_ORIGINS in os.environ


def settle_access() -> None:
    """Read who may use the server as it starts, and warn if that is anyone on the network."""
    if named := settings.MONAI_LABEL_CORS_ORIGINS:
        from monailabel.app import origins  # only a server has them

        os.environ[ALLOWED_ORIGINS] = ",".join([*allowed_origins(), *map(str, named)])
        origins[:] = allowed_origins()  # pydantic has added a slash to each, so that none would match
        os.environ["MONAI_LABEL_CORS_ORIGINS"] = "[]"  # each task would fail to write them as JSON
    if allowed := allowed_origins():
        logger.info("Pages of these sites may use the server: %s", ", ".join(allowed))
    if warning := open_server_warning(listening_host(sys.argv), settings.MONAI_LABEL_AUTH_ENABLE):
        logger.warning("%s", warning)


def open_server_warning(host: str, has_login: bool) -> str | None:
    if has_login or is_loopback(host):
        return None
    return (
        f"The server listens on {'every interface' if host in EVERY_INTERFACE else host} and has no login. Anyone on "
        "your network can download, replace or delete the scans, the label files and the weights. To keep other "
        "computers out, start it with --host 127.0.0.1."
    )


def listening_host(arguments: Sequence[str]) -> str:
    """Return the address that a server's command line has it listen on. MONAI Label does not tell its app."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-i", "--host", default="0.0.0.0" if "start_server" in arguments else "127.0.0.1")
    return parser.parse_known_args(arguments[1:])[0].host


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name.lower().rpartition(".")[2] == "localhost"


def _host_name(address: str) -> str:
    """Return the host of an origin or of a Host header, without its port."""
    host = address.rpartition("://")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
