"""The right weights are used, and downloaded ones are whole."""

import hashlib
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lowmem
from lowmem import LowmemError, load_model
from lowmem.cli import main
from lowmem.inference import resident
from lowmem.models.checkpoint import read_checkpoint
from lowmem.networks.build import build_network
from tests.networks.user_network import OWN
from tests.support.helpers import (
    make_model,
    publish_random_weights,
    quick_model,
    read_with_itk,
    scripted_validation,
)


@pytest.fixture
def masks(tmp_path, scan):
    """Return the masks of `old.pt` and of the published weights of `m`, which differ."""
    masks = {}
    for name, settings in [("old", {"seed": 1, "labels": "x,y", "spacing": 2}), ("published", {"seed": 2})]:
        publish_random_weights(model := make_model(tmp_path, **settings))
        shutil.copy(model.published_path, tmp_path / f"{name}.pt")
        masks[name] = read_with_itk(lowmem.segment(scan, model, f"{name}.nii").path)[0]
    assert not np.array_equal(*masks.values())
    return masks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "used"),
    [
        ("--model m --weights old.pt", "old"),
        ("--model m --weights old.pt --set weights=published.pt", "old"),
        ("--model m --set weights=old.pt", "published"),
        ("--model old.pt", "old"),
        ("--model elsewhere/m.pt", "old"),
        ("--model model/m.pt", "published"),
        ("--model published.pt --weights old.pt", "old"),
        ("--model unlabelled.yaml --weights old.pt", "old"),
    ],
)
def test_the_weights_that_are_named_give_the_mask(tmp_path, scan, masks, caplog, flags, used):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "unlabelled.yaml").write_text("description: its labels are those of a data set")
    shutil.copy("old.pt", "elsewhere/m.pt")
    assert main(["segment", str(scan), "-o", "mask.nii", "--set", "device=cpu", *flags.split()]) == 0
    assert np.array_equal(read_with_itk("mask.nii")[0], masks[used])
    assert ("give --weights" in caplog.text) == flags.endswith("weights=old.pt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model bare.pt", "--model segmentation --weights bare.pt"),
        ("--model absent.pt", "There is no weights file"),
        ("--model m --weights absent.pt", "There is no weights file"),
        ("--model vertebra_pipeline --weights bare.pt", "is a pipeline"),
        ("--model model/own.pt", "not plain MONAI"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(tmp_path, scan, capsys, flags, message):
    torch.save(publish_random_weights(make_model(tmp_path, "own", network=OWN)).state_dict(), "bare.pt")
    assert main(["segment", str(scan), "-o", "mask.nii", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_model_whose_name_ends_in_pt_keeps_its_weights(tmp_path):
    publish_random_weights(make_model(tmp_path, "v1.pt"))
    (tmp_path / "v1.pt").write_text("something else")
    assert load_model("v1.pt").served().checkpoint.path == tmp_path / "model" / "v1.pt.pt"


@pytest.mark.slow
@pytest.mark.parametrize(("dice", "is_published"), [(0.9, True), (0.1, False)])
def test_train_starts_from_chosen_weights_and_loses_none(tmp_path, studies, monkeypatch, dice, is_published):
    start = publish_random_weights(other := quick_model(tmp_path, name="other", seed=1))
    model = quick_model(tmp_path, seed=2, max_epochs=1, learning_rate=1e-9)
    publish_random_weights(model)
    before = {path: path.read_bytes() for path in (model.published_path, other.published_path)}
    scripted_validation(monkeypatch, 0.5, dice)
    result = lowmem.train(model.with_weights(other.published_path), lowmem.find_cases(studies))
    assert result.published == is_published
    torch.testing.assert_close(read_checkpoint(result.weights).state, dict(start.state_dict()), atol=1e-5, rtol=0)
    (kept,) = model.earlier_dir.glob("*.pt") if is_published else [model.published_path]
    assert [kept.read_bytes(), other.published_path.read_bytes()] == list(before.values())


def test_unpublished_weights_that_train_starts_from_are_kept(tmp_path, studies, monkeypatch):
    publish_random_weights(model := quick_model(tmp_path, val_interval=1))
    model.run_dir.mkdir()
    before = shutil.copy(model.published_path, model.unpublished_path).read_bytes()
    scripted_validation(monkeypatch, 0.5, 0.1, 0.2)
    lowmem.train(model.with_weights(model.unpublished_path), lowmem.find_cases(studies))
    assert model.unpublished_path.read_bytes() != before
    assert [path.read_bytes() for path in model.run_dir.glob("started_from/*.pt")] == [before]


@pytest.fixture
def offered(tmp_path, download_site):
    """Return the settings of a model whose weights can be downloaded, and their checksum."""
    site, url = download_site
    torch.save(build_network(make_model(tmp_path).configured).state_dict(), site / "w.pt")
    settings = {"pretrained_path": url, "pretrained_file": "w.pt", "spacing": 2}
    return settings, hashlib.sha256((site / "w.pt").read_bytes()).hexdigest()


def test_a_download_must_have_the_stated_checksum(tmp_path, offered):
    settings, sha256 = offered
    wrong = make_model(tmp_path, **settings, pretrained_sha256="a" * 64)
    with pytest.raises(LowmemError, match=f"SHA-256 is {sha256}"):
        wrong.served()
    assert list(tmp_path.glob("model/*")) == []
    served = make_model(tmp_path, **settings, pretrained_sha256=sha256.upper()).served()
    assert served.checkpoint.path == wrong.pretrained_path
    with pytest.raises(LowmemError, match=f"is {sha256}, but 'pretrained_sha256'"):  # also once it is there
        wrong.served()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["changed", "cut"])
def test_a_download_that_is_damaged_later_is_refused_until_it_is_deleted(tmp_path, offered, fault):
    model = make_model(tmp_path, **offered[0])
    numbers = model.served().checkpoint.state["conv.weight"].numpy().tobytes()
    whole = model.pretrained_path.read_bytes()
    model.pretrained_path.write_bytes(whole.replace(numbers, numbers[::-1]) if fault == "changed" else whole[:-100])
    with pytest.raises(LowmemError, match="cut or changed since it was downloaded"):
        model.served()
    model.pretrained_path.unlink()
    assert model.served().checkpoint.path.read_bytes() == whole


def test_weights_are_kept_where_stat_and_fstat_disagree_on_ctime(tmp_path, monkeypatch):
    def fstat(descriptor):
        status = os.fstat(descriptor)
        same = {name: getattr(status, name) for name in ("st_size", "st_mtime_ns", "st_ino")}
        return SimpleNamespace(**same, st_ctime_ns=status.st_ctime_ns + 1)

    monkeypatch.setattr("lowmem.models.checkpoint.os", SimpleNamespace(fstat=fstat))
    monkeypatch.setattr(resident, "_kept", {})
    publish_random_weights(model := make_model(tmp_path, preload=True))
    resident.loaded_network(first := resident.served_now(model))
    assert resident.served_now(model).checkpoint is first.checkpoint
    publish_random_weights(make_model(tmp_path, seed=1))
    assert resident.served_now(model).checkpoint is not first.checkpoint
