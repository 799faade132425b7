"""Serve MONAI Label's routes with uvicorn, and say where once they answer.

MONAI Label's own start would create folders, and write its log, beside the installed `main.py`.
"""

import json
import os
import socket
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path
from typing import Any

import uvicorn
from monailabel.config import settings
from monailabel.endpoints import logs
from monailabel.interfaces.utils.app import app_instance

from lowmem import LowmemError
from lowmem.utils.origins import ALLOWED_ORIGINS
from lowmem.utils.text import printable
from lowmem_app.routes.guards import call_before
from lowmem_app.routes.origins import EVERY_INTERFACE, open_server_warning

_CLOSING_SECONDS = 2  # for the requests that are under way at Ctrl+C
_OHIF_PORT = 8000  # OHIF's panel looks for the server here, whichever port has served the page


def listen(host: str, port: int, app_dir: Path) -> None:
    os.environ.setdefault(ALLOWED_ORIGINS, "")  # Windows drops an empty variable on its way here
    log = app_dir / "model" / "server.log"
    try:
        log.parent.mkdir(exist_ok=True)
        log.touch()
    except OSError as error:
        advice = "Start the server in another folder, or name one with --app."
        raise LowmemError(
            f"The weights and the log cannot be kept in {log.parent}: {error.strerror}. {advice}"
        ) from error
    call_before(logs, "get_logs", lambda arguments: arguments.update(logger_file=str(log)))
    with redirect_stdout(None):  # it would print that every origin is allowed
        from monailabel.app import app
    config = uvicorn.Config(
        app, host, port, log_config=_log_config(log), access_log=False, timeout_graceful_shutdown=_CLOSING_SECONDS
    )
    app_instance()  # uvicorn would bury a refusal in a traceback
    _Server(config, announcement(host, port, settings.MONAI_LABEL_STUDIES, log)).run()


def announcement(host: str, port: int, studies: str, log: Path) -> str:
    name = "127.0.0.1" if host == "0.0.0.0" else "::1" if host == "::" else host
    url = f"http://{f'[{name}]' if ':' in name else name}:{port}{settings.MONAI_LABEL_API_STR}"
    rows = {"In Slicer": url, "In a browser": f"{url}/"}
    if studies.startswith(("http://", "https://")):
        advice = "" if port == _OHIF_PORT else f" (in its MONAI Label panel, put {url} into the field Server)"
        rows["OHIF"] = f"{url}/ohif/{advice}"
    rows |= {"Weights": str(log.parent), "Log": str(log)}
    lines = ["", "The server is ready. Ctrl+C ends it.", *(f"  {title + ':':14}{text}" for title, text in rows.items())]
    if host in EVERY_INTERFACE:
        lines.append(f"On another computer, put this one's name or address in the place of {name}.")
    if warning := open_server_warning(host, settings.MONAI_LABEL_AUTH_ENABLE):
        lines.append(f"Warning: {warning}")
    return printable("\n".join(lines) + "\n")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, announcement: str) -> None:
        super().__init__(config)
        self._announcement = announcement

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started and not self.should_exit:
            print(self._announcement, flush=True)


def _log_config(log: Path) -> dict[str, Any]:
    config = json.loads((files("monailabel") / "logging.json").read_bytes())
    for handler in config["handlers"].values():
        if "filename" in handler:
            handler["filename"] = str(log)
    return config
