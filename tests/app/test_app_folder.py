"""A user's copy of the app's folder holds only `main.py` and their own files, and runs the installed package."""

import json
import shutil

import numpy as np
import pytest
import requests

from benchmarks.server import APP, serving
from tests.app.clients import GRID, TRUTH, mask_in, run, submit
from tests.support import balls
from tests.support.helpers import make_model, save_nifti

pytestmark = pytest.mark.slow

OVERRIDE = """
    def info(self):
        return super().info() | {"name": "Our department's app"}

    def init_trainers(self):
        from monailabel.interfaces.tasks.train import TrainTask

        class Theirs(TrainTask):
            def stats(self):
                return {"epoch": 3, "total_epochs": 3, "start_ts": 1}

            def __call__(self, request, datastore):
                return {"epoch": 3}

        return super().init_trainers() | {"theirs": Theirs("Our department's trainer")}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, pytestconfig):
    """Serve a released copy that has got the new `main.py`, with a method added. Its `lib` raises if imported."""
    folder = tmp_path_factory.mktemp("upgraded")
    shutil.unpack_archive(pytestconfig.rootpath / "tests/compatibility/releases/863341d/app.zip", app := folder / "app")
    assert "from lib." in (app / "main.py").read_text(encoding="utf-8")
    (app / "main.py").write_text((APP / "main.py").read_text(encoding="utf-8") + OVERRIDE, encoding="utf-8")
    for stale in (app / "lib").glob("*.py"):
        stale.write_text("raise ImportError('The stale lib is in use.')")

    balls.publish_knowing_weights(make_model(app, **balls.SETTINGS))
    save_nifti(folder / "studies" / "one.nii.gz", balls.scanned(*GRID), GRID[1])
    conf = {"models": "m", "labels": ",".join(balls.BALLS), "cache_dir": folder / "cache", "device": "cpu"}
    with serving(app, folder / "studies", conf) as server:
        yield server


def served_log(server):
    return requests.get(f"{server.url}/logs/", params={"text": True, "lines": 10_000}).text


def test_a_method_that_the_user_adds_to_the_class_counts(server):
    assert server.client.info()["name"] == "Our department's app"


def test_run_uses_the_installed_app_and_reaches_the_log(server):
    mask, _ = mask_in(run(server, query={"output": "image"}, result_extension=".nrrd"))
    assert np.mean(mask == TRUTH) > 0.99
    (line,) = [each for each in served_log(server).splitlines() if "Segmented one.nii.gz" in each]
    assert "(lowmem_app." in line


def test_the_trainers_process_uses_it_too_and_reaches_the_log_and_the_status(server):
    assert submit(server, "one").ok
    server.client.train_start("m", {"max_epochs": 1, "steps_per_epoch": 1, "workers": 0, "unheard_of": 1})
    status = server.wait_for_training(300, 0.2)
    assert status["status"] == "DONE", server.log.read_text()[-3000:]
    assert server.client.info()["train_stats"]["m"]["epoch"] == 1
    # The server and the trainer both warn of that key. Each line names its process.
    lines = [each for each in served_log(server).splitlines() if "'unheard_of' is no setting" in each]
    assert [each for each in lines if "(lowmem_app." in each and f"[{server.process.pid}]" not in each]
    assert "(lowmem." in json.dumps(status["details"])


def test_a_trainer_of_the_users_own_is_run_and_listed_beside_ours(server):
    reply = requests.post(f"{server.url}/train/", json={"m": {"max_epochs": 10**6}})
    assert list(reply.json()) == ["m", "theirs"]
    assert "theirs" in requests.get(f"{server.url}/status/jobs").text
    assert [requests.delete(f"{server.url}/train/").ok for _ in range(2)] == [True, True]

    server.client.train_start("theirs", {})
    assert server.wait_for_training(300, 0.2)["status"] == "DONE", server.log.read_text()[-3000:]
    assert "theirs" in server.client.info()["train_stats"]
    for part, code in {"jobs": 200, "recent": 200, "models": 200, "scans": 200, "report?model=theirs": 404}.items():
        assert requests.get(f"{server.url}/status/{part}").status_code == code, part
