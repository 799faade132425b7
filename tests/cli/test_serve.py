"""`lowmem serve` refuses bad input before a server starts, hands on the rest, and leaves no process behind.

The tutorial's test starts a real server with it.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.server import kill_tree
from lowmem import LowmemError
from lowmem.cli import main, serve
from lowmem.utils.origins import ALLOWED_ORIGINS, parse_origins
from lowmem_app.conf import models_from_conf, require_known_models

on_posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals.")


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Work in a folder that has `my scans`, and keep what a server would be started with."""
    (tmp_path / "my scans").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(ALLOWED_ORIGINS, raising=False)
    seen = {}

    def note(command, environment):
        seen.update((word.removeprefix("--").split("=", 1) for word in command[3:]), environment=environment)
        return 0

    monkeypatch.setattr(serve, "supervise", note)
    return seen


def test_by_default_it_serves_this_computer_and_no_other_site_from_the_current_folder(started, tmp_path):
    assert main(["serve", "my scans", "--port", "0"]) == 0
    assert (started["host"], started["environment"][ALLOWED_ORIGINS]) == ("127.0.0.1", "")
    assert (Path(started["studies"]), Path(started["app"])) == (tmp_path / "my scans", tmp_path)
    assert int(started["port"]) > 0


def test_models_settings_and_flags_reach_the_app(started, tmp_path):
    (tmp_path / "liver, new").mkdir()
    for name in ("liver, new/a.yaml", "b.yaml", "c.yaml", "d.yaml"):
        (tmp_path / name).write_text("labels: [liver]")
    models = ["--model", "liver, new/a.yaml", "--model", "b.yaml, c.yaml", "--conf", "models", "d.yaml"]
    flags = ["--set", "overlap=0.5", "--conf", "b.overlap", "0.125", "--conf", "scribbles", "false"]
    assert main(["serve", "my scans", "--port", "0", *models, *flags]) == 0
    served = models_from_conf(conf := json.loads(started["conf"]), tmp_path)
    overlaps = [(name, model.configured.overlap) for name, model in served.items()]
    assert overlaps == [("a", 0.5), ("b", 0.125), ("c", 0.5), ("d", 0.5)]
    assert served["a"].published_path == tmp_path / "model" / "a.pt"
    assert conf["scribbles"] == "false"


def test_an_archive_and_the_allowed_origins_are_handed_on(started, monkeypatch):
    monkeypatch.setenv(ALLOWED_ORIGINS, "https://proxy.example")
    assert (
        main(["serve", "HTTP://127.0.0.1:1/Dicom-Web", "--port", "0", "--allow-origin", "http://localhost:3000/"]) == 0
    )
    assert started["studies"] == "http://127.0.0.1:1/Dicom-Web"
    assert started["environment"][ALLOWED_ORIGINS] == "https://proxy.example,http://localhost:3000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scans"], "There is no folder"),
        ([""], "There is no folder ''"),
        ([__file__], "is a file"),
        (["my scans", "--app", "elsewhere"], "--app: there is no folder"),
        (["my scans", "--port", "65536"], "--port cannot be 65536"),
        (["my scans", "--host", "127.0.0..1"], "cannot listen on '127.0.0..1'"),
        (["my scans", "--allow-origin", "localhost:3000"], "'localhost:3000' cannot be an allowed origin"),
        (["my scans", "--set", "devic=cpu"], "The nearest valid name is 'device'"),
    ],
)
def test_bad_input_starts_nothing_and_creates_nothing(started, tmp_path, capsys, arguments, message):
    assert main(["serve", "--port", "0", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not started
    assert [path.name for path in tmp_path.rglob("*")] == ["my scans"]


def test_a_port_in_use_is_named(started, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "my scans", "--port", str(port)]) == 1
    assert f"Port {port} is in use" in capsys.readouterr().err
    assert not started


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("livre", "There is no model 'livre'. .* give that to --app"),
        ("totalsegmentatr", "did you mean 'totalsegmentator'"),
        ("results/Dataset004", "There is no model 'results/Dataset004'"),
        ("organs.yaml", "There is no model file"),
    ],
)
def test_an_unknown_model_is_refused(tmp_path, name, message):
    with pytest.raises(LowmemError, match=message):
        require_known_models({"models": ["segmentation", name], "segmentation.labels": "liver"}, tmp_path)


@pytest.mark.parametrize("flags", [{"labels": "liver"}, {"my-model.labels": "liver"}, {}])
def test_a_new_name_needs_labels_or_published_weights(tmp_path, flags):
    conf = {"models": "all,sam_3d,totalsegmentator,deepedit_seg,my-model"}
    with pytest.raises(LowmemError, match="no model 'my-model'"):
        require_known_models(conf, tmp_path)
    if not flags:
        (tmp_path / "model").mkdir()
        (tmp_path / "model" / "my-model.pt").touch()
    require_known_models(conf | flags, tmp_path)


@pytest.mark.slow
def test_the_servers_refusal_is_one_line_and_the_commands_status(tmp_path, capfd):
    assert main(["serve", str(tmp_path), "--app", str(tmp_path), "--port", "0", "--model", "livre"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("lowmem: There is no model 'livre'")
    assert list(tmp_path.iterdir()) == []


@on_posix
def test_a_killed_server_is_reported():
    with pytest.raises(LowmemError, match="signal 9"):
        serve.supervise([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], dict(os.environ))


_STUBBORN_SERVER = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
task = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
print(os.getpid(), task.pid, flush=True)
time.sleep(60)
"""
_COMMAND = """
import os, signal, sys
from lowmem.cli import serve
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits that it is ignored
serve._CLOSING_SECONDS = 0.1
sys.exit(serve.supervise([sys.executable, "-c", sys.argv[1]], dict(os.environ)))
"""


@on_posix
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_even_a_server_that_ignores_it_and_its_tasks(number):
    with subprocess.Popen([sys.executable, "-c", _COMMAND, _STUBBORN_SERVER], stdout=subprocess.PIPE) as command:
        try:
            family = [psutil.Process(int(pid)) for pid in command.stdout.readline().split()]
            command.send_signal(number)
            command.communicate(timeout=30)  # the pipe closes only when all three have ended
        finally:
            kill_tree(command.pid)
    assert (len(family), command.returncode) == (2, 0)


def test_an_address_as_it_is_typed_or_pasted_gives_the_origin_that_a_browser_sends():
    rng = random.Random(0)
    hosts = {"Viewer.Example": "viewer.example", "[::1]": "[::1]", "röntgen.example": "xn--rntgen-wxa.example"}
    for _ in range(200):
        scheme, host = rng.choice(["http", "HTTPS"]), rng.choice(list(hosts))
        port, path = rng.choice(["", ":80", ":443", ":3000"]), rng.choice(["", "/", "/ohif/viewer?a=1#b"])
        sent_port = "" if (scheme, port) in (("http", ":80"), ("HTTPS", ":443")) else port
        assert parse_origins(f" {scheme}://{host}{port}{path} ,") == [f"{scheme.lower()}://{hosts[host]}{sent_port}"]


@pytest.mark.parametrize("address", ["*", "null", "https://*.example", "file:///a.html", "http://", "http://a:port"])
def test_what_is_not_one_sites_address_is_refused(address):
    with pytest.raises(LowmemError, match="cannot be an allowed origin"):
        parse_origins(address)
