"""Start the MONAI Label app for Slicer and the browser: `lowmem serve`.

The app lies above this package, so it runs as a process of its own. This one checks what needs no torch, and waits.
"""

import argparse
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from lowmem.errors import LowmemError
from lowmem.settings.layers import setting_name
from lowmem.utils.origins import ALLOWED_ORIGINS, parse_origins

_CLOSING_SECONDS = 5
_POLL_SECONDS = 0.2


def run(args: argparse.Namespace) -> int:
    studies, conf, app_dir = _studies(args.studies), conf_of(args), args.app.expanduser().resolve()
    origins = parse_origins(",".join([os.environ.get(ALLOWED_ORIGINS, ""), *args.allow_origin]))
    if not app_dir.is_dir():
        raise LowmemError(f"--app: there is no folder {app_dir}. Create it, or leave --app out for the current folder.")
    port = _free_port(args.host, args.port)
    options = {"parent": os.getpid(), "host": args.host, "port": port, "studies": studies, "app": app_dir}
    options["conf"] = json.dumps(conf)
    command = [sys.executable, "-m", "lowmem_app.server", *(f"--{name}={value}" for name, value in options.items())]
    print(f"Starting the server on port {port}.", flush=True)
    return supervise(command, os.environ | {ALLOWED_ORIGINS: ",".join(origins)})


def conf_of(args: argparse.Namespace) -> dict[str, Any]:
    """Gather --model, --set and --conf into the app's flags. The models are a list, since a path may hold a comma."""
    conf: dict[str, Any] = dict([*args.conf, *args.set])
    named = [*(args.model or []), *(value for name, value in args.conf if setting_name(name) == "models")]
    if named:
        listed = [each for item in named for each in ([item] if os.path.exists(item) else item.split(","))]  # noqa: PTH110
        conf["models"] = listed
    return conf


def supervise(command: list[str], environment: dict[str, str]) -> int:
    """Wait for a server and return its status. At Ctrl+C or SIGTERM, end it and all that it has started."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # In the terminal's own session, a Train would get Ctrl+C too, and print a traceback.
        with subprocess.Popen(command, env=environment, start_new_session=True) as server:
            try:
                while (status := server.poll()) is None:  # On Windows, Ctrl+C does not interrupt `wait`.
                    time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:
                _end(server)
                return 0
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if status < 0:
        raise LowmemError(f"The server was ended by the signal {-status} ({signal.strsignal(-status)}).")
    return min(status, 1)


def _end(server: subprocess.Popen) -> None:
    family: list[psutil.Process] = []
    # A second Ctrl+C cuts the wait short.
    with suppress(KeyboardInterrupt, subprocess.TimeoutExpired, psutil.NoSuchProcess):
        family = psutil.Process(server.pid).children(recursive=True)
        if os.name != "nt":  # Windows would kill it, and has passed Ctrl+C on to it.
            server.terminate()
        server.wait(_CLOSING_SECONDS)
    server.kill()
    for process in family:
        with suppress(psutil.Error):
            process.kill()


def _studies(text: str) -> str:
    scheme, _, rest = text.strip().partition("://")
    if rest and scheme.lower() in ("http", "https"):
        return f"{scheme.lower()}://{rest}"
    folder = Path(text).expanduser().resolve()
    if folder.is_file():
        raise LowmemError(f"{folder} is a file. Give the folder that holds the scans.")
    if not (text and folder.is_dir()):
        raise LowmemError(
            f"There is no folder {folder if text else repr(text)}. Give the folder that holds the scans, which may be "
            "empty, or the address of a DICOMweb archive, starting with http:// or https://."
        )
    return str(folder)


def _free_port(host: str, port: int) -> int:
    """Try the address now, since the server would do so only after it has loaded everything."""
    if not 0 <= port < 2**16:
        raise LowmemError(f"--port cannot be {port}. Give a number up to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as probe:
            return probe.getsockname()[1]
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code in (errno.EADDRINUSE, errno.EACCES):
            state = "in use, perhaps by a server that is still running" if code == errno.EADDRINUSE else "reserved"
            raise LowmemError(f"Port {port} is {state}. Choose another with --port.") from error
        advice = "Give one of its addresses, without http:// and without a port, or leave --host out."
        raise LowmemError(f"--host: this computer cannot listen on {host!r}. {advice}") from error
