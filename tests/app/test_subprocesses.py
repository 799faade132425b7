"""A server checks a Train before it starts, stops it, and leaves no trainer behind when it is killed."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

import lowmem
from benchmarks.server import copy_app, serving
from lowmem.data.cached_cases import cache_case
from lowmem.reporting.stats import read_stats
from lowmem.training.lock import training_lock
from lowmem.training.resuming import interrupted_run, resume_path
from sample_data.phantom import write_studies
from tests.app.clients import wait_for
from tests.support.helpers import CONVOLUTION, ORGANS, quick_model

pytestmark = pytest.mark.slow

ENDLESS = {"max_epochs": 10**6, "steps_per_epoch": 1}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_process_whose_server_has_gone_ends_with_its_children_whoever_has_the_number_now():
    code = (
        "import subprocess, sys, time; from lowmem.utils.process_ids import exit_with_ancestor\n"
        "print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']).pid, flush=True)\n"
        "exit_with_ancestor(int(sys.argv[1])); time.sleep(float(sys.argv[2]))"
    )

    def run(server, seconds):
        with Path(f"child of {server}").open("w+") as output:  # the child would keep a pipe open
            task = subprocess.run([sys.executable, "-c", code, str(server), str(seconds)], stdout=output, timeout=45)
        return int(Path(output.name).read_text()), task.returncode

    stranger, status = run(os.getpid(), 0.6)
    try:
        assert (status, has_ended(psutil.Process(stranger))) == (0, False)
        child, status = run(stranger, 60)
        assert status == 1
        wait_for(lambda: not psutil.pid_exists(child) or has_ended(psutil.Process(child)), 10)
    finally:
        psutil.Process(stranger).kill()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Yield a server, the first of its two models, and its studies folder with one labelled scan."""
    folder = tmp_path_factory.mktemp("tasks")
    app, studies = copy_app(folder / "app"), folder / "studies"
    write_studies(studies, 1, 0, (28, 28, 20), (1.5, 1.5, 2.0), organs=3)
    conf = {"models": "m,n", "labels": ORGANS, "roi_size": 16, "network": json.dumps(CONVOLUTION), "device": "cpu"}
    with serving(app, studies, conf | {"cache_dir": app / "cache"}) as server:
        yield server, quick_model(app, **ENDLESS), studies


def test_default_names_are_refused_at_once_and_the_same_label_counts_once_it_is_renamed(served):
    server, model, studies = served
    (case,) = lowmem.find_cases(studies)
    upload = shutil.copy(case.label, "upload.nii.gz")

    def submit(*segments):
        info = [{"name": name, "idx": idx} for name, idx in segments]
        return " ".join(server.client.save_label(case.name, upload, params={"label_info": info})["warnings"])

    assert "Submit again" in submit(("Segment_1", 1), ("Segment_2", 2), ("Segment_3", 3))
    refusal = requests.post(f"{server.url}/train/m", json={})
    assert (refusal.status_code, "rename them" in refusal.text) == (400, True)
    assert "count as values" in submit(("kidney_right", 3), ("spleen", 1), ("liver", 2))
    assert cache_case(case, model.configured).class_of == {1: 2, 2: 1, 3: 3}


def test_a_run_that_was_started_by_hand_is_left_alone_and_stop_says_so(served):
    server, model, _ = served
    with training_lock(model):
        stop, start = requests.delete(f"{server.url}/train/"), requests.post(f"{server.url}/train/m", json={})
    assert (stop.status_code, start.status_code, read_stats(model)) == (409, 400, {})
    assert "cannot stop it" in stop.text
    assert "being trained already" in start.text
    assert requests.delete(f"{server.url}/train/").ok


def test_a_double_click_queues_each_model_once_and_stop_ends_them_all(served):
    server, model, _ = served

    def update_model(_):
        return requests.post(f"{server.url}/train/", json={"m": ENDLESS}).json()

    def states():
        tasks = requests.get(f"{server.url}/train/", params={"all": True}).json()
        return [(task["request"]["model"], task["status"]) for task in tasks]

    with ThreadPoolExecutor(2) as clicks:
        first, second = clicks.map(update_model, range(2))
    assert [first[name]["result"]["id"] for name in "mn"] == [second[name]["result"]["id"] for name in "mn"]
    longer = requests.post(f"{server.url}/train/n", params={"enqueue": True}, json={"max_epochs": 99})
    assert (longer.status_code, "'n' is queued already, with other options" in longer.text) == (429, True)
    report = wait_for(lambda: next(model.runs_dir.glob("*/report.html"), None))
    assert states() == [("m", "RUNNING"), ("n", "SUBMITTED")]
    assert "Still running when this was written" in report.read_text()
    requests.post(f"{server.url}/status/stop", params={"id": first["n"]["result"]["id"]}).raise_for_status()
    assert states() == [("m", "RUNNING"), ("n", "STOPPED")]
    assert "It never began" in requests.get(f"{server.url}/status/recent").text
    requests.post(f"{server.url}/status/train", params={"model": "n"}).raise_for_status()

    assert server.client.train_stop()["request"]["model"] == "m"
    assert "Stopped before its end. The next Train can go on" in report.read_text()
    assert read_stats(model)["stage"] == "stopped"  # as a restarted server reads it
    assert states() == [("m", "STOPPED"), ("n", "STOPPED"), ("n", "STOPPED")]
    assert server.client.train_stop() is None
    assert psutil.Process(server.process.pid).children() == []
    assert server.client.info()["train_stats"]["n"] == {}
    resume_path(model).unlink()


def test_a_batch_is_not_started_twice_and_can_be_stopped_at_once(served):
    server, url = served[0], f"{served[0].url}/batch/infer"
    assert [requests.post(f"{url}/m", json={}).status_code for _ in range(2)] == [200, 429]
    assert requests.delete(url).json()["status"] == "STOPPED"
    assert psutil.Process(server.process.pid).children() == []


def test_a_trainer_ends_before_stop_answers_and_with_its_killed_server(served):
    """This test comes last, since it kills the server."""
    server, model, _ = served
    server.client.train_start("m", ENDLESS)
    stopped = server.client.train_stop()
    assert (stopped["status"], bool(stopped["details"])) == ("STOPPED", True)  # Slicer reads the last of these
    assert psutil.Process(server.process.pid).children() == []

    server.client.train_start("m", ENDLESS)
    wait_for(resume_path(model).exists)
    trainers = psutil.Process(server.process.pid).children(recursive=True)
    server.process.kill()
    try:
        assert trainers
        wait_for(lambda: all(map(has_ended, trainers)), 20)
    finally:
        for trainer in trainers:
            if not has_ended(trainer):
                trainer.kill()
    assert read_stats(model)["stage"] == "interrupted"
    assert interrupted_run(model, model.training_settings()).history.steps > 0
