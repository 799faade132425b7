"""Labels are enough: what Train chooses, and how long that lasts."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.networks.nets import DynUNet

import lowmem
from lowmem.autoconfig.choose import largest_that_fits, step_cost
from lowmem.autoconfig.fingerprint import Fingerprint
from lowmem.autoconfig.shapes import patch_for, spacing_for, u_net_for
from lowmem.cli import main
from lowmem.data.cached_cases import cache_cases
from lowmem.data.cases import Case
from lowmem.devices.gpu import Gpu
from lowmem.memory.budget import Budget
from lowmem.memory.estimate import profile_of
from lowmem.models.checkpoint import read_checkpoint
from lowmem.networks.build import build_network
from lowmem.optimization.planning import TrainPlanner
from lowmem.settings.schema import AUTOMATIC, TRAINED, Settings
from lowmem.utils.units import GIB
from lowmem.volumes.geometry import Geometry
from sample_data.phantom import ORGANS as PHANTOM_ORGANS
from sample_data.phantom import write_studies
from tests.support.helpers import ORGANS, TINY_NETWORK, affine_for, blobs, save_nifti

CT = Geometry((512, 512, 500), np.diag([0.98, 0.98, 1.25, 1]))
PASCAL = Gpu(torch.device("cuda"), "GTX 1080", (6, 1), 8 * GIB, "")
BRIEFLY = {"max_epochs": 1, "steps_per_epoch": 2, "max_minutes": 1, "device": "cpu"}


def labels_only(folder, more="", labels=ORGANS, **flags):
    (folder / "m.yaml").write_text(f"labels: {labels!r}\n{more}")
    return lowmem.load_model(folder / "m.yaml", BRIEFLY | flags, folder)


def trained(model):
    return read_checkpoint(model.published_path).trained


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_scan_gets_a_patch_that_its_network_takes(seed):
    random = np.random.default_rng(seed)
    spacing = np.exp(random.uniform(-1, 1.8, 3)) * random.choice([0.02, 1])
    shape = np.exp(random.uniform(0, 7, 3)).astype(int)
    data = Fingerprint(spacing, spacing * shape, thinnest_mm=spacing.min() * random.uniform(1, 60))
    voxels = int(random.choice([24, 48, 128])) ** 3
    chosen = np.array(spacing_for(data, voxels))
    size = patch_for(data, chosen, voxels)
    assert (chosen > 0.95 * spacing).all()
    assert (chosen < 1.06 * np.maximum(spacing, data.thinnest_mm / 2.5)).all()
    assert math.prod(size) < 1.5 * voxels
    assert (size <= np.maximum(1.15 * data.sides_mm / chosen + 1, 4)).all()
    settings = Settings(labels="a", roi_size=size, network=u_net_for(size, chosen, 8, 2))
    assert profile_of(settings).training_head  # which has run it, and checked the shape of its output


def test_thick_slices_are_neither_pooled_nor_convolved_across_at_first():
    scans = [Geometry((320, 320, 20), affine_for("LPS", (0.6, 0.6, mm))) for mm in (3, 4, 4, 4, 5)]
    scans.append(Geometry((20, 320, 320), affine_for("SRA", (4, 0.6, 0.6))))
    data = replace(Fingerprint.from_headers(scans), thinnest_mm=2)
    assert spacing_for(data, 128**3) == (0.6, 0.6, 3)
    network = u_net_for(patch_for(data, (0.6, 0.6, 3), 128**3), (0.6, 0.6, 3), 8, 2)
    assert network["kernel_size"][:3] == [[3, 3, 1], [3, 3, 1], [3, 3, 3]]
    assert network["strides"][:4] == [[1, 1, 1], [2, 2, 1], [2, 2, 1], [2, 2, 2]]


@pytest.mark.slow
def test_more_time_and_more_memory_buy_a_larger_model_that_fits():
    def chosen(budget, **given):
        data = Fingerprint.from_headers([CT])
        settings = largest_that_fits(Settings(labels=ORGANS, **given), AUTOMATIC, data, [CT], budget)
        assert TrainPlanner(settings, [CT], budget).choose().placement.batch == settings.batch_size
        return step_cost(settings)

    cpu, small, large = Budget(None, math.inf, 8 * GIB), *(Budget(PASCAL, n * GIB, 8 * GIB, True) for n in (2, 7))
    assert chosen(cpu, max_minutes=2) < chosen(cpu, max_minutes=120) < chosen(large)
    assert max(chosen(small), chosen(large, max_minutes=5)) < chosen(large)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "modality", "intensity"), [(-1000, "", (-100, 500)), (0, "", "zscore"), (-1000, "MR", "zscore")]
)
def test_ct_gets_a_window_that_spares_a_small_label_and_mr_a_z_score(tmp_path, offset, modality, intensity):
    classes = np.zeros((60, 60, 40), np.uint8)
    classes[10:50, 10:50, 5:25], classes[20:26, 20:26, 30:32] = 1, 2
    affine = affine_for("LPS", (1, 1, 2))
    scan = save_nifti(tmp_path / "s.nii", np.array([offset, 0, 400], np.int16)[classes], affine)
    settings = Settings(labels="large,small", modality=modality)
    cases, _ = cache_cases([Case("one", scan, save_nifti(tmp_path / "l.nii", classes, affine))], settings)
    data = Fingerprint.from_cases(cases, settings)
    assert data.intensity == intensity
    assert data.thinnest_mm == pytest.approx(4)


@pytest.mark.slow
def test_the_choice_is_printed_stored_and_kept_until_training_starts_anew(tmp_path, studies, caplog):
    caplog.set_level("INFO", "lowmem")
    model = labels_only(tmp_path)
    lowmem.train(model, lowmem.find_cases(studies)[:2])
    first = trained(model)
    assert first["spacing"] == (1.5, 1.5, 2.0)
    assert first["intensity"][0] < 50 < 330 < first["intensity"][1]
    assert "spacing: 1.5,1.5,2.0" in caplog.text
    arguments = {name: value for name, value in first["network"].items() if name != "_target_"}
    DynUNet(3, 1, 4, **arguments).load_state_dict(torch.load(model.published_path)["model"])

    write_studies(tmp_path / "finer", 2, 0, (40, 40, 30), (1, 1, 1), organs=3)
    finer, longer = lowmem.find_cases(tmp_path / "finer"), labels_only(tmp_path, max_minutes=60)
    as_slicer_sends = dict.fromkeys(["spacing", "roi_size", "batch_size", "intensity", "workers"], "auto")
    lowmem.train(longer.with_request(as_slicer_sends), finer)
    assert trained(model) == first
    assert model.with_request(as_slicer_sends).served().notes == []

    lowmem.train(longer.with_request(as_slicer_sends | {"pretrained": False}), finer)
    assert trained(model)["spacing"] == (1, 1, 1)
    assert trained(model)["network"]["filters"][0] > first["network"]["filters"][0]
    assert trained(model)["batch_size"] == model.training_settings().batch_size == 2


@pytest.mark.slow
def test_a_new_label_that_the_kept_window_clips_is_warned_of(tmp_path):
    write_studies(tmp_path / "studies", 1, 0, (28, 28, 20), organs=5)
    cases = lowmem.find_cases(tmp_path / "studies")
    for _ in range(2):
        assert "other data" not in str(lowmem.train(labels_only(tmp_path, labels="liver"), cases).notes)
    assert "clips labels" in str(lowmem.train(labels_only(tmp_path, labels="liver: 1, lung: 5"), cases).notes)


@pytest.mark.slow
def test_run_keeps_to_the_choice_and_says_what_conflicts(tmp_path, studies):
    model, case = labels_only(tmp_path), lowmem.find_cases(studies)[0]
    lowmem.train(model, [case])
    plain = lowmem.segment(case.scan, model, "plain.nii")
    for other in (model.with_request({"spacing": 3}), labels_only(tmp_path, spacing=3)):
        result = lowmem.segment(case.scan, other, "other.nii")
        assert result.path.read_bytes() == plain.path.read_bytes()
        assert ["which Run keeps to" in note for note in result.notes] == [True]


@pytest.mark.slow
def test_what_is_stated_is_kept_and_the_rest_is_made_to_suit_it(tmp_path, studies):
    model = labels_only(tmp_path, "roi_size: [20, 16, 9]\nspacing: 2\nbatch_size: 3")
    lowmem.train(model, lowmem.find_cases(studies)[:1])
    got = trained(model)
    assert (got["roi_size"], got["spacing"], got["batch_size"]) == ((20, 16, 9), (2, 2, 2), 3)
    assert np.prod(got["network"]["strides"], axis=0).tolist() == [4, 4, 1]


@pytest.mark.slow
def test_a_stated_network_keeps_the_defaults_unless_it_asks_for_auto(tmp_path, studies):
    network = f"network: {json.dumps(TINY_NETWORK)}"
    assert labels_only(tmp_path, network).automatic == labels_only(tmp_path, "extends: segmentation").automatic == ()
    model = labels_only(tmp_path, network + "\nroi_size: auto\nspacing: Auto")
    lowmem.train(model, lowmem.find_cases(studies)[:1])
    assert [trained(model)[name] for name in TRAINED[1:]] == [(1.5, 1.5, 2), (32, 32, 32), "radiology", TINY_NETWORK]
    with pytest.raises(lowmem.LowmemError, match="needs a stated 'network'"):
        lowmem.load_model("new", {"labels": "a", "network": "auto", "network.init_filters": 8})


def test_weights_without_a_record_keep_the_defaults_and_auto_is_no_spacing_for_them(tmp_path):
    defaults = Settings(labels=ORGANS, spacing=2)
    torch.save(build_network(defaults).state_dict(), tmp_path / "w.pt")
    model = labels_only(tmp_path, "weights: w.pt\nspacing: 2").with_request({"spacing": "auto"})
    assert model.to_choose() == ("workers",)
    for settings in (model.served().settings, model.training_settings()):
        assert [getattr(settings, name) for name in TRAINED] == [getattr(defaults, name) for name in TRAINED]
    with pytest.raises(lowmem.LowmemError, match="does not say at what spacing"):
        labels_only(tmp_path, "weights: w.pt\nspacing: auto").served()


def test_weights_that_record_no_batch_or_rate_keep_their_model_and_the_defaults(tmp_path):
    stored = {"labels": {"a": 1}, "spacing": [1.5] * 3, "roi_size": [96] * 3, "intensity": "radiology"}
    stored["network"] = {"_target_": "SegResNet", "init_filters": 16}
    model, defaults = labels_only(tmp_path, labels="a"), Settings(labels="a")
    model.weights_dir.mkdir()
    content = {"model": build_network(defaults).state_dict(), "lowmem": {"format": 1, "settings": stored}}
    torch.save(content, model.published_path)
    assert (model.to_choose(), model.served().notes) == (("workers",), [])
    assert all(getattr(model.training_settings(), name) == getattr(defaults, name) for name in AUTOMATIC)


@pytest.mark.slow
def test_several_channels_a_bad_case_and_a_budget_that_nothing_fits(tmp_path):
    for n in range(3):
        voxels = np.stack([blobs((20, 20, 12), n), blobs((20, 20, 12), 9)], axis=-1)
        save_nifti(tmp_path / "data" / "images" / f"{n}.nii", voxels if n else voxels[..., 0])
        save_nifti(tmp_path / "data" / "labels" / f"{n}.nii", (voxels[..., 0] > 30).astype(np.uint8))
    cases = lowmem.find_cases(tmp_path / "data")
    with pytest.raises(lowmem.LowmemError, match="does not fit the ram_budget"):
        lowmem.train(labels_only(tmp_path, labels="a", ram_budget="10MiB"), cases)
    model = labels_only(tmp_path, labels="a")
    assert list(lowmem.train(model, cases).skipped) == ["0"]
    assert model.run_settings().channels == 2


@pytest.mark.slow
def test_plan_shows_the_choice_before_any_training(tmp_path, studies, capsys):
    model = labels_only(tmp_path)
    assert main(["plan", "studies", "--model", "m.yaml", "--json", "--set=max_minutes=1", "--set=device=cpu"]) == 0
    planned = json.loads(capsys.readouterr().out)["train"]
    result = lowmem.train(model, lowmem.find_cases(studies))
    assert planned["chosen"]["network"] == str(trained(model)["network"])
    assert planned["ram_bytes"] == result.memory["planned"]["ram_bytes"]


@pytest.mark.slow
def test_from_the_labels_alone_it_tells_the_left_organs_from_the_right(tmp_path):
    size = {"shape": (48, 48, 32), "spacing_mm": (7, 7, 10), "organs": 9}
    names = write_studies(tmp_path / "studies", 2, **size)
    write_studies(tmp_path / "unseen", 1, first_seed=50, **size)
    assert {organ.hounsfield for organ in PHANTOM_ORGANS if "kidney" in organ.name} == {320}
    model = labels_only(tmp_path, labels=", ".join(names), max_epochs=3, steps_per_epoch=100, max_minutes=5)
    lowmem.train(model, lowmem.find_cases(tmp_path / "studies"))
    dice = lowmem.evaluate(model, lowmem.find_cases(tmp_path / "unseen")).by_label
    assert min(dice[f"{organ}_{side}"] for organ in ("kidney", "lung") for side in ("left", "right")) > 0.8
