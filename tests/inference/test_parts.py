"""A model of several networks gives what running each by itself, and then merging or cropping, would give."""

import json
import weakref

import numpy as np
import pytest
import torch

import lowmem
from lowmem import LowmemError
from lowmem.cli import main
from lowmem.inference import parts as parts_module
from lowmem.inference.uncertainty import uncertainty
from lowmem.models.foreign import Region
from lowmem.networks.build import build_network
from lowmem.settings.layers import resolve
from tests.support.helpers import (
    TINY_NETWORK,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    read_with_itk,
    save_nifti,
    whole_volume_mask,
)
from tests.support.imported import hand_made, load_imported, seeded_part


@pytest.fixture
def two_parts(tmp_path, scan):
    """The second part has a label that the model lacks. Each part comes with its whole-volume mask."""
    made = [seeded_part(tmp_path, "a,b", 1), seeded_part(tmp_path, "d,spare,c", 2, roi_size=12, spacing=1.7)]
    masks = [whole_volume_mask(scan, network, resolve(part.trained)) for part, (network,) in made]
    return hand_made("a:1,b:2,c:7,d:9", *(part for part, _ in made)), masks


def mask_of(scan, model, **arguments):
    return read_with_itk(lowmem.segment(scan, model, "mask.nii", declared_values=True, **arguments).path)[0]


def merged(masks):
    later = np.array([0, 9, 0, 7])[masks[1]]
    return np.where(later, later, masks[0])


def test_parts_are_merged_by_name_and_the_later_one_wins(tmp_path, scan, two_parts, monkeypatch):
    imported, masks = two_parts
    model = load_imported(monkeypatch, tmp_path, imported)
    mask = mask_of(scan, model)
    assert set(np.unique(mask)) == {0, 1, 2, 7, 9}
    assert np.mean(mask == merged(masks)) > 0.999
    in_box = mask_of(scan, model, roi=[3, 20, 5, 18, 2, 11])
    np.testing.assert_array_equal(in_box[3:20, 5:18, 2:11], mask[3:20, 5:18, 2:11])
    assert np.count_nonzero(in_box) == np.count_nonzero(mask[3:20, 5:18, 2:11])


def test_only_one_network_is_held_at_a_time(tmp_path, scan, two_parts, monkeypatch):
    held, load = [], parts_module.loaded_network

    def watched(served):
        assert not any(network() for network in held)
        held.append(weakref.ref(network := load(served)))
        return network

    monkeypatch.setattr(parts_module, "loaded_network", watched)
    mask_of(scan, load_imported(monkeypatch, tmp_path, two_parts[0]))
    assert len(held) == 2


def test_structures_run_only_their_parts_and_keep_their_values(tmp_path, scan, two_parts, monkeypatch):
    imported, masks = two_parts
    model = load_imported(monkeypatch, tmp_path, imported)
    both = mask_of(scan, model.with_request({"structures": "C, b"}))
    assert np.mean(both == np.where(np.isin(merged(masks), [2, 7]), merged(masks), 0)) > 0.999
    imported.all_parts[1].files[0].unlink()
    result = lowmem.segment(scan, model.with_request({"structures": ["b"]}), "b.nii", declared_values=False)
    assert result.labels == {"b": 1}
    assert np.mean(read_with_itk(result.path)[0] == (masks[0] == 2)) > 0.999


def test_any_model_takes_structures_and_refuses_one_that_it_lacks(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, labels="liver,left kidney,spleen"))
    whole = mask_of(scan, model)
    np.testing.assert_array_equal(mask_of(scan, model.with_request({"structures": "Left_Kidney"})), 2 * (whole == 2))
    with pytest.raises(LowmemError, match=r"no structure 'splen'\. The nearest one is 'spleen'"):
        mask_of(scan, model.with_request({"structures": "liver,splen"}))


def test_a_cut_file_of_the_last_part_is_refused_before_any_part_runs(tmp_path, scan, two_parts, monkeypatch):
    last = two_parts[0].all_parts[1].files[0]
    last.write_bytes(last.read_bytes()[:-200])
    monkeypatch.setattr(parts_module, "predict", lambda *_: pytest.fail("A part has run."))
    with pytest.raises(LowmemError, match=r"weights 2\.pth"):
        mask_of(scan, load_imported(monkeypatch, tmp_path, two_parts[0]))


def test_the_users_settings_cannot_change_what_imported_weights_mean(tmp_path, scan, two_parts, monkeypatch):
    imported, masks = two_parts
    model = load_imported(monkeypatch, tmp_path, imported, spacing=3, intensity="zscore")
    result = lowmem.segment(scan, model, "mask.nii", declared_values=True)
    assert np.mean(read_with_itk(result.path)[0] == merged(masks)) > 0.999
    assert any("applies to training only" in note for note in result.notes)


def test_evaluate_and_plan_take_a_model_of_several_networks(tmp_path, scan, two_parts, monkeypatch, capsys):
    imported, masks = two_parts
    model = load_imported(monkeypatch, tmp_path, imported)
    label = save_nifti("label.nii", merged(masks).astype(np.uint8), affine_for("LPS", (1.1, 0.9, 2.0)))
    scores = lowmem.evaluate(model, [{"image": scan, "label": label}])
    assert list(scores.by_label) == ["a", "b", "c", "d"]
    assert min(scores.by_label.values()) > 0.99
    assert main(["plan", str(scan), "--model", "foreign", "--set", "device=cpu", "--json"]) == 0
    plans = json.loads(capsys.readouterr().out)
    assert plans["run"]["ram_bytes"] == lowmem.segment(scan, model, "mask.nii").memory["planned"]["ram_bytes"]
    assert "Train needs a single network" in plans["train"]["refusal"]


def thresholding_part(folder):
    """This part finds a bright `spot` and a dark `pit`, voxel by voxel."""
    network = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 1, "conv_only": True}
    part, _ = seeded_part(folder, "spot,pit", 9, network=network, intensity="none", resampling="none")
    state = {
        "conv.weight": torch.tensor([0.0, 1, -1]).view(3, 1, 1, 1, 1),
        "conv.bias": torch.tensor([0.0, -500, -500]),
    }
    build_network(resolve(part.trained)).load_state_dict(state)
    torch.save(state, part.files[0])
    return part


def test_the_scan_is_cropped_around_what_the_coarse_model_finds(tmp_path, monkeypatch):
    voxels, affine = blobs((40, 36, 25)), affine_for("LPS", (1.0, 0.8, 2.0))
    voxels[12:20, 2:19, 9:14], voxels[35:, 30:, 20:] = 900, -900
    part, (network,) = seeded_part(tmp_path, "a,b", 1)
    coarse = Region(hand_made("spot,pit", thresholding_part(tmp_path), name="coarse"), ("spot",), margin_mm=5)
    model = load_imported(monkeypatch, tmp_path, hand_made("a,b", part, coarse=coarse))
    box, expected = np.s_[7:25, 0:25, 7:16], np.zeros(voxels.shape)
    expected[box] = whole_volume_mask(save_nifti("cropped.nii", voxels[box], affine), network, resolve(part.trained))
    assert np.mean(mask_of(save_nifti("spot.nii", voxels, affine), model) == expected) > 0.9995

    voxels[12:20, 2:19, 9:14] = 0
    result = lowmem.segment(save_nifti("no spot.nii", voxels, affine), model, "empty.nii")
    assert not read_with_itk(result.path)[0].any()
    assert any("has found no spot" in note for note in result.notes)


def test_a_ct_model_that_cuts_to_whole_numbers_refuses_a_scan_that_was_scaled(tmp_path, monkeypatch):
    part, _ = seeded_part(tmp_path, "a,b", 1, resampling="nnunet", zoom=6, spacing=6)
    model = load_imported(monkeypatch, tmp_path, hand_made("a,b", part, modality="CT"))
    ct = np.where(blobs((30, 26, 21)) > 15, 300, -1000).astype(np.float32)
    assert lowmem.segment(save_nifti("ct.nii", ct, affine_for(spacing=(0.6, 0.6, 1))), model, "mask.nii").notes == []
    with pytest.raises(LowmemError, match="the model takes a CT in HU"):
        mask_of(save_nifti("scaled.nii", ct / 1000), model)


def test_stated_labels_choose_the_structures_and_give_them_the_values_that_train_will_read(
    tmp_path, scan, two_parts, monkeypatch
):
    imported, masks = two_parts
    model = load_imported(monkeypatch, tmp_path, imported, labels="B,new,a")
    result = lowmem.segment(scan, model, "mask.nii", declared_values=True)
    assert (result.labels, model.training_settings().labels) == ({"a": 3, "b": 1}, {"B": 1, "new": 2, "a": 3})
    assert np.mean(read_with_itk(result.path)[0] == np.array([0, 3, 1])[masks[0]]) > 0.999
    assert not any("training only" in note for note in result.notes)
    assert lowmem.evaluate(model, [{"image": scan, "label": result.path}]).by_label == {"a": 1, "b": 1}


def test_evaluate_scores_only_the_structures_that_are_run(tmp_path, scan, two_parts, monkeypatch):
    imported, masks = two_parts
    label = save_nifti("label.nii", merged(masks).astype(np.uint8), affine_for("LPS", (1.1, 0.9, 2.0)))
    model = load_imported(monkeypatch, tmp_path, imported, structures="d")
    assert lowmem.evaluate(model, [{"image": scan, "label": label}]).by_label == {"d": pytest.approx(1, abs=0.01)}


@pytest.mark.slow
def test_a_model_of_several_parts_has_an_uncertainty(tmp_path, scan, monkeypatch):
    parts = [seeded_part(tmp_path, labels, seed, network=TINY_NETWORK)[0] for seed, labels in enumerate(["a,b", "c,d"])]
    model = load_imported(monkeypatch, tmp_path, hand_made("a,b,c,d", *parts))
    alone = [uncertainty(scan, model.with_request({"structures": name}), 2) for name in "ac"]
    assert 0 < min(alone) < uncertainty(scan, model, 2) == pytest.approx(np.mean(alone))
