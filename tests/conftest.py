import gc
import logging
import os
import subprocess
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from lowmem.devices.gpu import find_gpu
from sample_data.phantom import write_studies
from tests.support.forked import ForkedPython
from tests.support.helpers import simulated, write_scan

if "PYTEST_XDIST_WORKER" in os.environ:  # a thread each, for the servers that they start too
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
_STARTUP = str(Path(__file__).parent / "support" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Begin with the files that have the largest share of slow tests, so that no worker ends long after the others."""
    counts = Counter(item.path for item in items)
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow[item.path] / counts[item.path], item.path))


def pytest_collection_finish():
    """Spare each `gc.collect()` the walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def forked_servers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchmarks.server.start_process", ForkedPython)
        yield


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """No test cuts the power. The processes that the tests start do wait."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def cold_starts(monkeypatch):
    """Start servers and their tasks just as a user does: in a new interpreter, with all that is installed."""
    monkeypatch.setattr("benchmarks.server.start_process", subprocess.Popen)
    others = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != _STARTUP]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(others))


@pytest.fixture(autouse=True)
def away_from_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "default-cache")
    monkeypatch.setenv("TOTALSEG_HOME_DIR", str(tmp_path / "totalsegmentator-home"))
    monkeypatch.delenv("TOTALSEG_WEIGHTS_PATH", raising=False)


@pytest.fixture(autouse=True)
def with_the_default_log_level():
    """The command turns on progress messages, which the next test in the process must not get."""
    yield
    logging.getLogger("lowmem").setLevel(logging.NOTSET)


@pytest.fixture
def scan(tmp_path):
    return write_scan(tmp_path)


@pytest.fixture
def studies(tmp_path):
    """Four small phantoms with the labels liver, spleen and kidney_right."""
    write_studies(tmp_path / "studies", 4, 0, (28, 28, 20), (1.5, 1.5, 2.0), organs=3)
    return tmp_path / "studies"


@pytest.fixture
def gpu(monkeypatch):
    """A CUDA GPU where there is one, and else the simulated one. Either answers to the device `cuda`."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with nullcontext() if simulated is None else simulated.plugged_in():
        gc.collect()
        yield find_gpu("cuda")
