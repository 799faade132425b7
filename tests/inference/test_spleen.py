"""The built-in `segmentation_spleen`, and the settings that it needs."""

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer

import lowmem
from benchmarks.agreement import seeded_network
from lowmem.models.checkpoint import read_checkpoint
from tests.support.helpers import affine_for, blobs, read_with_itk, save_nifti


@pytest.fixture
def spleen(tmp_path):
    """With a stock checkpoint, and a smaller window."""
    given = {"roi_size": 32, "cache_dir": tmp_path / "cache", "device": "cpu", "max_epochs": 1, "steps_per_epoch": 2}
    model = lowmem.load_model("segmentation_spleen", given, tmp_path)
    model.weights_dir.mkdir()
    torch.save(seeded_network(model.configured).state_dict(), model.pretrained_path)
    return model


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("codes", ["LPS", "SAR"])
def test_the_mask_is_that_of_the_stock_steps_also_on_a_scan_thinner_than_the_window(tmp_path, spleen, codes):
    scan = save_nifti(tmp_path / "ct.nii", blobs((44, 40, 11)) // 2, affine_for(codes, (1.1, 0.9, 2.0)))
    spatial = mt.Compose([mt.Orientation("RAS", labels=None), mt.Spacing((1.0,) * 3)])
    image = spatial(mt.LoadImage(ensure_channel_first=True)(scan))
    scaled = mt.ScaleIntensity(-1.0, 1.0)(mt.ScaleIntensityRange(-57, 164, 0.0, 1.0, clip=True)(image.as_tensor()))
    logits = SlidingWindowInferer(32, 1, 0.25)(scaled[None], seeded_network(spleen.configured))[0]
    classes = spatial.inverse(MetaTensor(logits).copy_meta_from(image)).argmax(0, keepdim=True)
    expected = mt.KeepLargestConnectedComponent()(classes)[0].numpy()
    assert 0.05 < expected.mean() < 0.95
    assert np.mean(read_with_itk(lowmem.segment(scan, spleen, tmp_path / "mask.nii").path)[0] == expected) >= 0.9995


@pytest.mark.slow
def test_trained_weights_keep_the_stretch_and_are_padded_as_they_were_trained(spleen, studies):
    assert (spleen.run_settings().padding, spleen.training_settings().padding) == ("zero", "edge")
    model = lowmem.load_model("segmentation_spleen", spleen.stated | {"val_split": 0}, spleen.weights_dir.parent)
    weights = lowmem.train(model, lowmem.find_cases(studies)[:2]).weights
    assert read_checkpoint(weights).trained["intensity"] == "-57.0,164.0,stretch"
    assert model.run_settings().padding == "edge"
