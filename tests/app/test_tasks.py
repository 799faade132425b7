"""A server's background tasks: the check before a Train, Stop, and what is left when the server is killed."""

import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
import requests

import lowmem
from benchmarks.server import copy_app, serving
from lowmem.data import survey
from lowmem.data.cached_cases import cache_case
from lowmem.data.cases import Case
from lowmem.reporting.stats import read_stats
from lowmem.training import precheck
from lowmem.training.lock import training_lock
from lowmem.training.precheck import check_training
from lowmem.training.resuming import interrupted_run, resume_path
from lowmem.volumes.files import open_volume
from sample_data.phantom import write_studies
from tests.app.test_serving import wait_for
from tests.support.helpers import CONVOLUTION, ORGANS, quick_model

ENDLESS = {"max_epochs": 10**6, "steps_per_epoch": 1}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_check_opens_as_many_scans_of_a_large_folder_as_of_a_small_one(tmp_path, studies, monkeypatch):
    case, model, opened, open_volume = lowmem.find_cases(studies)[0], quick_model(tmp_path), [], survey.open_volume
    monkeypatch.setattr(survey, "open_volume", lambda path: opened.append(path) or open_volume(path))
    counts = []
    for count in (50, 5000):
        check_training(model, [case] * count, starts_now=True)
        counts.append(len(opened) - sum(counts))
    assert counts[0] == counts[1] > 0


def test_faults_of_a_sample_refuse_nothing_since_the_other_cases_may_do(tmp_path, studies):
    good, model = lowmem.find_cases(studies)[0], quick_model(tmp_path, max_epochs=1)
    bad = [Case(f"bad{number}", tmp_path / "absent.nii", good.label) for number in range(99)]
    with pytest.raises(lowmem.LowmemError, match="no usable labelled scan"):
        check_training(model, bad[:50], starts_now=True)
    check_training(model, [*bad, good], starts_now=True)
    assert len(lowmem.train(model, [*bad, good]).skipped) == 99


def test_the_check_opens_no_more_scans_once_its_time_is_up(tmp_path, studies, monkeypatch):
    opened, cases = set(), lowmem.find_cases(studies)
    for module in (precheck, survey):
        monkeypatch.setattr(module, "open_volume", lambda path: opened.add(path) or open_volume(path))
    monkeypatch.setattr(precheck, "_PATIENCE_SECONDS", 0)
    check_training(quick_model(tmp_path), cases, starts_now=True)
    assert opened == {cases[0].scan}


def test_a_process_whose_server_has_gone_ends_with_its_children_whoever_has_the_number_now():
    code = (
        "import subprocess, sys, time; from lowmem.utils.process_ids import end_with\n"
        "print(subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']).pid, flush=True)\n"
        "end_with(int(sys.argv[1])); time.sleep(float(sys.argv[2]))"
    )

    def run(server, seconds):
        with subprocess.Popen([sys.executable, "-c", code, str(server), str(seconds)], stdout=subprocess.PIPE) as task:
            return int(task.stdout.readline()), task.wait(30)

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
    """A server, its model, and its studies: one labelled scan."""
    folder = tmp_path_factory.mktemp("tasks")
    app, studies = copy_app(folder / "app"), folder / "studies"
    write_studies(studies, 1, 0, (28, 28, 20), (1.5, 1.5, 2.0), organs=3)
    conf = {"models": "m", "labels": ORGANS, "roi_size": 16, "m.network": json.dumps(CONVOLUTION), "device": "cpu"}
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


def test_a_trainer_ends_before_stop_answers_and_with_its_killed_server(served):
    """It comes last, since it kills the server."""
    server, model, _ = served
    server.client.train_start("m", ENDLESS)
    assert server.client.train_stop()["status"] == "STOPPED"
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
