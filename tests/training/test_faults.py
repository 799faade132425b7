"""Training loses nothing when it is killed, when the disk fills, or when its files change meanwhile."""

import gzip

import nibabel as nib
import numpy as np
import pytest

import lowmem
from benchmarks.kills import kill_trainers
from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.models.networks import load_network
from lowmem.reporting.stats import read_stats
from lowmem.training import fit, publishing
from lowmem.utils.units import MIB
from tests.support.faults import free_disk, limited, on_linux
from tests.support.helpers import TINY_NETWORK, publish_random_weights, quick_model, save_nifti


@pytest.mark.slow
def test_kills_lose_nothing(tmp_path):
    assert {"writing weights", "between writes"} <= set(kill_trainers(tmp_path, kills=8))


@pytest.mark.slow
def test_a_scan_too_large_for_the_disk_is_skipped(tmp_path, studies, monkeypatch):
    cases = lowmem.find_cases(studies)
    with cases[3].scan.open("ab") as file:
        file.write(gzip.compress(np.random.default_rng(0).bytes(2 * MIB), 1))
    free_disk(monkeypatch, lambda: MIB)
    skipped = lowmem.train(quick_model(tmp_path), cases).skipped
    assert list(skipped) == [cases[3].name]
    assert "too little disk space" in skipped[cases[3].name]


def test_weights_that_arrive_during_training_are_kept(tmp_path, studies, monkeypatch):
    model, score, arrived = quick_model(tmp_path, val_interval=1), fit.score, []

    def upload_then_score(*arguments):
        publish_random_weights(quick_model(tmp_path, seed=len(arrived)))
        arrived.append(model.published_path.read_bytes())
        return score(*arguments)

    monkeypatch.setattr(fit, "score", upload_then_score)
    lowmem.train(model, lowmem.find_cases(studies)[:2])
    assert [path.read_bytes() for path in sorted((model.run_dir / "earlier").iterdir())] == arrived


@pytest.mark.slow
@on_linux
def test_a_disk_that_fills_during_training_keeps_the_served_weights(tmp_path, studies, monkeypatch):
    model = quick_model(tmp_path, network=TINY_NETWORK)
    publish_random_weights(model)
    served, publish = model.published_path.read_bytes(), publishing.Publisher.publish_if_better

    def publish_without_room(publisher, *arguments):
        publishing.keep_served_weights(model)  # so that it is the new weights that have no room
        with limited("RLIMIT_FSIZE", len(served) // 2):
            return publish(publisher, *arguments)

    with monkeypatch.context() as patch, pytest.raises(LowmemError, match=r"Cannot write .*m\.pt .*Free some"):
        patch.setattr(publishing.Publisher, "publish_if_better", publish_without_room)
        lowmem.train(model, lowmem.find_cases(studies)[:2])
    assert (read_stats(model)["stage"], model.published_path.read_bytes()) == ("failed", served)
    assert list(tmp_path.rglob("*.partial")) == []
    assert lowmem.train(model, lowmem.find_cases(studies)[:2]).published
    load_network(model.served())


@pytest.mark.slow
def test_a_label_replaced_during_training_does_not_disturb_it(tmp_path, studies, monkeypatch):
    cases, score = lowmem.find_cases(studies), fit.score

    def replace_all_then_score(*arguments):
        for case in cases:
            save_nifti(case.label, np.zeros((28, 28, 20), np.uint8), nib.load(case.scan).affine)
            Cache(tmp_path / "cache").label(case.label)
        Cache(tmp_path / "cache", 1024).evictor.tidy()
        return score(*arguments)

    expected = lowmem.train(quick_model(tmp_path, name="undisturbed", val_interval=1), cases).dice
    monkeypatch.setattr(fit, "score", replace_all_then_score)
    assert lowmem.train(quick_model(tmp_path, val_interval=1), cases).dice == expected
