"""Refuse the requests that a page of another site makes through the user's browser.

MONAI Label lets every origin read its replies, so a token in a page would be no secret. The headers that a browser
sets itself decide instead. A program such as Slicer sends none of them, and passes.
"""

import argparse
import ipaddress
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from fastapi import HTTPException, Request
from monailabel.config import settings

ALLOWED_ORIGINS = "LOWMEM_ALLOWED_ORIGINS"
_WAY_OUT = f"give its address to 'lowmem serve --allow-origin', or in the environment variable {ALLOWED_ORIGINS}"


async def require_same_origin(request: Request) -> None:
    """Answer with 403 if another site has made the request. Use it as a FastAPI dependency."""
    if reason := refusal(request.method, request.headers, allowed_origins(), is_loopback(listening_host(sys.argv))):
        raise HTTPException(403, reason)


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
    named = [*os.environ.get(ALLOWED_ORIGINS, "").split(","), *map(str, settings.MONAI_LABEL_CORS_ORIGINS)]
    return [origin.strip().rstrip("/").lower() for origin in named if origin.strip()]


def listening_host(arguments: Sequence[str]) -> str:
    """Return the address that a server's command line has it listen on. MONAI Label does not tell its app."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-i", "--host", default="0.0.0.0" if "start_server" in arguments else "127.0.0.1")
    return parser.parse_known_args(arguments[1:])[0].host


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def _host_name(address: str) -> str:
    """Return the host of an origin or of a Host header, without its port."""
    host = address.rpartition("://")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
