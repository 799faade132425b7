"""The streamed input and mask are those of nnU-Net's own preprocessor, predictor and export."""

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lowmem.preprocessing import cascade, cubic, nonzero_mask, scan_view
from lowmem.preprocessing.model_input import ModelInput
from lowmem.preprocessing.resamplers import grid_shape
from lowmem.preprocessing.scan_view import ScanView
from lowmem.sliding_window.blending import nnunet_gaussian
from lowmem.sliding_window.window_plans import spread_starts
from lowmem.volumes.geometry import slices, whole
from tests.support.helpers import affine_for, blobs
from tests.support.nnunet_steps import SCHEMES, Plans, awkward_image, cached, seeded_network, streamed_mask

pytestmark = pytest.mark.slow  # Importing nnU-Net takes seconds.


@pytest.fixture(autouse=True)
def many_tiles_and_pieces(monkeypatch):
    monkeypatch.setattr(scan_view, "TILE", (9, 11, 10))
    monkeypatch.setattr(nonzero_mask, "_TILE", (8, 13, 11))
    monkeypatch.setattr(cubic, "_VOXELS_PER_READ", 9000)
    monkeypatch.setattr(cascade, "_VOXELS_PER_READ", 3000)
    monkeypatch.setattr(cascade, "_VOTES_AT_ONCE", 500)


def drawn_plans(random, **given):
    is_2d = random.random() < 0.25
    drawn = {
        "spacing": random.choice([1, 1, 1.25, 1.37, 2, 2, 4.5], 3 - is_2d).tolist(),
        "patch": (12, 10) if is_2d else (8, 12, 10),
        "schemes": random.choice(list(SCHEMES), random.choice([1, 1, 2])).tolist(),
        "transpose": random.permutation(3).tolist(),
        "reorients": random.random() < 0.5,
    }
    return Plans(**drawn | given)


def previous_stage(image, random, folder):
    classes = np.clip(blobs(image.shape[:3], random.integers(99)) // 25, 0, 3).astype(np.uint8)
    return cached(nib.Nifti1Image(classes, image.affine), folder, "previous.nii")


def assert_is_nnunets_input(plans, image, folder, previous=(None, None)):
    image, scan = cached(image, folder)
    expected, _ = plans.preprocess(image, previous[0])
    found = ModelInput.of(scan, plans.settings(folder), previous=previous[1])
    assert found.grid.shape == expected.shape[1:]
    tolerance = 2e-5 * max(np.ptp(expected), 1)
    np.testing.assert_allclose(found.read(whole(found.grid.shape)), expected, atol=tolerance)
    return found, expected, tolerance


@pytest.mark.parametrize("seed", range(40))
def test_any_region_is_that_region_of_nnunets_input(tmp_path, seed):
    random = np.random.default_rng(seed)
    plans = drawn_plans(random, is_cascade=seed % 3 == 0)
    image = awkward_image(random, len(plans.schemes), least_side=4)
    previous = previous_stage(image, random, tmp_path) if plans.is_cascade else (None, None)
    found, expected, tolerance = assert_is_nnunets_input(plans, image, tmp_path, previous)

    starts = random.integers(-3, found.grid.shape)
    padded = np.pad(expected, [(0, 0), *[(8, 8)] * 3], mode="edge")
    padded = padded[(..., *slices(map(range, starts + 8, starts + 15)))]
    np.testing.assert_allclose(found.read(tuple(map(range, starts, starts + 7))), padded, atol=tolerance)


@pytest.mark.parametrize("seed", range(100, 124))
def test_the_mask_is_nnunets(tmp_path, seed):
    random = np.random.default_rng(seed)
    schemes = [random.choice(["ct", "zscore", "masked"])]
    plans = drawn_plans(random, schemes=schemes, step=random.choice([0.5, 0.8, 1]), is_cascade=seed % 4 == 0)
    image, scan = cached(awkward_image(random, spacings=(0.8, 1, 1.25, 3.3), least_side=6), tmp_path)
    previous = previous_stage(image, random, tmp_path) if plans.is_cascade else (None, None)
    settings = plans.settings(tmp_path)
    network = seeded_network(settings)
    expected = plans.segment(image, network, previous[0])
    assert len(np.unique(expected)) > 2
    mask = streamed_mask(scan, network, settings, previous=previous[1])
    assert np.sum(mask != expected) <= 1

    starts = random.integers(0, mask.shape)
    box = tuple(map(range, starts, random.integers(starts, mask.shape) + 1))
    in_box = streamed_mask(scan, network, settings, box=box, previous=previous[1])
    np.testing.assert_array_equal(in_box[slices(box)], mask[slices(box)])


def test_the_starts_and_the_weights_are_nnunets():
    from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window

    random = np.random.default_rng(0)
    for _ in range(2000):
        window, step = int(random.integers(10, 200)), random.choice([0.1, 0.3, 0.5, 0.7, 0.8, 1]).item()
        length = window + int(random.integers(0, 60)) * int(random.choice([1, window // 10]))
        assert [spread_starts(length, window, 1 - step)] == compute_steps_for_sliding_window([length], [window], step)
    for window in [(40, 56, 40), (1, 320, 256), (7, 21, 13)]:
        expected = compute_gaussian(window, value_scaling_factor=10, device=torch.device("cpu"))
        torch.testing.assert_close(nnunet_gaussian(window), expected.float(), rtol=1e-3, atol=2**-24)


def test_nnunets_sums_in_fp16_change_few_voxels(tmp_path):
    image, scan = cached(nib.Nifti1Image(blobs((40, 37, 22)), affine_for("LPS", (0.9, 0.9, 2))), tmp_path)
    plans = Plans((1.5, 1.2, 1.2), (16, 20, 20))
    network = seeded_network(settings := plans.settings(tmp_path))
    assert np.mean(streamed_mask(scan, network, settings) == plans.segment(image, network, sums=torch.half)) >= 0.999


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # nnU-Net takes the mean of an empty mask.
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [0, 7])
def test_a_flat_scan_is_as_in_nnunet(tmp_path, scheme, value):
    image = nib.Nifti1Image(np.full((9, 8, 7), value, np.int16), affine_for())
    assert_is_nnunets_input(Plans((1.3, 0.8, 1), schemes=[scheme]), image, tmp_path)


@pytest.mark.parametrize("patch", [(8, 12, 10), (12, 10)])
@pytest.mark.parametrize("slice_mm", [1, 5])
def test_a_single_slice_is_as_in_nnunet(tmp_path, patch, slice_mm):
    image, scan = cached(nib.Nifti1Image(blobs((40, 37, 1)), affine_for("LPS", (1, 1, slice_mm))), tmp_path)
    plans = Plans((1.2, 1.3, 0.9)[-len(patch) :], patch)
    network = seeded_network(settings := plans.settings(tmp_path))
    assert np.mean(streamed_mask(scan, network, settings) == plans.segment(image, network)) >= 0.999


def test_a_scan_thinner_than_half_a_voxel_keeps_one(tmp_path):
    """nnU-Net rounds that to no voxel, and fails."""
    _, scan = cached(nib.Nifti1Image(blobs((20, 20, 1)), affine_for()), tmp_path)
    settings = Plans((2.5, 1, 1)).settings(tmp_path)
    assert len(np.unique(streamed_mask(scan, seeded_network(settings), settings))) > 1


@pytest.mark.parametrize("reorients", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_ties_in_the_shape_and_the_anisotropy_go_as_the_header_decides(tmp_path, seed, reorients):
    random = np.random.default_rng(seed)
    affine = affine_for(random.choice(["RAS", "LPS"]), [(0.7, 1.25, 1.5), (1, 1, 3), (0.9, 0.3, 0.5)][seed % 3])
    affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3) * (seed > 2)).as_matrix() @ affine[:3, :3]
    plans = Plans((1, 1, 1), reorients=reorients)
    found, expected, _ = assert_is_nnunets_input(plans, nib.Nifti1Image(blobs((15, 10, 5)) | 1, affine), tmp_path)
    assert grid_shape(found.scan.file, plans.settings(tmp_path)) == expected.shape[1:]


@pytest.mark.parametrize("share", [0.2, 0.3, 0.35, 0.6])
def test_the_holes_are_filled_across_tiles(tmp_path, share):
    """Near a share of 0.31, random zeros form long paths that wind through many tiles."""
    voxels = (np.random.default_rng(0).random((37, 41, 35)) > share).astype(np.uint8)
    _, scan = cached(nib.Nifti1Image(voxels, affine_for()), tmp_path)
    expected = ndimage.binary_fill_holes(voxels)
    assert voxels.sum() < expected.sum() < expected.size
    np.testing.assert_array_equal(nonzero_mask.NonzeroMask(ScanView.plain(scan)).read(whole(voxels.shape)), expected)
