"""A real server segments from scribbles, and chooses the next sample by its uncertainty."""

import json

import numpy as np
import pytest
import requests

from benchmarks.server import copy_app, serving
from lowmem.inference.uncertainty import uncertainty
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry
from tests.app.clients import mask_in, wait_for
from tests.support import balls
from tests.support.helpers import (
    TINY_NETWORK,
    blobs,
    dice,
    make_model,
    publish_random_weights,
    save_nifti,
)

pytestmark = pytest.mark.slow

CUT = "Histogram+GraphCut"
SEGMENTS = [{"name": name, "id": n} for n, name in enumerate(["a", "foreground_scribbles", "background_scribbles"], 1)]
FOREGROUND, BACKGROUND = 2, 3  # the other way round than MONAI Label's defaults
CENTRE, RADIUS = (18, -10, 6), 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistance")
    for seed in range(3):
        save_nifti(folder / "studies" / f"scan{seed}.nii.gz", blobs((24, 20, 18), seed))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return make_model(copy_app(folder / "app"), network=TINY_NETWORK)


@pytest.fixture(scope="module")
def server(folder, model):
    conf = {"models": "m", "m.labels": "a,b,c", "cache_dir": folder / "cache", "device": "cpu"}
    conf |= {"epistemic_enabled": "true", "epistemic_samples": 3, "bundles": "spleen_ct"}
    with serving(folder / "app", folder / "studies", conf) as server:
        yield server


def test_the_start_says_what_is_not_served(server):
    assert "python -m monai.bundle download --name spleen_ct " in server.log.read_text()


def test_next_sample_offers_the_least_sure_scan_and_scores_only_what_has_changed(server, folder, model):
    client = server.client

    def score_now():
        return requests.post(f"{server.url}/scoring/m_epistemic?run_sync=true", json={}).json()["executed"]

    def tasks():
        reply = requests.get(f"{server.url}/scoring/?all=true")
        return [task["status"] for task in reply.json()] if reply.ok else []

    assert (client.next_sample("last", {})["id"], tasks()) == ("scan2", [])  # there are no weights yet
    assert requests.post(f"{server.url}/activelearning/best", json={}).status_code == 404
    publish_random_weights(model)
    client.next_sample("first", {})
    client.next_sample("first", {})
    write_volume(path := folder / "label.nii", Geometry((1, 1, 1), np.eye(4)), "u1", [np.ones((1, 1, 1))])
    client.save_label("scan0", str(path), tag="draft")
    wait_for(lambda: tasks() not in (["SUBMITTED"], ["RUNNING"]), 180)
    assert tasks() == ["DONE"]

    scores = {path.name[:5]: uncertainty(path, model, 3) for path in (folder / "studies").glob("*.nii.gz")}
    offered = [client.next_sample("m_epistemic", {}) for _ in scores]
    assert [each["id"] for each in offered] == sorted(scores, key=scores.get, reverse=True)
    assert {each["id"]: each["m_epistemic"] for each in offered} == pytest.approx(scores, rel=0.01)
    assert "draft" in client.datastore()["objects"]["scan0"]["labels"]
    assert (score_now(), tasks()) == (0, ["DONE"])
    save_nifti(folder / "studies" / "scan1.nii.gz", blobs((24, 20, 18), 9))
    assert score_now() == 1
    publish_random_weights(model)
    assert score_now() == 3


def patient(codes):
    """Make a ball as bright as a spleen, in fat, and a second one that only a box or the scribbles tell from it."""
    shape, affine = balls.centred(codes, (1.5, 1.6, 2.0), (104, 96, 70))
    positions = np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    organ = np.linalg.norm(positions - CENTRE, axis=-1) < RADIUS
    twin = np.linalg.norm(positions - (-58, 52, -48), axis=-1) < 9
    voxels = np.where(organ | twin, 100, -100) + np.random.default_rng(0).integers(-15, 15, shape)
    return voxels.astype(np.int16), affine, organ


def cut(server, tmp_path, voxels, affine, marks, **params):
    files = {"file": save_nifti(tmp_path / "scan.nii", voxels, affine)}
    if marks is not None:
        files["label"] = save_nifti(tmp_path / "marks.nii.gz", marks, affine)
    return requests.post(
        f"{server.url}/infer/{CUT}?output=image",
        data={"params": json.dumps({"label_info": SEGMENTS, "roi": [], "result_extension": ".nrrd"} | params)},
        files={key: (path.name, path.read_bytes()) for key, path in files.items()},
    )


@pytest.mark.parametrize("codes", ["LPS", "RAS", "PIR"])
def test_a_box_alone_gives_the_organ_in_it(server, tmp_path, codes):
    voxels, affine, organ = patient(codes)
    roi = [int(bound) for along in np.nonzero(organ) for bound in (along.max() + 5, along.min() - 4)]
    mask, placed = mask_in(cut(server, tmp_path, voxels, affine, np.zeros(organ.shape, "u1"), roi=roi))
    assert dice(mask == 1, organ) > 0.93
    np.testing.assert_allclose(placed, affine, atol=1e-4)


@pytest.mark.parametrize("slice_offset", [0, 1])
def test_strokes_on_one_thin_slice_give_the_organ_without_a_box(server, tmp_path, slice_offset):
    voxels, affine, organ = patient("LPS")
    i, j, k = np.argwhere(organ).mean(axis=0).astype(int) + np.array([0, 0, slice_offset])
    marks = np.zeros(organ.shape, np.uint8)
    marks[i - 10 : i + 10, j - 5 : j + 5, k] = FOREGROUND
    marks[i - 10 : i + 10, j + 20 : j + 26, k] = BACKGROUND
    marks[:9, :9] = 1
    mask, _ = mask_in(cut(server, tmp_path, voxels, affine, marks))
    assert dice(mask == 1, organ) > 0.9


def test_scribbles_that_cannot_work_are_refused_with_the_reason(server, folder, tmp_path):
    voxels, affine = blobs((20, 20, 20)), np.eye(4)
    empty = np.zeros(voxels.shape, np.uint8)
    for marks, params, reason in [
        (empty + FOREGROUND, {}, "paint both"),
        (empty, {"roi": [0, 20] * 3}, "smaller box"),
        (empty, {"roi": [5, 9] * 3, "lamda": -1}, "lamda cannot be -1"),
        (empty, {"roi": [5, 9] * 3, "label_info": ["a"]}, "label_info cannot be"),
        (None, {"roi": [5, 9] * 3}, "Send the scribbles"),
        (empty, {"label": str(folder / "studies" / "scan0.nii.gz")}, "not in params"),
    ]:
        reply = cut(server, tmp_path, voxels, affine, marks, **params)
        assert (reply.status_code, reason in reply.text) == (400, True), reply.text
    assert requests.post(f"{server.url}/batch/infer/{CUT}?run_sync=true", json={}).status_code == 404
