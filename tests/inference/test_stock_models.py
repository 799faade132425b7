"""Each built-in model against the stock app's own task for it, with one convolution for a network."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import SegResNet

import lowmem
from lowmem.models.files import builtin_files
from lowmem.models.networks import load_network
from lowmem.networks.build import build_network, meta_network
from tests.support.helpers import CONVOLUTION, ORIENTATIONS, affine_for, blobs, documented_code, layers_of, save_nifti

ORGANS = {"a": [[30, 41, 7], [33, 40, 8]], "b": [[51, 12, 15]], "background": [[9, 20, 3]]}
ORGAN = {"a": [[30, 41, 7], [38, 33, 7]], "background": [[20, 20, 7]]}
ON_ORGAN = {"label": "a", "foreground": ORGAN["a"], "background": ORGAN["background"]}
LABELS, WITH_BACKGROUND = {"a": 1, "b": 2}, {"a": 1, "b": 2, "background": 0}
WINDOWS = {"labels": LABELS, "roi_size": [32] * 3, "target_spacing": [1.3] * 3}
STOCK_CONFIGS = {name: (name, {}) for name in builtin_files() if not name.endswith("_pipeline")}
STOCK_CONFIGS["deepedit_unetr"] = ("deepedit", {"network": "unetr"})


@dataclass
class Pair:
    model: str
    task: str
    arguments: dict
    settings: dict = field(default_factory=dict)
    clicks: dict = field(default_factory=dict)
    request: dict | None = None
    codes: str = "RAS"
    spacing: tuple = (0.9, 1.2, 2.5)
    shape: tuple = (60, 52, 20)


DEEPEDIT = {"labels": WITH_BACKGROUND, "spatial_size": [32] * 3}
GROW_3D = {"dimension": 3, "model_size": [32, 48, 48]}
PAIRS = {
    "spine": Pair("localization_spine", "LocalizationSpine", WINDOWS, {"roi_size": 32}, codes="PIR"),
    "vertebrae": Pair("localization_vertebra", "LocalizationVertebra", WINDOWS, {"roi_size": 32}, codes="LPS"),
    "deepedit": Pair("deepedit", "DeepEdit", DEEPEDIT, {"roi_size": 32}, ORGANS),
    "deepedit_seg": Pair(
        "deepedit_seg", "DeepEdit", DEEPEDIT | {"type": "segmentation"}, {"roi_size": 32}, codes="ASL"
    ),
    "deepgrow_2d": Pair("deepgrow_2d", "Deepgrow", {}, {}, ORGAN, ON_ORGAN | {"slice": 7}, codes="LPS"),
    "deepgrow_2d, cropped": Pair(
        "deepgrow_2d", "Deepgrow", {}, {}, ORGAN, ON_ORGAN | {"slice": 7}, spacing=(6.1, 7.3, 2.0)
    ),
    "deepgrow_3d": Pair("deepgrow_3d", "Deepgrow", GROW_3D, {"roi_size": "32,48,48"}, ORGAN, ON_ORGAN),
    "deepgrow_3d, clicks far apart": Pair(
        "deepgrow_3d",
        "Deepgrow",
        GROW_3D | {"spatial_size": [48, 48]},
        {"roi_size": "32,48,48", "crop": "0,48,48"},
        ORGAN,
        ON_ORGAN,
        shape=(80, 70, 40),
    ),
    # The stock task puts its crop in the right place only at 1 mm.
    "vertebra": Pair(
        "segmentation_vertebra",
        "SegmentationVertebra",
        {"labels": LABELS, "roi_size": [128, 128, 96]},
        {},
        {"b": [[52, 50, 35]]},
        {"label": "b", "foreground": [[52, 50, 35]]},
        codes="LPS",
        spacing=(1, 1, 1),
        shape=(104, 100, 70),
    ),
    "sw_fastedit": Pair(
        "sw_fastedit",
        "SWFastEdit",
        {"labels": ["tumor", "background"], "label_names": {"tumor": 0, "background": 1}},
        {"labels": "tumor"},
        {"tumor": ORGAN["a"], "background": ORGAN["background"]},
        spacing=(1.7, 2.4, 3.0),
    ),
}


def prepared(folder, pair):
    """Its model and its scan. Every class covers some of the scan, and a click decides what lies around it."""
    flat = {"spatial_dims": 2} if pair.model == "deepgrow_2d" else {}
    network = CONVOLUTION | flat | ({"out_channels": 1} if "deepgrow" in pair.model else {})
    settings = {"labels": "a,b", "network": network, "cache_dir": folder / "cache", "device": "cpu"} | pair.settings
    model = lowmem.load_model(pair.model, settings, folder)
    voxels = blobs(pair.shape) * (12 if "spine" in pair.model or "vertebra" in pair.model else 2)
    scan = save_nifti(
        folder / "ct.nii", voxels + 208 * ("deepgrow" in pair.model), affine_for(pair.codes, pair.spacing)
    )

    state = build_network(model.configured).state_dict()
    weight, middle = state["conv.weight"], (1,) * (state["conv.weight"].ndim - 2)
    weight *= 0.05
    slopes = torch.tensor([0.0, 1.0, -1.0])
    slopes = slopes[1:2] if len(weight) == 1 else slopes[: len(weight)]
    weight[(slice(None), 0, *middle)] += slopes
    level = 0.5 if model.configured.clicks == "labels" else 0.0 if "deepgrow" in pair.model else -0.2
    state["conv.bias"][:] = -weight[:, 0].flatten(1).sum(1) * level - 0.1 * slopes.abs()
    for channel in range(model.configured.click_channels if model.configured.clicks != "centre" else 0):
        winner = (channel + 1) % model.configured.classes
        weight[(0 if len(weight) == 1 else winner, 1 + channel, *middle)] += -3 if len(weight) == 1 and channel else 3
    model.weights_dir.mkdir()
    torch.save({"net": state} if pair.model == "sw_fastedit" else state, model.published_path)
    torch.save(state, folder / "bare.pt")
    return model, scan


def voxels_of(path):
    return np.asanyarray(nib.load(path).dataobj)


def mask_of(scan, model, clicks):
    return voxels_of(lowmem.segment(scan, model, scan.with_name("ours.nii"), clicks=clicks).path)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Our masks by name, the stock tasks' jobs, and the stock models' descriptions."""
    tmp_path, jobs, ours = tmp_path_factory.mktemp("stock"), [], {}
    for number, (name, pair) in enumerate(PAIRS.items()):
        model, scan = prepared(folder := tmp_path / str(number), pair)
        ours[name] = mask_of(scan, model, pair.clicks)
        request = {"image": str(scan), **(pair.request or pair.clicks)}
        files = {"weights": str(folder / "bare.pt"), "mask": str(folder / "stock.nii")}
        jobs.append({"task": pair.task, "arguments": pair.arguments, "request": request, **files})
    (tmp_path / "jobs.json").write_text(json.dumps({"runs": jobs, "models": STOCK_CONFIGS}))
    command = [sys.executable, "-m", "tests.support.stock_side", tmp_path / "jobs.json"]
    stock = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False, timeout=500
    )
    assert stock.returncode == 0, stock.stderr[-3000:]
    return ours, jobs, json.loads((tmp_path / "models.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK_CONFIGS)
def test_the_network_the_labels_and_the_files_are_those_of_the_stock_config(compared, tmp_path, name):
    model, stock = lowmem.load_model(name, app_dir=tmp_path), compared[2][name]
    settings = model.configured
    assert layers_of(meta_network(settings)) == stock["layers"]
    assert list(settings.labels) == stock["labels"]
    assert f"{settings.pretrained_path}/{settings.pretrained_file}" == stock["url"]
    assert [model.pretrained_path.name, model.published_path.name] == stock["files"]


@pytest.mark.slow
def test_the_masks_are_those_of_the_stock_tasks(compared):
    ours, jobs, differing = *compared[:2], {}
    for (name, mask), job in zip(ours.items(), jobs, strict=True):
        expected = voxels_of(job["mask"])
        expected = expected > 0 if name == "vertebra" else expected  # ours goes into the selected segment
        assert 200 < np.count_nonzero(expected) < 0.9 * expected.size, name
        differing[name] = np.count_nonzero(mask != expected) / np.count_nonzero(expected)
    assert max(differing.values()) < 0.001, differing  # of the labelled voxels


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepedit", "sw_fastedit", "deepgrow_2d", "deepgrow_3d"])
def test_a_click_lands_on_its_voxel_in_every_orientation(tmp_path, name):
    model, _ = prepared(tmp_path, pair := PAIRS[name])
    label, flat = (
        next(iter(model.configured.labels)),
        np.full((44, 40, 36), 140 if "deepgrow" in name else 30, np.int16),
    )
    flat[:3, :3, :3] = 500
    for codes in ORIENTATIONS[:: 1 if name == "deepedit" else 5]:
        scan = save_nifti(tmp_path / f"{codes}.nii", flat, affine_for(codes, pair.spacing))
        found = np.argwhere(mask_of(scan, model, {label: [[31, 14, 24]]})[5:, 5:, 5:] == 1) + 5
        assert np.abs(found.mean(axis=0) - [31, 14, 24]).max() < 1.3, codes


def test_a_ball_that_lies_between_the_networks_voxels_still_counts(tmp_path):
    model, _ = prepared(tmp_path, PAIRS["sw_fastedit"])
    flat = np.full((90, 90, 90), 30, np.int16)
    flat[:9, :9, :9] = 500
    scan = save_nifti(tmp_path / "fine.nii", flat, affine_for("RAS", (0.2, 0.2, 0.2)))
    assert [mask_of(scan, model, {"tumor": own})[48, 48, 51] for own in ([], [[47, 47, 51]])] == [0, 1]


@torch.no_grad()
def test_the_documented_model_file_serves_the_weights_of_the_documented_stock_config(tmp_path, pytestconfig):
    page, config = pytestconfig.rootpath / "docs" / "how-to" / "move-from-the-stock-app.md", SimpleNamespace()
    exec(documented_code(page)[0], {"self": config, "SegResNet": SegResNet})
    for folder in ("model", "models"):
        (tmp_path / folder).mkdir()
    torch.save(config.network.state_dict(), tmp_path / "model" / "segmentation_custom.pt")
    (tmp_path / "models" / "segmentation_custom.yaml").write_text(documented_code(page, "yaml")[0])
    served = lowmem.load_model("segmentation_custom", app_dir=tmp_path).served()
    own, window = served.settings, torch.randn((1, 1, 16, 16, 16))
    assert (own.labels, own.spacing, own.roi_size) == (config.labels, config.target_spacing, config.roi_size)
    torch.testing.assert_close(load_network(served).eval()(window), config.network.eval()(window), atol=1e-4, rtol=0)


def test_the_table_of_models_has_every_built_in_one(pytestconfig):
    text = (pytestconfig.rootpath / "docs" / "reference" / "models.md").read_text(encoding="utf-8")
    assert [name for name in builtin_files() if f"\n| `{name}`" not in text] == []
