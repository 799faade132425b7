"""`roi`, `largest_cc`, centroids and `speed=fast`."""

import numpy as np
import pytest
import torch
from monai.transforms import KeepLargestConnectedComponent

import lowmem
from lowmem.cli import main
from lowmem.data.cases import Case
from lowmem.devices import precision
from lowmem.postprocessing import components, slabs
from lowmem.sliding_window.predictors import TorchPredictor
from tests.support.helpers import (
    ORIENTATIONS,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    read_with_itk,
    save_nifti,
)

POINTWISE = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 1, "conv_only": True}


def mask_of(scan, model, **options):
    return read_with_itk(lowmem.segment(scan, model, scan.with_name("mask.nrrd"), **options).path)[0]


def threshold_model(folder, **settings):
    """Its one label is what lies above -500."""
    weights = {"conv.weight": torch.tensor([0.0, 1.0]).view(2, 1, 1, 1, 1), "conv.bias": torch.tensor([0.0, 500.0])}
    torch.save(weights, folder / "threshold.pt")
    given = {"labels": "body", "network": POINTWISE, "intensity": "none", "spacing": 1, "precision": "fp32"}
    return make_model(folder, weights="threshold.pt", **given | settings)


@pytest.fixture
def windows_run(monkeypatch):
    counts, call = [], TorchPredictor.__call__

    def counted(self, windows):
        counts.extend([1] * len(windows) * (not windows.is_meta))
        return call(self, windows)

    monkeypatch.setattr(TorchPredictor, "__call__", counted)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_box_holds_the_whole_runs_mask_and_the_rest_is_background(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(slabs, "_SLICES", 4)
    random = np.random.default_rng(seed)
    shape = random.permutation([random.choice([1, 2, 9]), *random.integers(15, 30, 2)])
    affine = affine_for(random.choice(ORIENTATIONS), random.uniform(0.6, 3, 3))
    scan = save_nifti(tmp_path / "s.nii", blobs(shape, seed), affine)
    overlap, spacing = random.choice([0, 0.4, 0.7]), random.uniform(0.9, 2.5)
    model = make_model(tmp_path, spacing=spacing, roi_size=random.integers(5, 12, 3).tolist(), overlap=overlap)
    publish_random_weights(model)
    whole = mask_of(scan, model)
    for _ in range(3):
        starts = random.integers(-2, shape)
        stops = random.integers(np.maximum(starts, 0) + 1, shape + 3)
        inside = tuple(map(slice, np.maximum(starts, 0), stops))
        expected = np.zeros_like(whole)
        expected[inside] = whole[inside]
        roi = [int(end) for pair in zip(starts, stops, strict=True) for end in random.permutation(pair)]
        np.testing.assert_array_equal(mask_of(scan, model, roi=roi), expected)


@pytest.mark.parametrize(("speed", "windows"), [("normal", 8), ("fast", 1)])
def test_a_box_costs_only_its_own_windows(tmp_path, windows_run, speed, windows):
    voxels = blobs((64, 64, 64)) - 500
    scan, inside = save_nifti(tmp_path / "s.nii", voxels, affine_for("LPS")), np.s_[28:35, 28:35, 28:35]
    mask = mask_of(scan, threshold_model(tmp_path, speed=speed, overlap=0), roi=[28, 35] * 3)
    assert len(windows_run) == windows
    assert mask.sum() == mask[inside].sum() > 0
    assert (mask[inside] == (voxels[inside] > -500))[voxels[inside] != -500].all()


@pytest.mark.parametrize(
    ("roi", "words"),
    [
        *[(roi, "six voxel indices") for roi in ([1, 2, 3], "123456", [0, 5, 0, 5, 0, "x"], [0, 5, 0, 5, 0, np.nan])],
        *[(roi, "holds no voxel") for roi in ([3, 3, 0, 5, 0, 5], [0, 5, 0, 5, 900, 950])],
    ],
)
def test_a_box_that_makes_no_sense_is_refused(tmp_path, scan, roi, words):
    with pytest.raises(lowmem.LowmemError, match=words):
        lowmem.segment(scan, threshold_model(tmp_path), tmp_path / "mask.nii", roi=roi)


def test_the_command_line_takes_a_box(tmp_path, scan):
    threshold_model(tmp_path)
    file = tmp_path / "body.yaml"
    file.write_text(f"{{labels: [body], network: {POINTWISE}, intensity: none, spacing: 1, weights: threshold.pt}}")
    options = ["--model", str(file), "--set", f"cache_dir={tmp_path}", "-o", str(tmp_path / "mask.nii")]
    assert main(["segment", str(scan), *options, "--roi", "1", "4", "2", "6", "3", "8"]) == 0
    mask = read_with_itk(tmp_path / "mask.nii")[0]
    assert mask.sum() == mask[1:4, 2:6, 3:8].sum() == 60


def test_largest_cc_is_monais_and_centroids_are_those_of_the_written_mask(tmp_path, monkeypatch):
    monkeypatch.setattr(components, "_VOXELS_AT_ONCE", 2000)
    scan = save_nifti(tmp_path / "s.nii", blobs((31, 26, 37)), affine_for("PSL", (1.1, 0.9, 1.3)))
    model = make_model(tmp_path, labels="a:7,b:300,c:1")
    publish_random_weights(model)
    plain = mask_of(scan, model)
    result = lowmem.segment(scan, model.with_request({"largest_cc": True}), tmp_path / "m.nii", declared_values=True)
    expected = np.asarray(KeepLargestConnectedComponent(is_onehot=False)(torch.tensor(plain)[None])[0]).astype(int)
    assert (expected != plain).any()
    mask = read_with_itk(result.path)[0]
    np.testing.assert_array_equal(mask, np.array([0, 7, 300, 1])[expected])
    found = {name: np.argwhere(mask == value) for name, value in result.labels.items() if value in mask}
    assert result.centroids == {name: tuple(places.mean(axis=0).astype(int)) for name, places in found.items()}


def test_evaluate_scores_the_mask_that_run_would_write(tmp_path):
    voxels = np.full((20, 20, 20), -1000, np.int16)
    voxels[2:8, 2:8, 2:8] = voxels[14:17, 14:17, 14:17] = 40
    label = (voxels > 0).astype(np.uint8)
    label[10:] = 0
    cases = [Case("s", save_nifti(tmp_path / "s.nii", voxels), save_nifti(tmp_path / "l.nii", label))]
    scores = [lowmem.evaluate(threshold_model(tmp_path, largest_cc=keeps), cases).mean for keeps in (False, True)]
    assert scores == pytest.approx([2 * 216 / (2 * 216 + 27), 1])


@pytest.mark.slow
@pytest.mark.parametrize("intensity", ["none", "zscore", "radiology", "-1000,400"])
@pytest.mark.parametrize(("modality", "shift", "windows"), [("", 0, 2), ("MR", 0, 27), ("", 1100, 27)])
def test_fast_gives_the_network_one_window_of_a_cts_air(tmp_path, windows_run, intensity, modality, shift, windows):
    voxels = np.random.default_rng(0).integers(-1024, -950, (44, 44, 44)).astype(np.int16)
    voxels[17:27, 17:27, 17:27] = 40
    scan = save_nifti(tmp_path / "s.nii", voxels + shift)
    model = threshold_model(tmp_path, speed="fast", intensity=intensity, modality=modality)
    mask = mask_of(scan, model)
    if (intensity, shift) == ("none", 0):
        np.testing.assert_array_equal(mask, voxels > 0)
    assert len(windows_run) == windows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speed", "has_bf16", "asked", "used"),
    [
        ("fast", True, "auto", "bf16"),
        ("fast", False, "auto", "fp32"),
        ("fast", True, "fp32", "fp32"),
        ("normal", True, "auto", "fp32"),
    ],
)
def test_fast_reduces_the_precision_only_where_that_is_faster(
    tmp_path, scan, monkeypatch, speed, has_bf16, asked, used
):
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: has_bf16)
    result = lowmem.segment(scan, threshold_model(tmp_path, speed=speed, precision=asked), tmp_path / "mask.nii")
    assert result.memory["precision"] == used
