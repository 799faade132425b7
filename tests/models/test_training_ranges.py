"""Run says when a scan is unlike those that the weights were trained on."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch
from pydicom import uid

import lowmem
from lowmem.networks.build import build_network
from sample_data.dicom import write_series
from tests.support.dicom_forms import edit_all
from tests.support.helpers import CONVOLUTION, make_model, publish_random_weights, quick_model, save_nifti

CLASSES = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage}
CHANGES = {
    "as it is": (lambda hu: hu, 1, None),
    "with noise and another spacing": (lambda hu: hu + np.random.default_rng(0).normal(0, 40, hu.shape), 1.6, None),
    "padded": (lambda hu: np.where(hu < -990, -3024, hu), 1, None),
    "rescaled to 0..1": (lambda hu: (hu - hu.min()) / np.ptp(hu), 1, "intensities"),
    "as bytes": (lambda hu: (hu - hu.min()) / np.ptp(hu) * 127, 1, "intensities"),
    "without its intercept": (lambda hu: hu + 1024, 1, "intensities"),
    "like an MR": (lambda hu: (hu - hu.min()) / np.ptp(hu) * hu.max(), 1, "intensities"),
    "like a resampled MR": (lambda hu: (hu - hu.min()) / np.ptp(hu) * hu.max() - 5, 1, "intensities"),
    "in cm": (lambda hu: hu, 0.1, "spacing"),
}


def notes_on(model, studies, change):
    image, (alter, stretch, _) = nib.load(studies / "phantom_003.nii.gz"), CHANGES[change]
    scan = save_nifti("new.nii", alter(image.get_fdata()), np.diag([stretch] * 3 + [1]) @ image.affine)
    return [note.split()[1] for note in lowmem.segment(scan, model, "mask.nii", declared_values=True).notes]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("weights", ["ours", "stock"])
def test_scans_far_from_the_training_data_and_no_others_get_a_warning(tmp_path, studies, weights, change):
    if weights == "ours":
        lowmem.train(model := quick_model(tmp_path), lowmem.find_cases(studies)[:2])
    else:
        model = lowmem.load_model("segmentation", {"network": CONVOLUTION, "roi_size": 16})
        model.weights_dir.mkdir()
        torch.save(build_network(model.configured).state_dict(), model.pretrained_path)
    assert notes_on(model, studies, change) == list(filter(None, CHANGES[change][2:]))


def test_without_a_record_only_a_window_says_what_to_expect(tmp_path, studies):
    for intensity, expected in [("-175,250", ["intensities"]), ("zscore", [])]:
        publish_random_weights(model := make_model(tmp_path, intensity=intensity))
        assert notes_on(model, studies, "as it is") == []
        assert notes_on(model, studies, "rescaled to 0..1") == notes_on(model, studies, "like an MR") == expected


@pytest.mark.slow
@pytest.mark.parametrize("known_by", ["its scans' values", "its setting"])
def test_a_model_for_mr_warns_of_a_ct_that_states_no_modality(tmp_path, studies, known_by):
    if known_by == "its setting":
        publish_random_weights(model := make_model(tmp_path, modality="MR", intensity="zscore"))
    else:
        image = nib.load((case := lowmem.find_cases(studies)[0]).scan)
        mr = save_nifti(tmp_path / "mr.nii", CHANGES["like an MR"][0](image.get_fdata()), image.affine)
        lowmem.train(model := quick_model(tmp_path, intensity="zscore"), [replace(case, scan=mr)])
    assert notes_on(model, studies, "as it is") == ["intensities"]
    assert notes_on(model, studies, "like an MR") == notes_on(model, studies, "like a resampled MR") == []


def modality_notes(model, folder, voxels, affine, modality):
    edit_all(write_series(folder, voxels, affine), Modality=modality, SOPClassUID=CLASSES[modality])
    return [note for note in lowmem.segment(folder, model, "mask.nii").notes if "DICOM tags" in note]


@pytest.mark.slow
@pytest.mark.parametrize("known_by", ["its scans' tags", "its scans' values", "its setting", "its window"])
def test_a_series_of_another_modality_gets_a_warning_whatever_its_values(tmp_path, studies, known_by):
    cases = lowmem.find_cases(studies)[:2]
    voxels, affine = (image := nib.load(cases[0].scan)).get_fdata(), image.affine
    if known_by == "its scans' tags":
        voxels = voxels + 1100  # so that only the tags can tell
        write_series(tmp_path / "ct", voxels, affine)
        cases = [replace(cases[0], scan=tmp_path / "ct")]
    if "scans" in known_by:
        lowmem.train(model := quick_model(tmp_path, intensity="zscore"), cases)
    else:
        stated = {"modality": "CT", "intensity": "zscore"} if known_by == "its setting" else {"intensity": "-57,164"}
        publish_random_weights(model := make_model(tmp_path, **stated))
    assert modality_notes(model, tmp_path / "new", voxels, affine, "CT") == []
    (note,) = modality_notes(model, tmp_path / "new", voxels, affine, "MR")
    assert "is MR by its DICOM tags, and the model is for CT" in note
