"""`evaluate` scores the mask that Run would write, and tells the training scans from the others."""

import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import lowmem
from lowmem.cli import main
from lowmem.data.cases import Case
from tests.data.datasets import TRUTH, nnunet, save
from tests.evaluation.helpers import by_monai
from tests.support.helpers import (
    dice,
    make_model,
    publish_random_weights,
    quick_model,
    read_with_itk,
    save_nifti,
)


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


def test_evaluate_gives_the_surface_and_volume_scores_of_the_written_mask(tmp_path, scan):
    truth = np.digitize(nib.load(scan).get_fdata(), [0, 30]).astype(np.uint8)
    cases = [Case("one", scan, save_nifti(tmp_path / "label.nii", truth, nib.load(scan).affine))]
    model = make_model(tmp_path, labels="a,b,absent", intensity="zscore")
    publish_random_weights(model)
    mask = read_with_itk(lowmem.segment(scan, model, "mask.nii").path)[0]
    scores = lowmem.evaluate(model, cases)
    assert scores.tolerance_mm == 1.5
    for number, label in enumerate("ab", start=1):
        expected = by_monai(truth == number, mask == number, (1.1, 0.9, 2.0), 1.5)
        assert (scores.surface_by_label[label], scores.hd95_by_label[label]) == pytest.approx(expected)
        error = np.sum(mask == number) - np.sum(truth == number)
        assert scores.rows[number - 1].volume_error_ml == pytest.approx(error * 1.1 * 0.9 * 2.0 / 1000)
        assert scores.volume_error_percent_by_label[label] == pytest.approx(100 * abs(error) / np.sum(truth == number))
    assert scores.spurious == {"absent": ["one"]}
    assert lowmem.evaluate(model, cases, tolerance_mm=4).surface_mean > scores.surface_mean
    with pytest.raises(lowmem.LowmemError, match="above 0"):
        lowmem.evaluate(model, cases, tolerance_mm=-1)


@pytest.mark.slow
def test_evaluate_tells_the_training_scans_by_their_voxels(tmp_path, capsys, caplog):
    def apart(model, folder):
        scores = lowmem.evaluate(model, lowmem.find_cases(folder))
        return scores.trained_on and (sorted(scores.trained_on.by_case), sorted(scores.held_out.by_case))

    model = quick_model(tmp_path, labels="liver,spleen,lesion", max_epochs=1, spacing=2.5)
    lowmem.train(model, lowmem.find_cases(nnunet()))
    split = json.loads((model.run_dir / "split.json").read_text())
    assert apart(model, "raw") == (split["train"], split["validation"])

    other, seen = nnunet("other", first_seed=10), f"raw/imagesTr/{split['train'][0]}_0000.nii.gz"
    sitk.WriteImage(sitk.Cast(sitk.ReadImage(seen), sitk.sitkFloat32), "other/imagesTr/copy_0000.nrrd")
    save(other / "labelsTr" / "copy.nii.gz", TRUTH)
    shared = make_model(tmp_path / "elsewhere", labels="liver,spleen,lesion")
    shared = shared.with_weights(shutil.copy(model.published_path, "shared.pt"))
    assert apart(shared, other) == (["copy"], ["a", "b", "c"])

    assert main(["evaluate", "raw", "--model", "m", "--set", "device=cpu"]) == 0
    everything, held_out, trained_on = capsys.readouterr().out.split("\n\n")
    scores = lowmem.evaluate(model, lowmem.find_cases("raw"))
    assert f"{scores.mean:.3f}      3" in everything
    assert held_out.startswith("Held out: 1 case(s)")
    assert f"{scores.held_out.mean:.3f}      1" in held_out
    assert f"{scores.trained_on.mean:.3f}      2" in trained_on
    assert scores.held_out.by_case == {name: scores.by_case[name] for name in split["validation"]}

    first, second = (replace(case, name=f"new {case.name}") for case in lowmem.find_cases(other)[:2])
    lowmem.train(model, [first])
    assert (apart(model, "raw")[0], apart(model, other)[0]) == (split["train"], ["a", "copy"])
    lowmem.train(model.with_request({"pretrained": False}), [second])
    assert (apart(model, "raw")[0], apart(model, other)[0]) == ([], ["b"])

    weights = torch.load(model.published_path)
    del weights["lowmem"]["trained_on"]  # as weights were stored before they had this
    for path in (model.published_path, "shared.pt"):
        torch.save(weights, path)
    assert apart(model, "raw") == (split["train"], split["validation"])
    assert "told by their names" in caplog.text
    assert apart(shared, "raw") is None
    assert "shared.pt does not record its training scans" in caplog.text
    lowmem.train(model, [first])
    assert apart(model, "raw") == (split["train"], split["validation"])
