import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from lowmem.cache.store import Cache
from lowmem.preprocessing import model_input, resample
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.model_input import ModelInput
from lowmem.volumes.geometry import Geometry, slices
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, make_model, save_nifti, whole_volume_input


def streamed_input(path, settings):
    image = ModelInput.of(Cache(settings.cache_dir).scan(path), settings)
    return image, image.read(tuple(map(range, image.grid.shape)))[0]


@pytest.fixture(autouse=True)
def many_tiles_and_layers(monkeypatch):
    monkeypatch.setattr(model_input, "_TILE", (13, 11, 12))
    monkeypatch.setattr(resample, "_VOXELS_PER_READ", 3000)


@pytest.mark.parametrize("intensity", ["radiology", "zscore", "none", "-20,60"])
def test_any_region_is_that_region_of_monais_whole_volume(tmp_path, scan, intensity):
    settings = make_model(tmp_path, intensity=intensity, spacing="1.3,0.7,1.7").configured
    expected = whole_volume_input(scan, settings)[0].numpy()
    image, whole = streamed_input(scan, settings)
    tolerance = 1e-4 * np.ptp(expected)
    np.testing.assert_allclose(whole, expected, atol=tolerance)

    padded, random = np.pad(expected, 10, mode="edge"), np.random.default_rng(0)
    for _ in range(10):
        starts = random.integers(-8, np.array(expected.shape) - 2)
        box = tuple(map(range, starts, starts + 12))
        np.testing.assert_allclose(
            image.read(box)[0], padded[slices(map(range, starts + 10, starts + 22))], atol=tolerance
        )


@pytest.mark.slow
@pytest.mark.parametrize(("scan_mm", "model_mm"), [(3, 1.5), (1, 1.5), (1, 2), (1.25, 1), (1, 1), (1.0005, 1)])
@pytest.mark.parametrize("background", [False, True])
def test_the_stock_recipe_finds_the_same_zeros_at_simple_ratios(tmp_path, scan_mm, model_mm, background):
    # Water with CT noise. Plain float32 interpolation gets 3% of these voxels wrong at 3 mm.
    voxels = np.rint(np.random.default_rng(0).normal(0, 12, (44, 35, 31))).astype(np.int16)
    voxels[:6] = -1000
    voxels[34:] *= not background
    path = save_nifti(tmp_path / "scan.nii", voxels, affine_for("LPS", [scan_mm] * 3))
    settings = make_model(tmp_path, spacing=model_mm).configured
    different = (streamed_input(path, settings)[1] - whole_volume_input(path, settings)[0]).abs() > 0.01
    assert different.float().mean() < 0.001


@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.parametrize("intensity", ["radiology", "zscore"])
def test_a_flat_scan_is_finite(tmp_path, value, intensity):
    path = save_nifti(tmp_path / "scan.nii", np.full((9, 9, 9), value, np.int16))
    settings = make_model(tmp_path, intensity=intensity, spacing=1).configured
    torch.testing.assert_close(streamed_input(path, settings)[1], whole_volume_input(path, settings)[0].as_tensor())


def test_slope_and_intercept_come_before_everything(tmp_path):
    image = nib.Nifti1Image((blobs((12, 11, 10)) + 1024).astype(np.uint16), affine_for())
    image.header.set_slope_inter(2, -2048)
    nib.save(image, tmp_path / "scan.nii")
    settings = make_model(tmp_path, spacing=1).configured
    expected = whole_volume_input(tmp_path / "scan.nii", settings)[0]
    np.testing.assert_allclose(streamed_input(tmp_path / "scan.nii", settings)[1], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_the_grid_has_monais_shape(seed):
    random = np.random.default_rng(seed)
    spacing, target = random.choice([0.5, 0.7, 0.9766, 1, 1.25, 1.5, 2, 3, 5], (2, 3))
    shape, affine = tuple(random.integers(1, 600, 3).tolist()), affine_for(random.choice(ORIENTATIONS), spacing)
    geometry = Geometry(shape, affine).in_ras_order()
    volume = MetaTensor(torch.zeros(()).expand(1, *geometry.shape), affine=torch.from_numpy(geometry.voxel_to_world))
    assert ModelGrid.over(geometry, target).shape == tuple(mt.Spacing(target, lazy=True)(volume).peek_pending_shape())


def test_label_patches_lie_on_monais_nearest_neighbours(tmp_path):
    values = (blobs((20, 18, 16)) % 5).astype(np.uint8)
    path = save_nifti(tmp_path / "label.nii", values, affine_for("PLS", (1.03, 0.91, 2.11)))
    steps = [
        mt.LoadImage(ensure_channel_first=True),
        mt.Orientation("RAS", labels=None),
        mt.Spacing(1.3, mode="nearest"),
    ]
    label = Cache(tmp_path).label(path)
    grid = ModelGrid.over(label.geometry, [1.3] * 3)
    found = resample.read_nearest(label, grid, tuple(range(-2, size + 2) for size in grid.shape))
    np.testing.assert_array_equal(found, np.pad(mt.Compose(steps)(path)[0].numpy(), 2, mode="edge"))
