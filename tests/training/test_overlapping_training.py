"""A sigmoid model learns, and is scored on, each label's own mask, however the labels are stored."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.losses import DiceLoss
from monai.metrics import compute_surface_dice

import lowmem
from benchmarks.nnunet_results import write_results
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_cases
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.estimate import profile_of
from lowmem.networks.build import build_network
from lowmem.networks.copies import copy_to
from lowmem.networks.head import Head
from lowmem.optimization import loss
from lowmem.optimization.gradients import backpropagate
from lowmem.reporting.stats import read_stats
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry, whole
from tests.data.datasets import GRID, TRUTH, nnunet, save
from tests.support import balls, nested
from tests.support.helpers import TINY_NETWORK, blobs, dice, make_model

MASKS = nested.truth(*GRID)
REGIONS = {"background": 0} | nested.REGIONS


def sigmoid_model(**settings):
    return make_model(Path.cwd(), **nested.SETTINGS | {"spacing": 2} | settings)


def states_of(case, count=3):
    return case.membership(count)[:, case.to_target(case.label.read(whole(case.label.geometry.shape)))]


def save_layers(path, masks):
    layers = {name: number for number, name in enumerate(masks)}
    voxels = [np.stack(list(masks.values()))]
    write_volume(Path(path), Geometry(*GRID), "u1", voxels, segments=dict.fromkeys(masks, 1), layers=layers)
    return Path(path)


@pytest.mark.parametrize("seed", range(8))
def test_the_loss_in_pieces_has_monais_value_and_gradients(monkeypatch, seed):
    random = torch.Generator().manual_seed(seed)
    count, labels, features, voxels = torch.randint(1, 9, (4,), generator=random).tolist()
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 31 * labels)
    shapes = [(count, features, 40 * voxels), (labels, features), (labels, 1)] if seed % 2 else [(count, labels, 90)]
    inputs = [(3 * torch.randn(shape, generator=random, dtype=torch.float64)).requires_grad_() for shape in shapes]
    membership = torch.randint(2, (labels, 300), generator=random, dtype=torch.int8)
    membership[:, -1] = -1
    truth = torch.randint(299, (count, 1, inputs[0].shape[2]), generator=random, dtype=torch.int32)
    truth[..., ::5] = 299  # These voxels are ignored.
    head, counts = Head(*inputs[1:]) if seed % 2 else None, truth[0, 0] != 299

    ours = loss.sigmoid_loss_of(loss.label_sums(inputs[0], truth, head, membership))
    logits = (head(inputs[0]) if head else inputs[0])[..., counts]
    target = membership[:, truth[:, 0, counts]].transpose(0, 1).double()
    expected = loss.DICE_WEIGHT * DiceLoss(sigmoid=True, batch=True, squared_pred=True)(logits, target)
    expected += torch.nn.BCEWithLogitsLoss()(logits, target)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(expected, inputs))


def test_layers_folders_and_regions_give_the_same_targets():
    scan, settings = save("scan.nii.gz", balls.scanned(*GRID)), sigmoid_model().configured
    for name, mask in MASKS.items():
        save(f"folder/{name}.nii.gz", mask.astype(np.uint8))
    labels = save_layers("label.seg.nrrd", dict(reversed(MASKS.items()))), Path("folder")
    cases = [*(Case(path.name, scan, path) for path in labels), *lowmem.find_cases(nnunet(names="a", labels=REGIONS))]
    cached, skipped = cache_cases(cases, settings)
    assert not skipped
    for case in cached:
        np.testing.assert_array_equal(states_of(case), list(MASKS.values()), err_msg=case.name)
        assert not case.notes


def test_a_plain_label_says_nothing_of_what_lies_beneath_only_if_the_model_paints():
    case = Case("a", save("scan.nii.gz", balls.scanned(*GRID)), save("label.nii.gz", TRUTH))
    own = np.stack([number == TRUTH for number in (1, 2, 3)]).astype(int)
    (literal,), _ = cache_cases([case], sigmoid_model().configured)
    np.testing.assert_array_equal(states_of(literal), own)
    (painted,), _ = cache_cases([case], sigmoid_model(painted=True, paint_order="spleen,liver,lesion").configured)
    np.testing.assert_array_equal(states_of(painted), own - [own[2], own[0] + own[2], 0 * TRUTH])
    (submitted,), _ = cache_cases([replace(case, names=dict(enumerate(MASKS, 1)))], sigmoid_model().configured)
    assert "file extension to .seg.nrrd" in submitted.notes[0]


def test_a_label_that_coincides_with_another_is_sampled_too():
    label = save_layers("label.seg.nrrd", MASKS | {"lesion": MASKS["spleen"]})
    cases, _ = cache_cases([Case("a", save("scan.nii.gz", balls.scanned(*GRID)), label)], sigmoid_model().configured)
    sampler, random = PatchSampler(cases, (8, 8, 8)), np.random.default_rng(0)
    share = np.mean([MASKS["spleen"][tuple(sampler.labelled_voxel(random)[2])] for _ in range(300)])
    assert (cases[0].present, share) == ({1, 2, 3}, pytest.approx(2 / 3, abs=0.08))


@pytest.mark.slow
def test_augmented_patches_keep_their_labels_among_hundreds_of_combinations():
    names, cases = [f"l{n}" for n in range(10)], []
    for seed in (0, 1):  # Each channel of the scan is one of its masks.
        masks = {name: blobs(GRID[0], 10 * seed + n) > 15 for n, name in enumerate(names)}
        scan = save(f"{seed}.nii", np.stack(list(masks.values()), -1).astype(np.uint8))
        cases.append(Case(str(seed), scan, save_layers(f"{seed}.seg.nrrd", masks)))
    given = {"labels": names, "intensity": "none", "batch_size": 12, "mirror": "RAS", "workers": 0}
    settings = sigmoid_model(**given, **{"network.in_channels": 10}).training_settings()
    cached, _ = cache_cases(cases, settings)
    assert min(len(case.label.voxel_counts) for case in cached) > 300
    batch = next(batches(cached, settings))
    for image, target in zip(batch.images, batch.classes, strict=True):
        assert ((image > 0.5) == batch.membership[:, target[0]]).float().mean() > 0.93


@pytest.mark.parametrize("painted", [False, True])
def test_evaluate_scores_each_region_whole_and_not_where_it_is_ignored(painted):
    nested.publish_knowing_weights(model := sigmoid_model(painted=painted))
    shifted = np.roll(TRUTH, 1, axis=0)
    scores = lowmem.evaluate(model, lowmem.find_cases(nnunet(names="a", labels=REGIONS, truth=shifted)), tolerance_mm=1)
    truth = {name: np.roll(mask, 1, axis=0) for name, mask in MASKS.items()}
    assert scores.by_label == pytest.approx({name: dice(truth[name], MASKS[name]) for name in MASKS})
    found, true = (torch.from_numpy(np.stack(list(each.values())))[None] for each in (MASKS, truth))
    surface = compute_surface_dice(found, true, [1] * 3, True, spacing=2)[0].tolist()
    assert list(scores.surface_by_label.values()) == pytest.approx(surface)

    sparse = nnunet("sparse", "a", labels=REGIONS | {"ignore": 4}, truth=np.where(shifted == TRUTH, TRUTH, np.uint8(4)))
    assert lowmem.evaluate(model, lowmem.find_cases(sparse)).by_label == dict.fromkeys(MASKS, 1)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [REGIONS, {"background": 0, "liver": 1, "spleen": 2, "lesion": 3}])
def test_a_painted_model_that_is_right_is_not_beaten_in_fine_tuning(labels):
    nested.publish_knowing_weights(model := sigmoid_model(painted=True, max_epochs=1, steps_per_epoch=1))
    lowmem.train(model, lowmem.find_cases(nnunet(labels=labels)))
    assert read_stats(model)["served_dice"] == 1


@pytest.mark.slow
def test_a_data_set_with_regions_trains_a_model_whose_labels_are_nested(tmp_path):
    given = {name: value for name, value in balls.SETTINGS.items() if name != "labels"}
    given |= {"spacing": 2, "learning_rate": 0.5, "max_epochs": 1, "steps_per_epoch": 250, "augment": False}
    model = lowmem.load_model("new", given | {"device": "cpu"}, tmp_path)
    result = lowmem.train(model, lowmem.find_cases(nnunet(labels=REGIONS)))
    assert (result.dice > 0.97, result.notes) == (True, [])
    mask = lowmem.segment("raw/imagesTr/a_0000.nii.gz", lowmem.load_model(result.weights), "mask.seg.nrrd")
    found, _ = nested.read_layers(mask.path)
    assert min(dice(found[name], MASKS[name]) for name in MASKS) > 0.97
    assert found["liver"][MASKS["lesion"]].all()
    assert "data:image/png" in Path(result.report).read_text()


@pytest.mark.slow
def test_a_step_on_the_gpu_is_that_on_the_cpu_in_any_micro_batches(gpu):
    settings = sigmoid_model(network=TINY_NETWORK | {"dropout_prob": 0}, batch_size=2, workers=0).training_settings()
    cases, _ = cache_cases(lowmem.find_cases(nnunet(names="ab", labels=REGIONS)), settings)
    batch, gradients = next(batches(cases, settings)), []
    for placement in (Placement(CPU, CPU, 2), Placement(gpu.device, CPU, 1)):
        network = copy_to(build_network(settings), placement.network)
        backpropagate(network, profile_of(settings).training_head, settings, batch, placement)
        gradients.append(torch.cat([each.grad.cpu().flatten() for each in network.parameters()]))
    torch.testing.assert_close(*gradients, atol=1e-3 * gradients[0].abs().max().item(), rtol=0)


@pytest.mark.slow
def test_an_nnunet_model_with_regions_is_scored_by_its_layers_before_it_is_fine_tuned(tmp_path):
    folder = write_results(tmp_path / "results", labels=REGIONS, regions_class_order=(1, 2, 3), spacing=(2, 2, 2))
    model = lowmem.load_model(folder, {"device": "cpu", "max_epochs": 1, "steps_per_epoch": 1}, tmp_path)
    cases, whole_labels = lowmem.find_cases(nnunet(labels=REGIONS)), model.with_request({"painted": False})
    scores = lowmem.evaluate(model, cases)
    found, layers = nested.read_layers(lowmem.segment(cases[0].scan, whole_labels, "mask.seg.nrrd").path)
    assert layers > 1
    assert scores.by_case[cases[0].name] == pytest.approx({name: dice(found[name], MASKS[name]) for name in MASKS})
    lowmem.train(model, cases)
    means = [np.mean(list(each.values())) for each in scores.by_case.values()]
    assert min(abs(read_stats(model)["served_dice"] - mean) for mean in means) < 1e-4


def test_a_region_cannot_hold_the_background():
    raw = nnunet(names="a", labels=REGIONS | {"liver": [0, 1]})
    with pytest.raises(lowmem.LowmemError, match="liver holds the background"):
        lowmem.train(sigmoid_model(), lowmem.find_cases(raw))
