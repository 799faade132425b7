"""A real server copes with long Runs, clients that hang up, trainers that fail, and requests that go too far."""

import io
import json
import os
import shutil
import socket
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import psutil
import pytest
import requests
import torch

import lowmem
from benchmarks.server import copy_app, serving
from lowmem.cache.store import Cache
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry
from tests.app.clients import GRID, TRUTH, run, submit, wait_for
from tests.support import balls
from tests.support.helpers import blobs, make_model, read_with_itk, save_nifti

pytestmark = pytest.mark.slow

ENDLESS_RUN = {"overlap": 0.95}
ENDLESS_TRAIN = {"max_epochs": 10**6, "steps_per_epoch": 1, "learning_rate": 1e-9, "workers": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    for seed, name in enumerate(["one", "two", "three"]):
        save_nifti(folder / "studies" / f"{name}.nii.gz", balls.scanned(*GRID, seed), GRID[1])
    save_nifti(folder / "studies" / "large.nii", blobs((150, 150, 150)))
    save_nifti(folder / "private" / "scan.nii.gz", balls.scanned(*GRID), GRID[1])
    (folder / "studies" / "._one.nii.gz").write_bytes(b"from macOS")
    (folder / "tmp").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    app = copy_app(folder / "app")
    balls.publish_knowing_weights(make_model(app, **balls.SETTINGS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder / "tmp"))
        patch.setenv("MONAI_LABEL_SESSION_PATH", str(folder / "sessions"))
        with serving(
            app,
            folder / "studies",
            {"models": "m", "m.labels": "liver:5,spleen:1,lesion:9", "cache_dir": folder / "cache"},
        ) as server:
            patch.undo()
            yield server


@pytest.fixture
def labels(server, folder):
    """Empty the folder of submitted labels, and return it."""
    for name in ("one", "two", "three"):
        requests.delete(f"{server.url}/datastore/label", params={"id": name, "tag": "final"})
    wait_for(lambda: server.client.info()["datastore"]["completed"] == 0)
    return folder / "studies" / "labels" / "final"


def stats(server):
    return server.client.info()["train_stats"]["m"]


@contextmanager
def a_run_that_is_hung_up_on(server):
    address, body = urlsplit(server.url), urlencode({"params": json.dumps(ENDLESS_RUN)})
    head = f"POST /infer/m?image=large HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Type: application/x-www-form-urlencoded\r\n\r\n{body}".encode())
        yield connection


def test_during_a_run_the_server_answers_and_a_hang_up_cancels_it(server, folder, labels):
    submit(server, "one")
    server.client.train_start("m", ENDLESS_TRAIN)
    with ThreadPoolExecutor(1) as pool:
        with a_run_that_is_hung_up_on(server) as connection:
            wait_for(lambda: "Patches of large.nii" in (log := server.log.read_text()) and " left" in log)
            waiting = pool.submit(run, server)
            with a_run_that_is_hung_up_on(server):
                wait_for(lambda: stats(server)["epoch"] > 0)
            assert server.client.train_status()["status"] == "RUNNING"
            assert submit(server, "one", TRUTH.clip(max=2)).ok
            assert server.client.train_stop()["status"] == "STOPPED"
            wait_for(lambda: stats(server)["stage"] == "stopped")
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):  # so all of that was answered during the Run
                connection.recv(1)
            assert not waiting.done()
        assert waiting.result(60).json()["label_names"] == {"liver": 1, "spleen": 2, "lesion": 3}
    wait_for(lambda: server.log.read_text().count("Run on large is cancelled") == 2)
    wait_for(lambda: not [*folder.glob("tmp/*.nii*"), *folder.glob("tmp/*.partial"), *folder.glob("cache/*/leases/*")])


def test_run_takes_a_box_and_gives_centroids(server):
    places = np.argwhere(TRUTH == 2)
    box = np.stack([places.max(axis=0) + 3, places.min(axis=0) - 2], axis=1)
    for roi, labels in [([], [1, 2, 3]), (box.ravel().tolist(), [2])]:
        path, reply = server.client.infer("m", "one", {"roi": roi, "largest_cc": True, "speed": "fast", "spleen": []})
        mask = read_with_itk(path)[0]
        assert np.unique(mask).tolist() == [0, *labels]
        centres = {n: np.argwhere(mask == n).mean(axis=0).astype(int) for n in labels}
        assert reply["centroids"] == {f"label_{n}": [str(n), *map(str, centre)] for n, centre in centres.items()}
    assert "six voxel indices" in run(server, roi=[1, 2]).json()["detail"]


def test_declared_values_and_its_stock_name_give_the_values_of_the_setting_labels(server):
    for options, values in [
        ({}, [1, 2, 3]),
        ({"declared_values": True}, [5, 1, 9]),
        ({"restore_label_idx": True}, [5, 1, 9]),
        ({"restore-label-idx": True}, [5, 1, 9]),
        ({"declared-values": "true", "restore_label_idx": False}, [5, 1, 9]),  # OHIF always sends the latter
        ({"declared_values": False, "restore_label_idx": True}, [1, 2, 3]),
    ]:
        path, reply = server.client.infer("m", "one", dict(options))
        assert reply["label_names"] == dict(zip(balls.BALLS, values, strict=True)), options
        assert "Did you mean" not in str(reply["warnings"]), options
        assert np.mean(read_with_itk(path)[0] == np.array([0, *values])[TRUTH]) > 0.99, options
    assert "declared_values cannot be 'yes'" in run(server, declared_values="yes").json()["detail"]
    assert "declared" not in " ".join(line for line in server.log.read_text().splitlines() if "is no setting" in line)
    # Slicer gives the value n to its nth segment, so a checkbox for this would mislabel them.
    assert not {"declared_values", "restore_label_idx"} & set(server.client.info()["models"]["m"]["config"])


def test_the_reply_warns_of_a_misspelt_declared_values(server):
    for key, meant in [("declaredValue", "declared_values"), ("restore_label_index", "restore_label_idx")]:
        _, reply = server.client.infer("m", "one", {key: True, "label_info": [], "colour": "red"})
        assert list(reply["label_names"].values()) == [1, 2, 3]
        ignored = [warning for warning in reply["warnings"] if "is ignored" in warning]
        assert ignored == [f"The key {key!r} is ignored. Did you mean {meant!r}?"]


def test_the_next_sample_is_cached_before_its_run(server, folder, labels):
    cache = Cache(folder / "cache")
    wait_for(lambda: not [*folder.glob("cache/*/leases/*")])
    cache.evictor.clear()
    scan = Path(server.client.next_sample("random", {})["path"])
    wait_for(lambda: [path for path in cache.root.glob("*/entry.json") if scan.name in path.read_text()])


def test_a_train_that_cannot_start_is_refused_with_the_reason(server, labels):
    far = GRID[1] + np.pad([[500]], ((0, 3), (3, 0)))
    assert "Train will skip this label" in submit(server, "one", affine=far).json()["warnings"][0]
    assert "No model has the label Segment_1" in submit(server, "two", names=["Segment_1"]).json()["warnings"][0]
    save_nifti(labels / "three.nii", (TRUTH == 1).astype(np.uint8) * 255, GRID[1])
    reply = requests.post(f"{server.url}/train/m", json={})
    assert reply.status_code == 400
    for reason in ("does not overlap", "1 (Segment_1)", "three.nii holds the value 255"):
        assert reason in reply.json()["detail"]


@pytest.mark.parametrize("fault", ["error", "killed"])
def test_a_later_failure_shows_in_the_status_and_the_stats(server, labels, fault):
    submit(server, "one")
    server.client.train_start(
        "m", ENDLESS_TRAIN | ({"learning_rate": 1e300, "max_epochs": 9} if fault == "error" else {})
    )
    if fault == "killed":
        wait_for(lambda: stats(server)["epoch"] > 0)
        for trainer in psutil.Process(server.process.pid).children():
            trainer.kill()
    status, reason = server.wait_for_training(120), "killed" if fault == "killed" else "learning_rate"
    assert (status["status"], stats(server)["stage"]) == ("ERROR", "failed")
    assert reason in status["error"]
    assert stats(server)["error"] == status["error"]
    assert "total_time" not in stats(server)


def test_what_a_submit_replaces_is_kept_with_its_names(server, folder, labels):
    submit(server, "two", names=["spleen", "liver"])
    first = (labels / "two.nii.gz").read_bytes()
    assert "warnings" not in submit(server, "two", TRUTH.clip(max=1), extension=".nrrd").json()
    assert [path.name for path in labels.iterdir()] == ["two.nrrd"]
    copy = max((folder / "studies" / ".earlier" / "labels" / "final" / "two").glob("*.nii.gz"))
    assert copy.read_bytes() == first
    assert json.loads(copy.with_suffix(".gz.json").read_text())["label_info"][0] == {"name": "spleen"}

    # Slicer uploads a volume that it opened locally at every Submit.
    server.client.upload_image(shutil.copy(folder / "studies" / "two.nii.gz", "two.nii.gz"), "two")
    assert lowmem.find_cases(folder / "studies")[0].names == dict(enumerate(balls.BALLS, start=1))
    assert submit(server, "absent").status_code == 404


def test_a_label_goes_with_its_scan_when_both_are_renamed_but_not_to_another_scan(server, folder, labels):
    def upload(content):
        return requests.put(f"{server.url}/datastore/image", files={"file": ("pat.01.nii.gz", content)}).json()["image"]

    def rename(old, new):
        for each in (folder / "studies", labels):
            (each / f"{old}.nii.gz").rename(each / f"{new}.nii.gz")
        wait_for(lambda: server.client.datastore()["objects"].get(new, {}).get("labels"))

    assert upload((folder / "studies" / "one.nii.gz").read_bytes()) == "pat.01"
    submit(server, "pat.01", np.array([0, 3, 1, 2])[TRUTH], names=["spleen", "lesion", "liver"])
    rename("pat.01", "renamed")
    assert "label_info" not in server.client.datastore()["objects"]["renamed"]["labels"]["final"]["info"]
    scores = lowmem.evaluate(
        make_model(folder / "app", labels="liver,spleen,lesion"), lowmem.find_cases(folder / "studies")
    )
    assert min(scores.by_label.values()) > 0.85

    rename("renamed", "pat.01")
    label = (labels / "pat.01.nii.gz").read_bytes()
    upload((folder / "studies" / "two.nii.gz").read_bytes())
    assert list(labels.iterdir()) == []
    assert next((folder / "studies" / ".earlier" / "labels" / "final" / "pat.01").glob("*.gz")).read_bytes() == label


def test_a_segmentation_copied_into_the_folder_and_a_stored_prediction_are_labels(server, folder, labels):
    assert "._one" not in server.client.datastore()["objects"]
    write_volume(labels / "one.seg.nrrd", Geometry(*GRID), np.uint8, [(TRUTH == 1) * 5])
    assert run(server, "three", save_label=True, label_tag="final").ok
    wait_for(lambda: server.client.info()["datastore"]["completed"] == 2)
    scores = lowmem.evaluate(
        make_model(folder / "app", labels="liver:5,spleen:1,lesion:9"), lowmem.find_cases(folder / "studies")
    )
    assert scores.by_case["one"]["liver"] > 0.9
    assert scores.by_case["three"] == dict.fromkeys(balls.BALLS, 1)


def test_one_bad_scan_is_a_refusal_and_does_not_end_a_batch(server, folder):
    cut = (folder / "studies" / "one.nii.gz").read_bytes()[:9000]
    requests.put(f"{server.url}/datastore/image", params={"image": "cut"}, files={"file": ("cut.nii.gz", cut)})
    for reply in (run(server, "cut"), run(server, files={"file": ("cut.nii.gz", cut)})):
        assert (reply.status_code, "truncated" in reply.json()["detail"]) == (400, True)
    assert list((folder / "tmp").glob("*.nii*")) == []
    results = requests.post(f"{server.url}/batch/infer/m?run_sync=true", json={"images": ["cut", "two"]}).json()
    stored = server.client.datastore()["objects"]["two"]["labels"]["original"]["info"]
    assert list(stored["params"]["label_names"]) == list(balls.BALLS)  # by which Slicer names the segments
    assert "truncated" in results["cut"]["error"]
    assert np.mean(read_with_itk(folder / "studies" / "labels" / "original" / "two.nii.gz")[0] == TRUTH) > 0.99


@pytest.mark.parametrize("how", ["by request", "in the folder"])
def test_the_cached_copy_goes_with_its_scan(server, folder, how):
    def is_cached():
        return any(entry.source.name == "brief.nii" for entry in Cache(folder / "cache").entries())

    scan = save_nifti(folder / "brief.nii", blobs((9, 9, 9))).rename(folder / "studies" / "brief.nii")
    wait_for(lambda: run(server, "brief").ok)
    assert is_cached()
    requests.delete(f"{server.url}/datastore/image?id=brief") if how == "by request" else scan.unlink()
    wait_for(lambda: not is_cached(), 30)


def test_no_request_reaches_outside_the_folders_or_chooses_code(server, folder):
    private, scan = folder / "private" / "scan.nii.gz", (folder / "studies" / "one.nii.gz").read_bytes()
    before = {path: path.read_bytes() for top in ("private", "app/lib") for path in (folder / top).glob("*.*")}

    def post(route, **body):
        return requests.post(f"{server.url}/{route}", json=body)

    def upload(image, name="a.nii.gz"):
        return requests.put(f"{server.url}/datastore/image", params={"image": image}, files={"file": (name, scan)})

    pointer = (
        f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nspacings: 1 1 1\nencoding: raw\ndata file: {private}\n\n"
    )
    replies = [
        run(server, str(private)),
        run(server, "private/scan.nii.gz"),
        run(server, str(folder / "studies" / ".." / "private" / "scan.nii.gz")),
        requests.post(f"{server.url}/infer/m?image=one", data={"params": json.dumps({"image": str(private)})}),
        requests.post(
            f"{server.url}/infer/m",
            data={"params": json.dumps({"image": str(private)})},
            files={"file": ("a.nii.gz", scan)},
        ),
        requests.post(f"{server.url}/infer/m?image=one", data={"params": "[1"}),
        requests.post(f"{server.url}/infer/wsi/m", params={"image": str(private)}, json={}),
        run(server, files={"file": ("a.nrrd", pointer)}),
        run(server, files={"file": ("a.nhdr", pointer)}),
        run(server, save_label=True, label_tag="../../private"),
        run(server, query={"session_id": str(folder / "private")}),
        run(server, query={"session_id": "expired"}),
        run(server, cache_limit="1KiB"),
        post("batch/infer/m", images=[str(private)]),
        post("batch/infer/m", label_tag="../../private"),
        post("train/m", bundle_path=str(folder / "private")),
        post("train/", m={"bundle_path": str(folder / "private")}),
        post("train/m", gpus=0.5),
        post("train/m", **{"network._target_": "torch.nn.Identity"}),
        submit(server, "one", tag="../../private"),
        upload("../private/scan"),
        upload(str(folder / "app" / "lib" / "conf"), "a.py"),
        upload("module", "a.py"),
    ]
    assert [(n, reply.text) for n, reply in enumerate(replies) if not 400 <= reply.status_code < 500] == []

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.add(__file__, os.path.join("..", "..", "private", "escaped.py"))  # noqa: PTH118
    assert not requests.put(f"{server.url}/session/?uncompress=true", files={"files": ("a.tar", archive.getvalue())}).ok
    assert {path: path.read_bytes() for top in ("private", "app/lib") for path in (folder / top).glob("*.*")} == before
    assert run(server, str(folder / "studies" / "one.nii.gz")).ok


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_uploaded_weights_run_no_code_and_the_earlier_ones_are_kept(server, folder):
    def upload(content):
        torch.save(content, buffer := io.BytesIO())
        return requests.put(f"{server.url}/model/m", files={"file": ("new.pt", buffer.getvalue())})

    published = folder / "app" / "model" / "m.pt"
    served = published.read_bytes()
    assert "new.pt cannot be read as weights" in upload({"model": Trap(folder / "sprung")}).json()["detail"]
    assert (published.read_bytes(), (folder / "sprung").exists()) == (served, False)
    assert "checksum" in upload(torch.load(published) | {"comment": "new"}).json()
    assert torch.load(published)["comment"] == "new"
    assert max((published.parent / "m" / "earlier").iterdir()).read_bytes() == served
