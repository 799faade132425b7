"""Train keeps patients apart, and a cross-validation scores each case with a network that has not seen its patient."""

import csv
import json
import shutil
from statistics import fmean, stdev

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml

import lowmem
from lowmem import LowmemError
from lowmem.cli import main
from lowmem.models.checkpoint import read_checkpoint
from lowmem.optimization.learner import Learner
from lowmem.training import cross_validation, fit, trainer
from tests.support.helpers import CONVOLUTION, blobs, make_model, publish_random_weights, save_nifti
from tests.support.imported import hand_made, load_imported, seeded_part

pytestmark = pytest.mark.slow

NAMES = ["sub-1_a", "sub-1_b", "sub-2_a", "sub-2_b", "sub-3_a"]
QUICK = {"labels": "bright,dark", "spacing": 1, "roi_size": 8, "max_epochs": 2, "steps_per_epoch": 2, "workers": 0}


@pytest.fixture
def data(tmp_path):
    for seed, name in enumerate(NAMES):
        save_nifti(tmp_path / "data" / "images" / f"{name}.nii", voxels := blobs((8, 8, 8), seed))
        save_nifti(tmp_path / "data" / "labels" / f"{name}.nii", np.uint8((voxels > 30) + 2 * (voxels < 0)))
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Count the optimiser's steps. The report, its pictures and the disk would take most of the time."""
    taken, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *arguments: taken.append(1) or step(*arguments))
    monkeypatch.setattr("lowmem.reporting.reporter.Reporter.open", lambda *_: None)
    monkeypatch.setattr("lowmem.reporting.worst_cases.WorstCases.overlays", lambda *_: [])
    return taken


def model_in(folder, **settings):
    return make_model(folder, **QUICK | settings)


def same_tensors(first, second):
    first, second = read_checkpoint(first).state, read_checkpoint(second).state
    return all(torch.equal(first[name], second[name]) for name in first)


def killed_after(work):
    def killed(*arguments, **keywords):
        work(*arguments, **keywords)
        raise KeyboardInterrupt

    return killed


def test_train_and_evaluate_keep_a_patients_scans_together(tmp_path, data):
    model, cases = model_in(tmp_path), lowmem.find_cases(data)
    lowmem.train(model, [case for case in cases if case.name.endswith("a")])
    (held_out,) = json.loads((model.run_dir / "split.json").read_bytes())["validation"]
    theirs = {name for name in NAMES if name[:5] == held_out[:5]}
    later = lowmem.evaluate(model, [case for case in cases if case.name.endswith("b")])
    assert set(later.trained_on.by_case) == {"sub-1_b", "sub-2_b"} - theirs != set()
    lowmem.train(model, cases)
    assert set(json.loads((model.run_dir / "split.json").read_bytes())["validation"]) == theirs


def test_a_given_split_is_kept_to_and_a_copy_across_it_is_refused(tmp_path, data):
    (tmp_path / "split.csv").write_text("case,split\nsub-1_a,train\nsub-2_a,validation\nsub-3_a,test\n")
    model = model_in(tmp_path, split="split.csv")
    assert "gives them no side: sub-1_b, sub-2_b." in " ".join(lowmem.train(model, data).notes)
    assert set(lowmem.evaluate(model, data).held_out.by_case) == {"sub-2_a", "sub-2_b", "sub-3_a"}
    shutil.copy(data / "images" / "sub-1_a.nii", data / "images" / "sub-2_a.nii")
    with pytest.raises(LowmemError, match=r"sub-1_a and sub-2_a \(by their voxels\)"):
        lowmem.train(model, data)


def test_a_stopped_train_is_not_resumed_under_another_split(tmp_path, data, monkeypatch, steps):
    (tmp_path / "split.csv").write_text("case,split\nsub-1_a,train\nsub-2_a,validation\n")
    model = model_in(tmp_path, split="split.csv")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit, "write_state", killed_after(fit.write_state))
        lowmem.train(model, data)
    (tmp_path / "split.csv").write_text("case,split\nsub-1_a,validation\nsub-2_a,train\n")
    lowmem.train(model, data)
    assert (len(steps), set(lowmem.evaluate(model, data).trained_on.by_case)) == (6, {"sub-2_a", "sub-2_b"})


def test_a_built_in_model_is_cross_validated_from_its_pretrained_weights(tmp_path, data):
    stated = QUICK | {"network": CONVOLUTION, "learning_rate": 1e-9, "max_epochs": 1, "device": "cpu"}
    model = lowmem.load_model("segmentation", stated, tmp_path)
    pretrained = publish_random_weights(lowmem.load_model("segmentation", stated | {"seed": 9}, tmp_path))
    model.published_path.rename(model.pretrained_path)
    for weights in lowmem.cross_validate(model, data, 2).weights.values():
        torch.testing.assert_close(read_checkpoint(weights).state, pretrained.state_dict())


def test_the_command_reports_what_each_folds_own_masks_score(tmp_path, data, capsys, steps):
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(QUICK | {"network": CONVOLUTION, "intensity": "auto"}))
    command = ["train", str(data), "--model", "m.yaml", "--s", "device=cpu", "--folds", "3"]
    assert main(command) == 0
    (folder,), model = tmp_path.glob("model/m/cross_validation/2*"), lowmem.load_model("m.yaml")
    rows = list(csv.DictReader((folder / "cases.csv").read_text("utf-8-sig").splitlines()))
    assert sorted(row["case"] for row in rows) == sorted(2 * NAMES)
    assert len({(row["case"][:5], row["fold"]) for row in rows}) == 3
    for row in (bright := [row for row in rows if row["label"] == "bright"]):
        own = model.with_weights(folder / f"fold_{row['fold']}" / "m.pt")
        lowmem.segment(data / "images" / f"{row['case']}.nii", own, "mask.nii")
        mask, truth = (nib.load(path).get_fdata() == 1 for path in ("mask.nii", data / "labels" / f"{row['case']}.nii"))
        assert float(row["dice"]) == pytest.approx(2 * (mask & truth).sum() / (mask.sum() + truth.sum()))
        assert row["trained_on"] == "False"
    dice = [float(row["dice"]) for row in bright]
    means = [fmean(float(row["dice"]) for row in bright if row["fold"] == fold) for fold in "123"]
    summary = json.loads((folder / "results.json").read_bytes())["summary"][0]
    figures = [summary[name] for name in ("dice", "sd_between_cases", "sd_between_folds")]
    assert figures == pytest.approx([fmean(dice), stdev(dice), stdev(means)])
    assert " ".join(["bright", *(f"{n:.3f}" for n in (*figures, *means))]) in " ".join(capsys.readouterr().out.split())
    assert not model.published_path.exists()

    assert main([*command, "--ensemble"]) == main(command) == 0
    assert (len(steps), read_checkpoint(model.published_path).network_count) == (12, 3)
    assert not lowmem.evaluate(model, data).held_out.by_case


def test_neither_the_published_weights_nor_the_scores_have_a_say_in_a_fold(tmp_path, data, monkeypatch):
    clean = lowmem.cross_validate(model_in(tmp_path / "clean"), data, 2)
    model = model_in(tmp_path, val_interval=1, early_stop_patience=1)
    lowmem.train(model, data)
    served, score, validations = model.published_path.read_bytes(), fit.score, []
    monkeypatch.setattr(fit, "score", lambda *arguments: validations.append(1) or score(*arguments))
    result = lowmem.cross_validate(model, data, 2)
    assert all(same_tensors(result.weights[fold], clean.weights[fold]) for fold in (1, 2))
    assert (len(validations), model.published_path.read_bytes()) == (2, served)
    with pytest.raises(LowmemError, match="so folds that start from it would score too well"):
        lowmem.cross_validate(model.with_weights(shutil.copy(model.published_path, "copy.pt")), data, 2)


def test_a_kill_at_any_point_repeats_no_step_and_changes_no_result(tmp_path, data, monkeypatch, steps):
    whole, model = lowmem.cross_validate(model_in(tmp_path / "whole"), data, 2), model_in(tmp_path)
    steps.clear()
    places = [(cross_validation, "write_csv"), (fit, "write_state"), (fit.TrainingRun, "_validate")]
    places += [(cross_validation, "evaluate"), (trainer, "_summary"), (cross_validation, "write_json")]
    for owner, name in places:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, killed_after(getattr(owner, name)))
            lowmem.cross_validate(model, data, 2)
    result = lowmem.cross_validate(model, data, 2)
    assert (len(steps), result.scores) == (8, whole.scores)


def test_changed_data_and_settings_are_noticed(tmp_path, data, steps, caplog):
    first = lowmem.cross_validate(model_in(tmp_path), data, 2)
    rescored = lowmem.cross_validate(model_in(tmp_path, largest_cc=True), data, 2)
    assert (len(steps), rescored.folder) == (8, first.folder)
    assert rescored.mean != first.mean
    save_nifti(data / "labels" / "sub-3_a.nii", np.ones((8, 8, 8), np.uint8))
    assert lowmem.cross_validate(model_in(tmp_path, max_epochs=1), data, 2).folder != first.folder
    assert "Changed since the last: max_epochs, sub-3_a." in caplog.text
    assert (len(steps), first.weights[1].is_file()) == (12, True)


def test_an_imported_model_is_cross_validated_from_its_own_weights_on_nnunets_folds(tmp_path, data, monkeypatch):
    part, (network,) = seeded_part(tmp_path, "bright,dark", 1)
    folds = [{"train": NAMES[2:], "val": NAMES[:2]}, {"train": NAMES[:2], "val": NAMES[2:]}]
    (tmp_path / "splits_final.json").write_text(json.dumps(folds))
    settings = {"max_epochs": 1, "steps_per_epoch": 1, "learning_rate": 1e-9, "split": "splits_final.json"}
    model = load_imported(monkeypatch, tmp_path, hand_made("bright,dark", part), **settings)
    publish_random_weights(model.for_training())
    result = lowmem.cross_validate(model, data, ensemble=True)
    assert result.fold_of == dict(zip(NAMES, [0, 0, 1, 1, 1], strict=True))
    torch.testing.assert_close(read_checkpoint(result.weights[1]).state, network.state_dict())
    assert "If that was trained on any of these patients" in result.notes[0]
    assert (model.served().checkpoint.network_count, len(list(model.earlier_dir.iterdir()))) == (2, 1)


@pytest.mark.parametrize(
    ("table", "folds", "message"),
    [
        ("", 1, "at least 2 folds"),
        ("", 4, "4 folds need as many patients with labels, but there are 3"),
        ("case,fold\nsub-1_a,1\nsub-2_a,2", 3, r"has 2 fold\(s\), so there cannot be 3"),
        ("case,split\nsub-1_a,train\nsub-2_a,val", 2, "has a single split"),
        (json.dumps(2 * [{"train": NAMES[2:], "val": NAMES[:1]}]), 2, "in more than one fold: sub-1_a"),
    ],
)
def test_folds_that_cannot_work_are_refused(tmp_path, data, table, folds, message):
    (tmp_path / "split.csv").write_text(table)
    with pytest.raises(LowmemError, match=message):
        lowmem.cross_validate(model_in(tmp_path, split="split.csv" if table else None), data, folds)
