"""Each intensity recipe gives what MONAI's transforms give on the whole volume."""

import numpy as np
import pytest
import torch
from monai import transforms as mt

import lowmem
from lowmem.cache.store import Cache
from lowmem.preprocessing import model_input
from lowmem.preprocessing.model_input import ModelInput
from lowmem.settings.recipes import read_intensity
from tests.support.helpers import CONVOLUTION, affine_for, blobs, make_model, save_nifti

SPACING = (1.3, 0.7, 1.7)
RESAMPLE, SIGMOID = mt.Spacing(SPACING), mt.Activations(sigmoid=True)
STEPS = {
    "-20,60,first": [mt.ScaleIntensityRange(-20, 60, 0, 1, clip=True), RESAMPLE],
    "-20,60,first,to,-1.5,2": [mt.ScaleIntensityRange(-20, 60, -1.5, 2, clip=True), RESAMPLE],
    "-20,60,to,1,3,smooth": [RESAMPLE, mt.ScaleIntensityRange(-20, 60, 1, 3, clip=True), mt.GaussianSmooth(0.4)],
    "0,20,unclipped,to,-1,1,sigmoid": [RESAMPLE, mt.ScaleIntensityRange(0, 20, -1, 1), SIGMOID],
    "0,20,first,unclipped,to,-1,1,sigmoid": [mt.ScaleIntensityRange(0, 20, -1, 1), SIGMOID, RESAMPLE],
    "5,90,percentiles,to,-1,1": [mt.ScaleIntensityRangePercentiles(5, 90, -1, 1, clip=True), RESAMPLE],
    "0,100,percentiles": [mt.ScaleIntensity(), RESAMPLE],
    "none,stretch,to,0,2": [RESAMPLE, mt.ScaleIntensity(0, 2)],
    "zscore,first": [mt.NormalizeIntensity(), RESAMPLE],
    "zscore,nonzero": [RESAMPLE, mt.NormalizeIntensity(nonzero=True)],
    "zscore,nonzero,stretch": [RESAMPLE, mt.NormalizeIntensity(nonzero=True), mt.ScaleIntensity(-1, 1)],
    "zscore,nonzero,first,tanh": [mt.NormalizeIntensity(nonzero=True), lambda x: 3 * torch.tanh(x / 3), RESAMPLE],
    "zscore,minimum,sigmoid": [RESAMPLE, lambda x: (x - x.min()) / x.std(), SIGMOID],
}


@pytest.fixture(autouse=True)
def many_tiles(monkeypatch):
    monkeypatch.setattr(model_input, "_TILE", (13, 11, 12))


def voxels_with_a_zero_border(seed=0):
    voxels = blobs((24, 20, 17), seed) + 30
    voxels[:5] = 0
    return voxels


def streamed(path, **settings):
    settings = make_model(path.parent, spacing=SPACING, **settings).configured
    image = ModelInput.of(Cache(settings.cache_dir).scan(path), settings)
    return image.read(tuple(map(range, image.grid.shape)))


def whole_volume(path, recipe, channel=0):
    image = mt.Orientation("RAS", labels=None)(mt.LoadImage(ensure_channel_first=True)(path)[channel : channel + 1])
    return mt.Compose(STEPS[recipe])(image)[0].numpy()


@pytest.mark.parametrize("recipe", STEPS)
def test_a_recipe_equals_monais_transforms(tmp_path, recipe):
    path = save_nifti(tmp_path / "scan.nii", voxels_with_a_zero_border(), affine_for("LPS", (1.1, 0.9, 2.0)))
    expected = whole_volume(path, recipe)
    np.testing.assert_allclose(streamed(path, intensity=recipe)[0], expected, atol=1e-4 * np.ptp(expected))


def test_each_channel_has_its_own_recipe(tmp_path):
    recipes = ["zscore,first", "-20,60,first,to,-1.5,2"]
    voxels = np.stack([voxels_with_a_zero_border(seed) for seed in (1, 2)], axis=-1)
    path = save_nifti(tmp_path / "scan.nii", voxels, affine_for("LPS", (1.1, 0.9, 2.0)))
    found = streamed(path, intensity="; ".join(recipes), network=CONVOLUTION | {"in_channels": 2})
    for channel, recipe in enumerate(recipes):
        np.testing.assert_allclose(found[channel], whole_volume(path, recipe, channel), atol=1e-3)


@pytest.mark.parametrize(
    ("typed", "spelt"),
    [
        ("ZScore, first, nonzero;", "zscore,nonzero,first"),
        ([-20, 60, "to", -1, 1, "first"], "-20.0,60.0,first,to,-1.0,1.0"),
        ("none to 0 2 stretch", "none,stretch,to,0.0,2.0"),
        ("0,1e3; 0,1000", (0, 1000)),
        ("zscore;0,1", "zscore;0.0,1.0"),
    ],
)
def test_equal_recipes_have_one_spelling(typed, spelt):
    assert read_intensity(typed) == read_intensity(spelt) == spelt


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("radiology,first", "followed by nothing"),
        ("zscore,percentiles", "followed by nonzero"),
        ("zscore,nonzero,masked", "only one of"),
        ("zscore,to,0,1", "needs one of them"),
        ("0,1,to,2", "'to' must be followed by a range"),
        ("zscore;;none", "choose from"),
    ],
)
def test_a_recipe_without_a_meaning_is_refused(tmp_path, typed, message):
    with pytest.raises(lowmem.LowmemError, match=message):
        make_model(tmp_path, intensity=typed)
