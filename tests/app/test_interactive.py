"""A real server with `--conf models all` answers the clicks that Slicer and OHIF send."""

import json

import numpy as np
import pytest
import requests
import torch

import lowmem
from benchmarks.server import copy_app, serving
from lowmem.networks.build import build_network
from tests.app.clients import AS_SLICER, default_options, mask_in
from tests.support.helpers import CONVOLUTION, affine_for, blobs, read_with_itk, save_nifti

pytestmark = pytest.mark.slow

STOCK_TYPES = {
    "segmentation": "segmentation",
    "segmentation_spleen": "segmentation",
    "segmentation_vertebra": "deepgrow",
    "localization_spine": "segmentation",
    "localization_vertebra": "segmentation",
    "vertebra_pipeline": "segmentation",
    "deepedit": "deepedit",
    "deepedit_seg": "segmentation",
    "deepgrow_2d": "deepgrow",
    "deepgrow_3d": "deepgrow",
    "deepgrow_pipeline": "deepgrow",
    "sw_fastedit": "deepedit",
    "sw_fastedit_seg": "segmentation",
    "Histogram+GraphCut": "scribbles",
}
SMALL = {
    "deepedit": {"network": CONVOLUTION, "roi_size": 16},
    "deepgrow_2d": {"network": CONVOLUTION | {"spatial_dims": 2, "out_channels": 1}, "roi_size": [1, 24, 24]},
    "deepgrow_3d": {"network": CONVOLUTION | {"out_channels": 1}, "roi_size": 16},
    "segmentation_vertebra": {"network": CONVOLUTION, "roi_size": 16},
}
POINT, OTHER = [12, 9, 7], [20, 15, 11]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interactive")
    for seed in range(2):
        save_nifti(folder / "studies" / f"scan{seed}.nii.gz", 3 * blobs((28, 24, 18), seed), affine_for("LPS"))
    copy_app(folder / "app")
    return folder


@pytest.fixture(scope="module")
def models(folder):
    """Load small models, and put weights for them where the stock app keeps its own."""
    models = {name: lowmem.load_model(name, own | {"device": "cpu"}, folder / "app") for name, own in SMALL.items()}
    (folder / "app" / "model").mkdir()
    for name, model in models.items():
        state = build_network(model.configured).state_dict()
        for kernels, gain in zip(state["conv.weight"], np.linspace(2, -2, len(state["conv.bias"])), strict=True):
            kernels[1:].abs_().mul_(gain)  # so that a click changes the mask
        torch.save(state, folder / "app" / "model" / f"pretrained_{name.replace('edit', 'edit_dynunet')}.pt")
    return models


@pytest.fixture(scope="module")
def server(folder, models):
    conf = {"models": "all", "use_pretrained_model": "false", "labels": "own", "cache_dir": folder / "cache"}
    conf |= {f"{name}.{key}": json.dumps(value) for name, own in SMALL.items() for key, value in own.items()}
    with serving(folder / "app", folder / "studies", conf | {"device": "cpu", "preload": "true"}) as server:
        yield server


def ask(server, name, **params):
    """Run with every option of the model's table, as Slicer does."""
    params = default_options(server, "models", name) | AS_SLICER | params
    return requests.post(f"{server.url}/infer/{name}?image=scan0&output=image", data={"params": json.dumps(params)})


def direct(folder, model, clicks=None):
    result = lowmem.segment(folder / "studies" / "scan0.nii.gz", model, "direct.nrrd", clicks=clicks)
    return read_with_itk(result.path)[0]


def test_every_stock_model_is_offered_with_its_type_and_labels(server):
    info = server.client.info()
    models = {name: model for name, model in info["models"].items() if name != "GMM+GraphCut"}
    assert {name: model["type"] for name, model in models.items()} == STOCK_TYPES
    assert [name for name, model in models.items() if model["dimension"] == 2] == ["deepgrow_2d"]
    assert (models["segmentation"]["labels"], models["localization_spine"]["labels"]) == ({"own": 1}, {"spine": 1})
    assert list(models["deepedit"]["labels"].values()) == list(range(1, 8))
    assert (len(models["vertebra_pipeline"]["labels"]), info["labels"].index("background")) == (
        24,
        len(info["labels"]) - 1,
    )
    assert {"deepedit", "deepgrow_2d", "sw_fastedit", "localization_spine"} <= set(info["trainers"])
    assert "no effect" not in server.log.read_text()


def test_deepedit_follows_slicers_and_ohifs_clicks(server, folder, models):
    clicks = {"right kidney": [POINT], "background": [OTHER]}
    expected, plain = direct(folder, models["deepedit"], clicks), direct(folder, models["deepedit"])
    assert (expected != plain).any()
    every = {name: [] for name in server.client.info()["labels"]}
    slicers = every | clicks | {"label": "right kidney", "reset_state": True, "roi": [1, 2, 1, 2, 1, 2], "L3": [POINT]}
    for params in (slicers, clicks | {"restore_label_idx": False, "result_compress": False}):
        np.testing.assert_array_equal(mask_in(ask(server, "deepedit", **params))[0], expected)
    assert "The clicks on L3 are ignored" in server.log.read_text().replace("'", "")
    np.testing.assert_array_equal(mask_in(ask(server, "deepedit_seg"))[0], plain)
    declared = mask_in(ask(server, "deepedit_seg", restore_label_idx=True))[0]
    np.testing.assert_array_equal(declared, np.array([0, 1, 2, 3, 6, 7, 8, 9])[plain])


@pytest.mark.parametrize(
    ("name", "params", "clicks"),
    [
        ("deepgrow_3d", {"label": "liver", "foreground": [POINT], "background": [OTHER]}, {"background": [OTHER]}),
        ("deepgrow_3d", {"foreground": [POINT], "background": []}, {}),
        ("deepgrow_2d", {"label": "new", "foreground": [POINT, OTHER], "background": [], "slice": 7}, {}),
        ("segmentation_vertebra", {"label": "L2", "foreground": [OTHER, POINT], "background": []}, {}),
    ],
)
def test_an_object_comes_back_as_a_binary_mask(server, folder, models, name, params, clicks):
    mask = mask_in(ask(server, name, **params))[0]
    np.testing.assert_array_equal(mask, direct(folder, models[name], {params.get("label", "it"): [POINT]} | clicks))
    assert np.unique(mask).tolist() in ([0, 1], [1])


def test_clicks_that_cannot_work_are_refused_with_the_reason(server):
    for name, params, reason in [
        ("deepedit", {"label": "L3", "L3": [POINT]}, "has no label"),
        ("deepedit", {"liver": [[1, 2, 99]]}, "lies outside"),
        ("deepedit", {"liver": POINT}, "give a list of voxel indices"),
        ("deepedit", {"clicks": "none"}, "cannot set"),
        ("deepgrow_3d", {"label": "liver", "foreground": [], "background": [POINT]}, "needs a click inside"),
        ("deepgrow_2d", {"label": "liver", "foreground": [POINT], "slice": 3}, "needs a click inside"),
        ("deepgrow_3d", {"label": "background", "foreground": [POINT]}, "Select the segment"),
        ("segmentation_vertebra", {"label": "liver", "foreground": [POINT]}, "has no label"),
        ("vertebra_pipeline", {}, "has no weights yet"),
    ]:
        reply = ask(server, name, **params)
        assert (reply.status_code, reason in reply.text) == (400, True), reply.text


def test_training_all_models_passes_over_those_that_are_refused(server, folder):
    assert requests.post(f"{server.url}/train/", json={}).status_code == 400
    label = save_nifti(folder / "lesion.nii.gz", (blobs((28, 24, 18), 1) > 0).astype(np.uint8), affine_for("LPS"))
    reply = server.client.save_label("scan1", str(label), params={"label_info": [{"name": "lesion", "idx": 1}]})
    assert "learnt only by deepgrow_2d, deepgrow_3d" in str(reply)
    params = {"max_epochs": 1, "steps_per_epoch": 1}
    mistyped = requests.post(f"{server.url}/train/", json=params | {"deepgrow_3d": {"all_in_gpu": "never"}})
    assert mistyped.status_code == 400 and "all_in_gpu" in mistyped.text
    assert requests.get(f"{server.url}/train/").status_code == 404  # not even deepgrow_2d, which comes first
    replies = requests.post(f"{server.url}/train/", json=params).json()
    assert server.wait_for_training(300)["status"] == "DONE", server.log.read_text()[-3000:]
    assert [name for name, each in replies.items() if each["result"]] == ["deepgrow_2d", "deepgrow_3d"]
    assert "none of the model's labels" in replies["deepedit"]["detail"]


def test_a_batch_stores_deepedits_masks_with_their_names(server, folder, models):
    assert requests.post(f"{server.url}/batch/infer/deepedit_seg?images=all&run_sync=true", json={}).ok
    stored = server.client.datastore()["objects"]["scan0"]["labels"]["original"]
    assert stored["info"]["params"]["label_names"] == models["deepedit"].configured.class_numbers
    mask, _ = read_with_itk(folder / "studies" / "labels" / "original" / f"scan0{stored['ext']}")
    np.testing.assert_array_equal(mask, direct(folder, models["deepedit"]))
