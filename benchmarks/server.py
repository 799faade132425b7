"""Start a real MONAI Label server on 127.0.0.1, for the benchmarks and the tests."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import requests
from monailabel.client import MONAILabelClient

APP = Path(__file__).resolve().parent.parent / "apps" / "radiology_lowmem"
_START_SECONDS = 180
start_process = subprocess.Popen  # The tests put a quicker way in its place.


def copy_app(target: Path, source: Path = APP) -> Path:
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("model", "logs", "bin", "__pycache__"))


@dataclass(frozen=True)
class Server:
    """A running server comes with a MONAI Label client for it and the file that holds its output."""

    url: str
    process: subprocess.Popen
    client: Any
    log: Path

    def wait_for_training(self, seconds: float, poll_seconds: float = 1) -> dict[str, Any]:
        """Poll as Slicer does, and return the last status."""
        deadline = time.monotonic() + seconds
        while (status := self.client.train_status())["status"] in ("SUBMITTED", "RUNNING"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Training is still running: {status}")
            self.client.info()
            time.sleep(poll_seconds)
        return status

    def kill(self) -> None:
        kill_tree(self.process.pid)


def user_environment() -> dict[str, str]:
    """Return the environment without the huge pages that importing `lowmem` here has asked for."""
    return {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def serving(
    app: Path, studies: Path | str, conf: Mapping[str, object], python: str = sys.executable
) -> Iterator[Server]:
    """Yield a server on a free port once it answers, and kill it and its children afterwards."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [python, "-m", "monailabel.main", "start_server", "--app", str(app), "--studies", str(studies)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    for key, value in conf.items():
        command += ["--conf", key, str(value)]

    url, log = f"http://127.0.0.1:{port}", app / "server.log"
    with (
        log.open("wb") as output,
        start_process(command, stdout=output, stderr=output, cwd=app.parent, env=user_environment()) as process,
    ):
        server = Server(url, process, MONAILabelClient(url, tmpdir=str(app.parent), client_id="test"), log)
        try:
            _wait_until_up(server)
            yield server
        finally:
            server.kill()


def _wait_until_up(server: Server) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            requests.get(f"{server.url}/openapi.json", timeout=_START_SECONDS).raise_for_status()  # needs no login
            return
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{server.log.read_text(errors='replace')[-3000:]}")
