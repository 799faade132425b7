"""A sigmoid model's labels are those of the whole-volume code, in layers, painted, or in a file for each."""

from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from PIL import Image
from scipy import ndimage

import lowmem
from lowmem import LowmemError
from lowmem.cli import main
from lowmem.inference.uncertainty import uncertainty
from lowmem.models.checkpoint import write_checkpoint
from lowmem.models.pipeline import load_pipeline
from lowmem.networks.build import build_network
from lowmem.reporting.overlays import class_colour
from tests.support import balls, nested
from tests.support.helpers import (
    TINY_NETWORK,
    dice,
    make_model,
    publish_random_weights,
    read_with_itk,
    save_nifti,
    whole_volume_steps,
)

GRID = balls.centred("SLA", (1.5, 1.5, 1.5), (30, 34, 28))
TRUTH = nested.truth(*GRID)
AS_NNUNET = {"resampling": "nnunet", "blending": "nnunet", "axes": "kji", "zoom": 1.3}


def random_model(folder, count, **settings):
    """Each label covers about half of the scan, so that with many labels hardly two voxels are alike."""
    given = {"labels": [f"l{n}" for n in range(count)], "activation": "sigmoid", "intensity": "zscore"}
    model = make_model(folder, **given | settings)
    network = build_network(model.training_settings()).eval()
    list(network.parameters())[-1].data.zero_()
    write_checkpoint(model.published_path, network, model.training_settings())
    return model, network


@torch.no_grad()
def whole_volume_logits(scan, network, settings):
    spatial, intensity = whole_volume_steps(settings)
    resampled = mt.Compose(spatial)(mt.LoadImage(ensure_channel_first=True)(scan))
    image = mt.Compose(intensity)(resampled.clone()).as_tensor()[None]
    logits = sliding_window_inference(image, settings.roi_size, 1, network, 0.4, "gaussian", padding_mode="replicate")
    restored = MetaTensor(logits[0].sigmoid() - 0.5 if settings.restoring == "probabilities" else logits[0])
    restored.copy_meta_from(resampled)
    for step in reversed(spatial):
        restored = step.inverse(restored)
    return restored.numpy()


@pytest.fixture
def knowing(tmp_path):
    save_nifti("balls.nii.gz", balls.scanned(*GRID), GRID[1])
    nested.publish_knowing_weights(make_model(tmp_path, **nested.SETTINGS))
    return lambda **settings: make_model(tmp_path, **nested.SETTINGS | settings)


def assert_masks_equal(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (3, {}),
        (9, {"restoring": "probabilities"}),
        pytest.param(20, {"network": TINY_NETWORK}, marks=pytest.mark.slow),  # Its features are blended.
        pytest.param(255, {}, marks=pytest.mark.slow),
    ],
)
def test_layers_hold_the_labels_of_the_whole_volume(tmp_path, scan, count, settings):
    model, network = random_model(tmp_path, count, **settings)
    logits = whole_volume_logits(scan, network, model.run_settings())
    result = lowmem.segment(scan, model, "mask.seg.nrrd")
    masks, layers = nested.read_layers(result.path)
    found, is_clear = np.stack(list(masks.values())), abs(logits) > 1e-4
    assert is_clear.mean() > 0.99
    np.testing.assert_array_equal(found[is_clear], logits[is_clear] > 0)
    assert layers > count / 2
    assert count < 255 or len(np.unique(np.packbits(found, axis=0).reshape(32, -1), axis=1).T) > 10_000
    centres = {name: tuple(np.argwhere(mask).mean(axis=0).astype(int)) for name, mask in masks.items() if mask.any()}
    assert result.centroids == centres


@pytest.mark.parametrize(
    "settings", [{}, {"restoring": "nearest"}, {"resize": True}, {"blending": "none"}, AS_NNUNET, {"crop_above": 120}]
)
def test_painting_is_the_layers_laid_over_each_other(tmp_path, scan, settings):
    model, _ = random_model(tmp_path, 10, **settings)
    masks, _ = nested.read_layers(lowmem.segment(scan, model, "mask.seg.nrrd").path)
    expected = np.zeros((30, 26, 21), np.uint8)
    for number in (0, 1, 3, 4, 5, 6, 7, 8, 9, 2):
        expected[masks[f"l{number}"]] = number + 1
    painted = model.with_request({"painted": True, "paint_order": "l9,L2"})
    assert len(np.unique(expected)) > 5
    np.testing.assert_array_equal(read_with_itk(lowmem.segment(scan, painted, "mask.nii").path)[0], expected)


@pytest.mark.parametrize("restoring", ["logits", "nearest"])
def test_each_label_keeps_its_own_largest_component(tmp_path, scan, restoring):
    model, _ = random_model(tmp_path, 3, restoring=restoring)
    masks, _ = nested.read_layers(lowmem.segment(scan, model, "all.seg.nrrd").path)
    parts = {name: ndimage.label(mask, np.ones((3, 3, 3)))[0] for name, mask in masks.items()}
    assert max(each.max() for each in parts.values()) > 1
    largest = {name: each == 1 + np.bincount(each.ravel())[1:].argmax() for name, each in parts.items()}
    kept = lowmem.segment(scan, model.with_request({"largest_cc": True}), "kept.seg.nrrd")
    assert_masks_equal(nested.read_layers(kept.path)[0], largest)


def test_labels_that_do_not_overlap_share_a_layer(knowing):
    model = knowing(labels="liver:300,spleen:2,lesion:7")
    masks, layers = nested.read_layers(lowmem.segment("balls.nii.gz", model, "a.seg.nrrd", declared_values=True).path)
    assert layers == 2
    assert_masks_equal(masks, TRUTH)
    assert np.unique(read_with_itk("a.seg.nrrd")[0]).tolist() == [0, 2, 7, 300]
    masks, layers = nested.read_layers(
        lowmem.segment("balls.nii.gz", knowing(structures="spleen,lesion"), "b.seg.nrrd").path
    )
    assert (list(masks), layers) == (["spleen", "lesion"], 1)


def test_a_roi_is_cut_out_of_each_label(knowing):
    inside = np.zeros(GRID[0], bool)
    inside[3:19, 2:12, 17:] = True
    result = lowmem.segment("balls.nii.gz", knowing(), "mask.seg.nrrd", roi=[3, 19, 2, 12, 17, 28])
    assert_masks_equal(nested.read_layers(result.path)[0], {name: mask & inside for name, mask in TRUTH.items()})
    assert list(result.centroids) == ["liver", "lesion"]


@pytest.mark.parametrize("painted", [False, True])
def test_a_single_label_is_whole_in_a_plain_file(knowing, painted):
    for settings, expected in [
        ({"structures": "liver"}, TRUTH["liver"]),
        ({"merged": "all"}, TRUTH["liver"] | TRUTH["spleen"]),
    ]:
        lowmem.segment("balls.nii.gz", knowing(painted=painted, **settings), "mask.nii.gz")
        np.testing.assert_array_equal(read_with_itk("mask.nii.gz")[0], expected)


def test_what_cannot_be_written_is_refused_before_the_scan_is_cached(knowing, tmp_path):
    for name in ("mask.nii.gz", "mask.nrrd"):
        with pytest.raises(LowmemError, match=r"\.seg\.nrrd file, or a file for each structure.*painted=true"):
            lowmem.segment("balls.nii.gz", knowing(), name)
    with pytest.raises(LowmemError, match="paint_order names 'lever'"):
        lowmem.segment("balls.nii.gz", knowing(painted=True, paint_order="lever"), "mask.nii")
    with pytest.raises(LowmemError, match="needs a folder"):
        lowmem.segment("balls.nii.gz", knowing(), "mask.nii.gz", per_structure=True)
    with pytest.raises(LowmemError, match="would overwrite the scan"):
        lowmem.segment(Path("balls.nii.gz").rename("liver.nii.gz"), knowing(), ".", per_structure=True)
    assert not (tmp_path / "cache").exists()


def test_a_pipeline_goes_on_from_overlapping_labels(knowing, tmp_path):
    nested.publish_knowing_weights(make_model(tmp_path, "n", **nested.SETTINGS))
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "both.yaml").write_text("stages: [m, n]")
    pipeline = load_pipeline("both", nested.SETTINGS | {"cache_dir": tmp_path / "cache"}, tmp_path)
    with pytest.raises(LowmemError, match="labels may overlap"):
        lowmem.segment("balls.nii.gz", pipeline, "mask.nrrd")
    assert not (tmp_path / "cache").exists()
    assert_masks_equal(nested.read_layers(lowmem.segment("balls.nii.gz", pipeline, "mask.seg.nrrd").path)[0], TRUTH)


@pytest.mark.slow
def test_one_sigmoid_label_has_an_uncertainty(tmp_path, scan):
    model, _ = random_model(tmp_path, 1, network=TINY_NETWORK | {"dropout_prob": 0.3})
    assert 0.01 < uncertainty(scan, model, 4) < np.log(2)


@pytest.mark.slow
def test_the_gpu_gives_the_same_layers(tmp_path, scan, gpu):
    random_model(tmp_path, 10, spacing=2.5)
    on_gpu = {"device": "cuda", "all_in_gpu": True, "precision": "fp32"}
    for painted in (False, True):
        first, second = (
            nested.read_layers(lowmem.segment(scan, each, "mask.seg.nrrd").path)[0]
            for each in (make_model(tmp_path, painted=painted, **on) for on in ({}, on_gpu))
        )
        assert min(dice(first[name], second[name]) for name in first if first[name].sum() > 100) > 0.99


def test_any_model_writes_a_file_for_each_structure_under_a_name_that_is_safe(tmp_path, scan):
    stems = {"../up": "_._up", "a/b": "a_b", "A:b": "A_b_2", "nul": "_nul", "côte 1": "côte 1", "x" * 200: "x" * 180}
    model = make_model(tmp_path, labels=list(stems), intensity="zscore")
    publish_random_weights(model)
    plain = lowmem.segment(scan, model, "plain.nii.gz", declared_values=False)
    (folder := tmp_path / "out").mkdir()
    (folder / "notes.txt").write_text("mine")
    result = lowmem.segment(scan, model, folder, per_structure=True)
    assert {file.name for file in folder.iterdir()} == {"notes.txt", *(f"{stem}.nii.gz" for stem in stems.values())}
    classes, affine = read_with_itk(plain.path)
    assert len(np.unique(classes)) > 3
    for number, stem in enumerate(stems.values(), start=1):
        mask, own_affine = read_with_itk(folder / f"{stem}.nii.gz")
        np.testing.assert_array_equal(mask, classes == number)
        np.testing.assert_array_equal(own_affine, affine)
    assert (result.centroids, result.labels) == (plain.centroids, dict.fromkeys(stems, 1))
    assert "'a/b' in a_b.nii.gz" in " ".join(result.notes)


def test_painted_structures_come_with_a_warning(knowing):
    assert (
        "set painted=false" in lowmem.segment("balls.nii.gz", knowing(painted=True), "a", per_structure=True).notes[0]
    )
    np.testing.assert_array_equal(read_with_itk("a/liver.nii.gz")[0], TRUTH["liver"] & ~TRUTH["lesion"])


def test_no_structure_is_replaced_unless_all_are_written(knowing, monkeypatch):
    Path("out").mkdir()
    Path("out/liver.nii.gz").write_text("old")
    synced = []

    def full_at_the_last(_):
        synced.append(len(list(Path("out").iterdir())))
        if synced[-1] == 4:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_at_the_last)
    with pytest.raises(LowmemError, match=r"lesion\.nii\.gz \(No space"):
        lowmem.segment("balls.nii.gz", knowing(), "out", per_structure=True)
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == {"liver.nii.gz": "old"}


@pytest.mark.slow
def test_the_command_writes_layers_or_folders_with_previews_and_resumes(knowing, capsys, caplog):
    def run(line, status=0):
        assert main(f"segment --model model/m.pt {line}".split()) == status
        return "".join(capsys.readouterr()) + caplog.text

    def read(folder):
        return {name: read_with_itk(f"{folder}/{name}.nii.gz")[0] for name in TRUTH}

    save_nifti("scans/one.nii.gz", balls.scanned(*GRID), GRID[1])
    run("scans -o layered --preview")
    assert_masks_equal(nested.read_layers("layered/one.seg.nrrd")[0], TRUTH)
    run("balls.nii.gz -o single --per-structure --preview")
    assert_masks_equal(read("single"), TRUTH)
    for picture in ("layered/one.preview.png", "single/structures.preview.png"):
        colours = {colour for _, colour in Image.open(picture).getcolors(2**24)}
        assert {class_colour(1), class_colour(3)} <= colours
    run("scans -o many --per-structure")
    assert_masks_equal(read("many/one"), TRUTH)

    assert "add --overwrite or --resume" in run("scans -o many --per-structure", 1)
    assert "Skipped 1 scan" in run("scans balls.nii.gz -o many --per-structure --resume")
    assert_masks_equal(read("many/balls"), TRUTH)
    Path("many/one/spleen.nii.gz").unlink()
    assert "only some of the structures" in run("scans -o many --per-structure --resume", 1)
    assert "--per-structure" in run("balls.nii.gz -o mask.nii.gz", 1)
