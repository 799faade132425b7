"""Ensembles, mirroring and the other ways back to the scan give what MONAI gives on the whole volume."""

import itertools

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference

import lowmem
from lowmem import LowmemError
from lowmem.inference.planning import RunPlanner
from lowmem.memory.budget import find_budget
from lowmem.models.checkpoint import write_checkpoint
from lowmem.networks.build import build_network
from lowmem.volumes.files import open_volume
from tests.support.helpers import (
    TINY_NETWORK,
    make_model,
    publish_random_weights,
    read_with_itk,
    whole_volume_mask,
    whole_volume_steps,
)

MANY = ",".join(f"label{n}" for n in range(11))  # more than the tiny network has features, so its head is left out


def mask_of(scan, model):
    return read_with_itk(lowmem.segment(scan, model, "mask.nii").path)[0]


def averaged(networks, axes=()):
    flips = [[axis + 2 for axis in each] for n in range(len(axes) + 1) for each in itertools.combinations(axes, n)]
    return lambda x: torch.stack([each(x.flip(dims)).flip(dims) for each in networks for dims in flips]).mean(0)


def save_members(folder, settings, *seeds):
    networks = [build_network(settings, seed).eval() for seed in seeds]
    for seed, network in zip(seeds, networks, strict=True):
        write_checkpoint(folder / f"{seed}.pt", network, settings)
    return networks


@pytest.mark.parametrize(("seeds", "axes"), [((1,), (0, 2)), ((1, 2, 3), ()), ((1, 2), (1,))])
def test_the_mask_is_that_of_the_mean_logits(tmp_path, scan, seeds, axes, monkeypatch):
    monkeypatch.setattr("lowmem.sliding_window.predictors.SUM_BYTES", 10**6 * (len(seeds) > 2))  # or it waits on disk
    stated = {"labels": MANY, "network": TINY_NETWORK, "mirror_axes": axes, "mirroring": bool(axes)}
    networks = save_members(tmp_path, make_model(tmp_path, **stated).configured, *seeds)
    model = make_model(tmp_path, **stated, weights="1.pt", ensemble=",".join(f"{seed}.pt" for seed in seeds[1:]))
    mask, settings = mask_of(scan, model), model.run_settings()
    assert np.mean(mask == whole_volume_mask(scan, averaged(networks, axes), settings)) > 0.999
    assert np.mean(mask == whole_volume_mask(scan, networks[0], settings)) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("all_in_gpu", [False, True])
def test_an_ensemble_with_mirroring_keeps_to_its_plan_on_a_gpu(tmp_path, scan, gpu, all_in_gpu):
    stated = {"labels": MANY, "network": TINY_NETWORK, "mirror_axes": "1", "mirroring": True}
    save_members(tmp_path, make_model(tmp_path, **stated).configured, 1, 2)
    stated |= {"weights": "1.pt", "ensemble": "2.pt"}
    model = make_model(tmp_path, **stated, device="cuda", all_in_gpu=all_in_gpu)
    result = lowmem.segment(scan, model, "gpu.nii")
    assert 0 < result.memory["measured"]["gpu_bytes"] <= result.memory["planned"]["gpu_bytes"]
    assert np.mean(read_with_itk(result.path)[0] == mask_of(scan, make_model(tmp_path, **stated))) > 0.999


def test_further_members_add_only_their_weights_to_the_plan(tmp_path, scan):
    def planned(**more):
        settings = make_model(tmp_path, network=TINY_NETWORK, mirror_axes="0,1,2", mirroring=True, **more).configured
        planner = RunPlanner(settings, [open_volume(scan).geometry], find_budget(settings, None, 0))
        return planner.choose().ram, planner.profile.weight_bytes

    (one, weight_bytes), (five, _) = planned(), planned(ensemble="a,b,c,d")
    assert five["weights"] - one["weights"] == 4 * weight_bytes
    assert all(five[stage] == one[stage] for stage in ("activations", "logits", "blending"))


@pytest.mark.parametrize(("other", "named"), [({"spacing": 2}, "spacing"), ({"labels": "b,a,c"}, "labels")])
def test_members_that_were_trained_otherwise_are_refused(tmp_path, scan, other, named):
    save_members(tmp_path, make_model(tmp_path).configured, 1)
    save_members(tmp_path, make_model(tmp_path, **other).configured, 2)
    with pytest.raises(LowmemError, match=rf"2\.pt was trained with {named}"):
        mask_of(scan, make_model(tmp_path, weights="1.pt", ensemble="2.pt"))


def test_a_missing_member_is_named_and_a_request_cannot_name_one(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, ensemble="gone.pt"))
    with pytest.raises(LowmemError, match=r"'ensemble' names .*gone\.pt"):
        mask_of(scan, model)
    with pytest.raises(LowmemError, match="A request cannot set 'ensemble'"):
        model.with_request({"ensemble": "other.pt"})


def test_weights_that_never_saw_a_mirrored_patch_are_not_mirrored(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path))
    result = lowmem.segment(scan, model.with_request({"mirroring": True}), "mirrored.nii")
    assert any("'mirroring' is left out" in note for note in result.notes)
    np.testing.assert_array_equal(read_with_itk(result.path)[0], mask_of(scan, model))


@pytest.mark.parametrize("restoring", ["probabilities", "nearest_exact"])
@torch.no_grad()
def test_the_way_back_is_that_of_monais_inverse(tmp_path, scan, restoring):
    model = make_model(tmp_path, labels=MANY, network=TINY_NETWORK, restoring=restoring, spacing=2.3)
    settings, network = model.run_settings(), build_network(model.run_settings(), 1).eval()
    network.conv_final[2].conv.weight *= 20  # A sharp softmax is far from linear.
    write_checkpoint(model.published_path, network, settings)
    (orient, _), intensity = whole_volume_steps(settings)
    spacing = mt.Spacing(settings.spacing)
    resampled = spacing(orient(mt.LoadImage(ensure_channel_first=True)(scan)))
    image = mt.Compose(intensity)(resampled.clone()).as_tensor()[None]
    logits = sliding_window_inference(image, 16, 1, network, 0.4, "gaussian", padding_mode="replicate")[0]
    restored = MetaTensor(logits.softmax(0)).copy_meta_from(resampled)
    if restoring == "nearest_exact":
        restored.applied_operations[-1]["extra_info"]["mode"] = "nearest"
    expected = orient.inverse(spacing.inverse(restored)).argmax(0).numpy()
    assert np.mean(mask_of(scan, model) == expected) > 0.999
    assert np.mean(mask_of(scan, model.with_request({"restoring": "logits"})) == expected) < 0.99
