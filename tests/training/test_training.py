"""Train learns, skips bad cases, and publishes only weights that are no worse."""

import threading

import numpy as np
import pytest
import torch
from filelock import FileLock
from monai.networks.nets import SegResNet

import lowmem
from lowmem.models.checkpoint import read_checkpoint
from lowmem.reporting.stats import read_stats
from sample_data.phantom import write_studies
from tests.support.helpers import (
    ORGANS,
    TINY_NETWORK,
    affine_for,
    make_model,
    publish_random_weights,
    quick_model,
    save_nifti,
    scripted_validation,
)


@pytest.mark.slow
def test_a_small_segresnet_learns_clear_organs_in_600_steps_with_default_settings(tmp_path):
    size = {"shape": (54, 54, 36), "spacing_mm": (1.2, 1.2, 1.8), "organs": 3}
    write_studies(tmp_path / "studies", 5, **size)
    write_studies(tmp_path / "unseen", 1, first_seed=50, **size)
    model = make_model(tmp_path, labels=ORGANS, network=TINY_NETWORK, roi_size=24, max_epochs=6)
    result = lowmem.train(model, lowmem.find_cases(tmp_path / "studies"))
    assert (result.steps, result.published) == (600, True)
    unseen = lowmem.evaluate(model, lowmem.find_cases(tmp_path / "unseen")).by_label
    assert len(unseen) == 3
    assert min(unseen.values()) > 0.9


@pytest.mark.slow
def test_one_scan_trains_and_the_stock_loader_reads_the_result(tmp_path, studies, caplog):
    model, random_state = quick_model(tmp_path, network=TINY_NETWORK | {"dropout_prob": 0.1}), torch.get_rng_state()
    result = lowmem.train(model, lowmem.find_cases(studies)[:1])
    assert (result.published, result.dice) == (True, None)
    assert "no held-out score" in caplog.text
    assert "best_metric" not in read_stats(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    SegResNet(3, 8, 1, 4, blocks_down=(1, 1), blocks_up=(1,)).load_state_dict(torch.load(result.weights)["model"])


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_new_label_list_trains_and_is_served(tmp_path, studies):
    publish_random_weights(quick_model(tmp_path, labels="liver"))
    model = quick_model(tmp_path)
    assert list(model.run_settings().labels) == ["liver"]
    assert lowmem.train(model, lowmem.find_cases(studies)).published
    assert ",".join(model.run_settings().labels) == ORGANS


@pytest.mark.slow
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
