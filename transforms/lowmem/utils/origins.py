"""Read the addresses of the web pages that may use a server."""

from urllib.parse import urlsplit

from lowmem.errors import LowmemError

ALLOWED_ORIGINS = "LOWMEM_ALLOWED_ORIGINS"  # an environment variable, with commas between the addresses
_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_origins(listed: str) -> list[str]:
    """Spell each address as a browser does in the header Origin, so that one can be pasted from its address bar."""
    return [_origin(address.strip()) for address in listed.split(",") if address.strip()]


def _origin(address: str) -> str:
    try:
        url = urlsplit(address)
        if url.scheme not in _DEFAULT_PORTS or not url.hostname or "*" in url.hostname:
            raise ValueError(address)
        host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname.encode("idna").decode()
        return f"{url.scheme}://{host}" + ("" if url.port in (None, _DEFAULT_PORTS[url.scheme]) else f":{url.port}")
    except ValueError as error:
        advice = "Give one site's address, such as https://viewer.example.org or http://localhost:3000."
        raise LowmemError(f"{address!r} cannot be an allowed origin. {advice}") from error
