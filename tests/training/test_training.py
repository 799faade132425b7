import itertools
import json
import threading
from collections import Counter
from contextlib import closing

import nibabel as nib
import numpy as np
import pytest
import torch
from filelock import FileLock
from monai.networks.nets import SegResNet

import lowmem
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_case, cache_cases
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler, read_patch
from lowmem.data.split import held_out_names
from lowmem.models.checkpoint import read_checkpoint
from lowmem.reporting.stats import read_stats
from sample_data.phantom import write_studies
from tests.support.helpers import (
    ORGANS,
    TINY_NETWORK,
    affine_for,
    blobs,
    dice,
    make_model,
    publish_random_weights,
    quick_model,
    read_with_itk,
    save_nifti,
    scripted_validation,
)


def test_a_small_segresnet_learns_clear_organs_in_600_steps_with_default_settings(tmp_path):
    size = {"shape": (72, 72, 48), "spacing_mm": (1.2, 1.2, 1.8), "organs": 3}
    write_studies(tmp_path / "studies", 5, **size)
    write_studies(tmp_path / "unseen", 1, first_seed=50, **size)
    model = make_model(tmp_path, labels=ORGANS, network=TINY_NETWORK, roi_size=32, max_epochs=6)
    result = lowmem.train(model, lowmem.find_cases(tmp_path / "studies"))
    assert (result.steps, result.published) == (600, True)
    unseen = lowmem.evaluate(model, lowmem.find_cases(tmp_path / "unseen")).by_label
    assert len(unseen) == 3
    assert min(unseen.values()) > 0.9


def test_dice_is_that_of_the_written_mask_and_leaves_out_absent_labels(tmp_path, scan):
    truth = np.digitize(nib.load(scan).get_fdata(), [0, 30]).astype(np.uint8) * 4
    label = save_nifti(tmp_path / "label.nii", truth, nib.load(scan).affine)
    model = make_model(tmp_path, labels="a:8,b:4,absent:1", intensity="zscore")
    publish_random_weights(model)
    mask = read_with_itk(lowmem.segment(scan, model, tmp_path / "mask.nii").path)[0]
    expected = {"a": dice(mask == 1, truth == 8), "b": dice(mask == 2, truth == 4)}
    scores = lowmem.evaluate(model, [Case("one", scan, label)])
    assert min(expected.values()) > 0
    assert scores.by_label == pytest.approx(expected)
    assert scores.mean == pytest.approx(np.mean(list(expected.values())))


def test_single_patches_show_a_one_voxel_class_as_often_as_a_large_one(tmp_path):
    values = np.zeros((90, 80, 70), np.uint8)
    values[:30, :30], values[85, 70, 3] = 1, 2
    affine = affine_for("LPI", (1, 2, 1))
    files = save_nifti(tmp_path / "s.nii", blobs(values.shape), affine), save_nifti(tmp_path / "l.nii", values, affine)
    case = cache_case(Case("one", *files), make_model(tmp_path, spacing=0.9).configured)
    sampler, random = PatchSampler([case], (8, 8, 8)), np.random.default_rng(0)
    shown = Counter(int(read_patch(*sampler.choose(random))[1].max()) for _ in range(300))
    assert min(shown[1], shown[2]) > 75
    assert shown[0] > 50


@pytest.mark.parametrize("label_codes", ["RAS", "PIL"])
def test_image_and_label_patches_line_up_in_a_scan_thinner_than_the_patch(tmp_path, label_codes):
    voxels = blobs((30, 24, 5))
    scan = save_nifti(tmp_path / "s.nii", voxels, affine_for("LPS"))
    label = nib.Nifti1Image((voxels > 20).astype(np.uint8), affine_for("LPS"))
    turn = nib.orientations.ornt_transform(nib.io_orientation(label.affine), nib.orientations.axcodes2ornt(label_codes))
    nib.save(label.as_reoriented(turn), tmp_path / "l.nii")
    case = cache_case(
        Case("one", scan, tmp_path / "l.nii"), make_model(tmp_path, spacing=1, intensity="none").configured
    )
    sampler, random = PatchSampler([case], (16, 16, 16)), np.random.default_rng(0)
    for _ in range(10):
        image, classes = read_patch(*sampler.choose(random))
        assert image.shape == (1, 16, 16, 16)
        assert torch.equal(image > 20, classes == 1)


def test_the_seed_decides_the_batches_and_the_workers_do_not(tmp_path, studies):
    def first_images(**given):
        settings = quick_model(tmp_path, batch_size=2, **given).configured
        stream = batches(cache_cases(lowmem.find_cases(studies), settings)[0], settings)
        with closing(stream):
            return torch.cat([batch.images for batch in itertools.islice(stream, 5)])

    assert torch.equal(first_images(workers=0), first_images(workers=3))
    assert not torch.equal(first_images(seed=0), first_images(seed=1))


@pytest.mark.parametrize(
    ("count", "share", "held_out"), [(1, 0.2, 0), (2, 0.5, 0), (3, 0, 1), (3, 0.9, 2), (100, 0.2, 20)]
)
def test_how_many_cases_are_held_out(tmp_path, count, share, held_out):
    assert len(held_out_names([f"c{n}" for n in range(count)], share, tmp_path / "split.json")) == held_out


def test_cases_stay_on_their_side_as_labels_are_added(tmp_path):
    names, before = [f"c{n}" for n in range(40)], set()
    for count in range(1, 41):
        now = held_out_names(names[:count], 0.2, tmp_path / "split.json")
        assert before <= now <= before | {names[count - 1]}
        before = now
    assert len(before) == 8


def test_a_held_out_scan_without_labels_is_warned_of_and_joined_by_the_next(tmp_path, studies):
    cases, model = lowmem.find_cases(studies), quick_model(tmp_path, max_epochs=1)
    (name,) = held_out_names([case.name for case in cases[:3]], 0.2, model.run_dir / "split.json")
    negative = next(case for case in cases if case.name == name)
    save_nifti(negative.label, np.zeros((28, 28, 20), np.uint8), nib.load(negative.scan).affine)
    assert "no held-out score" in lowmem.train(model, cases[:3]).notes[0]
    assert lowmem.train(model, cases).dice is not None
    assert set(json.loads((model.run_dir / "split.json").read_text())["validation"]) == {name, cases[3].name}


def test_a_split_of_format_1_is_kept_to(tmp_path):
    stored = {"format": 1, "val_split": 0.2, "train": ["a", "c"], "validation": ["b"]}
    (tmp_path / "split.json").write_text(json.dumps(stored))
    assert held_out_names(["a", "b", "c", "d"], 0.2, tmp_path / "split.json") == {"b"}


def test_one_scan_trains_and_the_stock_loader_reads_the_result(tmp_path, studies, caplog):
    model, random_state = quick_model(tmp_path, network=TINY_NETWORK | {"dropout_prob": 0.1}), torch.get_rng_state()
    result = lowmem.train(model, lowmem.find_cases(studies)[:1])
    assert (result.published, result.dice) == (True, None)
    assert "no held-out score" in caplog.text
    assert "best_metric" not in read_stats(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    SegResNet(3, 8, 1, 4, blocks_down=(1, 1), blocks_up=(1,)).load_state_dict(torch.load(result.weights)["model"])


def test_worse_weights_are_not_published_and_replaced_ones_are_kept(tmp_path, studies, monkeypatch):
    model = quick_model(tmp_path)
    publish_random_weights(model)
    original = model.published_path.read_bytes()

    scripted_validation(monkeypatch, 0.5, 0.4, 0.3)
    worse = lowmem.train(model, lowmem.find_cases(studies))
    assert (worse.published, worse.dice, read_stats(model)["best_metric"]) == (False, 0.4, 0.5)
    assert read_checkpoint(worse.weights).trained
    assert model.published_path.read_bytes() == original

    scripted_validation(monkeypatch, 0.5, 0.6, 0.7)
    assert lowmem.train(model, lowmem.find_cases(studies)).published
    assert model.published_path.read_bytes() != original
    assert [path.read_bytes() for path in (model.run_dir / "earlier").iterdir()] == [original]


@pytest.mark.parametrize("pretrained", [True, False])
def test_training_goes_on_from_the_served_weights_unless_told_not_to(tmp_path, studies, pretrained):
    served = publish_random_weights(quick_model(tmp_path, seed=5)).conv.weight
    model = quick_model(tmp_path, learning_rate=1e-9, pretrained=pretrained)
    trained = read_checkpoint(lowmem.train(model, lowmem.find_cases(studies)[:1]).weights).state["conv.weight"]
    assert torch.allclose(trained, served, atol=1e-6) == pretrained


def test_a_new_label_list_trains_and_is_served(tmp_path, studies):
    publish_random_weights(quick_model(tmp_path, labels="liver"))
    model = quick_model(tmp_path)
    assert list(model.run_settings().labels) == ["liver"]
    assert lowmem.train(model, lowmem.find_cases(studies)).published
    assert ",".join(model.run_settings().labels) == ORGANS


def test_early_stopping_and_the_time_limit_end_the_run(tmp_path, studies, monkeypatch):
    timed = quick_model(tmp_path, name="timed", max_minutes=1e-9)
    assert lowmem.train(timed, lowmem.find_cases(studies)).steps == 1
    scripted_validation(monkeypatch, 0.2, 0.5, 0.4, 0.5)
    patient = quick_model(tmp_path, max_epochs=9, val_interval=1, early_stop_patience=2)
    assert lowmem.train(patient, lowmem.find_cases(studies)).steps == 4 * 3
    assert [(read_stats(m)["epoch"], read_stats(m)["total_epochs"]) for m in (timed, patient)] == [(1, 1), (4, 4)]


def test_bad_cases_are_skipped_and_named(tmp_path, studies):
    cases = lowmem.find_cases(studies)
    cases[0].scan.write_bytes(cases[0].scan.read_bytes()[:2000])
    save_nifti(cases[1].label, np.ones((28, 28, 20), np.uint8), affine_for("LPS", (1.5, 1.5, 2)))
    skipped = lowmem.train(quick_model(tmp_path), cases).skipped
    assert list(skipped) == [cases[0].name, cases[1].name]
    assert "damaged" in skipped[cases[0].name]
    assert "does not overlap" in skipped[cases[1].name]


def test_a_diverging_run_fails_visibly_and_publishes_nothing(tmp_path, studies):
    model = quick_model(tmp_path, learning_rate=1e37, intensity="none")
    with pytest.raises(lowmem.LowmemError, match="not finite"):
        lowmem.train(model, lowmem.find_cases(studies))
    assert "not finite" in read_stats(model)["error"]
    assert not model.published_path.exists()
    assert [thread for thread in threading.enumerate() if thread.name.startswith("lowmem")] == []


def test_one_model_has_one_trainer(tmp_path, studies):
    model = quick_model(tmp_path)
    model.run_dir.mkdir(parents=True)
    with FileLock(model.run_dir / "train.lock"), pytest.raises(lowmem.LowmemError, match="already"):
        lowmem.train(model, lowmem.find_cases(studies))
