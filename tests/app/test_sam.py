"""SAM 2 through a real server, with the requests of Slicer and OHIF."""

import json
import shutil

import numpy as np
import pytest
import requests
import SimpleITK as sitk

import lowmem
from benchmarks.sam_accuracy import bounds
from benchmarks.server import copy_app, serving
from lowmem.data.cases import labelled_cases
from lowmem_app import conf
from tests.support.helpers import TINY_NETWORK, affine_for, dice, save_nifti
from tests.support.sam import ellipsoid, real_weights

SHAPE, CLICK = (64, 56, 12), [26, 30, 5]
ORGAN = ellipsoid(SHAPE, CLICK, (14, 10, 2.6))


def test_the_flags_serve_it_beside_other_models_or_alone(tmp_path):
    shared = {"labels": "liver", "spacing": "2", "sam_window": "lung", "sam_2d.sam_window": "bone"}
    models = conf.models_from_conf({"sam2": "true", **shared}, tmp_path)
    assert list(models) == ["segmentation", "sam_2d", "sam_3d"]
    assert [models[name].run_settings().sam_window for name in ("sam_2d", "sam_3d")] == ["bone", "lung"]
    assert list(conf.models_from_conf({"models": "sam_3d"}, tmp_path)) == ["sam_3d"]
    assert "sam_3d" not in conf.models_from_conf({"models": "all"}, tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("sam")).joinpath("studies").mkdir()
    body = ellipsoid(SHAPE, (32, 28, 6), (30, 26, 999))
    voxels = np.select([ORGAN, body], [120, 10], -1000) + np.random.default_rng(0).normal(0, 6, SHAPE)
    save_nifti(folder / "studies" / "ct.nii.gz", voxels.astype(np.int16), affine_for("LPS", (2, 2, 1), (0, 0, -12)))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    app = copy_app(folder / "app")
    (app / "models" / "missing.yaml").write_text("extends: sam_3d")
    flags = {"models": "organs,missing", "sam2": "true", "organs.labels": "liver,spleen", "sam_size": 256}
    flags |= {"sam_2d.sam_plane": "coronal"}  # The clients could not take such a mask.
    flags |= {"sam_weights": real_weights(), "missing.sam_weights": folder / "absent.pt", "device": "cpu"}
    with serving(app, folder / "studies", flags | {"cache_dir": folder / "cache"}) as server:
        yield server


def as_slicer(server, model, **prompts):
    table = server.client.info()["models"][model]["config"]
    options = {name: value[0] if isinstance(value, list) else value for name, value in table.items()}
    request = {"label": "spleen", "foreground": [], "background": [], "reset_state": True, "result_extension": ".nrrd"}
    path, reply = server.client.infer(model, "ct", request | options | prompts)
    return sitk.GetArrayFromImage(sitk.ReadImage(path)).T, path, reply


def refusal(server, model, **prompts):
    reply = requests.post(f"{server.url}/infer/{model}?image=ct", data={"params": json.dumps(prompts)})
    assert 400 <= reply.status_code < 500
    return reply.json()["detail"]


@pytest.mark.slow
def test_clients_see_two_models_with_the_apps_labels_and_no_trainer(server):
    info = server.client.info()
    for name, dimension in (("sam_2d", 2), ("sam_3d", 3)):
        model = info["models"][name]
        assert (model["type"], model["dimension"]) == ("deepgrow", dimension)
        assert model["labels"] == {"liver": 1, "spleen": 2}
    assert (info["labels"], list(info["trainers"])) == (["liver", "spleen"], ["organs"])


@pytest.mark.slow
def test_mistakes_get_their_reason_and_the_other_models_go_on(server):
    assert "absent.pt, which is no file or folder" in refusal(server, "missing", foreground=[CLICK])
    assert "lies outside ct.nii.gz" in refusal(server, "sam_3d", foreground=[[26, 30, 12]])
    assert "holds no voxel" in refusal(server, "sam_2d", roi=[9, 9, 9, 9, 5, 5], slice=5)
    assert "needs a click" in refusal(server, "sam_2d", foreground=[], background=[], slice=None)
    assert "request cannot set" in refusal(server, "sam_2d", foreground=[CLICK], sam_weights="a/b")
    assert "'sam_window'" in refusal(server, "sam_2d", foreground=[CLICK], window="lung")
    # OHIF sends neither a label nor a slice, and gets the file alone.
    params = {"foreground": [CLICK], "background": [], "result_extension": ".nrrd", "result_compress": False}
    reply = requests.post(f"{server.url}/infer/sam_2d?image=ct&output=image", data={"params": json.dumps(params)})
    mask = np.frombuffer(reply.content[-ORGAN.size :], np.uint8).reshape(SHAPE, order="F")
    assert dice(mask[..., 5] == 1, ORGAN[..., 5]) > 0.9


@pytest.mark.slow
def test_in_2d_the_mask_is_in_the_slice_that_the_user_sees(server):
    def slices(**prompts):
        return np.flatnonzero(as_slicer(server, "sam_2d", **prompts)[0].any(axis=(0, 1))).tolist()

    roi = [*bounds(ORGAN)[:4], 10, 0]
    assert slices(foreground=[CLICK, [26, 30, 4]], slice=4) == [4]
    assert slices(roi=roi, slice=4) == [4]
    assert slices(roi=roi, slice=7) == [5]  # Slicer's view of slice 5 is 7 mm from the origin.
    assert slices(roi=roi, slice=230) == [5]


@pytest.mark.slow
def test_a_mask_from_a_box_is_submitted_and_trained_on(server, folder, tmp_path):
    mask, path, reply = as_slicer(server, "sam_3d", roi=bounds(ORGAN))
    assert dice(mask == 1, ORGAN) > 0.9
    assert (reply["label_names"], reply["warnings"]) == ({"spleen": 1}, [])
    server.client.save_label(
        "ct", shutil.copy(path, tmp_path / "label.nrrd"), params={"label_info": [{"name": "spleen"}]}
    )
    settings = {"labels": "spleen", "network": TINY_NETWORK, "roi_size": 16, "max_epochs": 1, "steps_per_epoch": 1}
    model = lowmem.load_model("spleen", settings | {"device": "cpu"})
    lowmem.train(model, labelled_cases(folder / "studies"))
    assert model.published_path.is_file()
