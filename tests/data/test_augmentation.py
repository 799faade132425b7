import itertools
from contextlib import closing

import numpy as np
import pytest
import torch
from scipy import ndimage

import lowmem
from lowmem.data import spatial_augmentation
from lowmem.data.batch import augment
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_case
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler
from tests.support.gpus import spy
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, make_model, quick_model, save_nifti


def case_of(folder, voxels, classes, affine=None, **settings):
    files = save_nifti(folder / "s.nii", voxels, affine), save_nifti(folder / "l.nii", classes, affine)
    settings = make_model(folder, **{"intensity": "none", "spacing": 1} | settings).configured
    return cache_case(Case("one", *files), settings), settings


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_warped_patch_is_that_of_the_whole_volume_and_reads_only_what_it_covers(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    voxels, size = blobs(random.integers(6, 70, 3), seed), tuple(random.integers(4, 24, 3).tolist())
    affine = affine_for(random.choice(ORIENTATIONS), random.uniform(1, 2, 3))
    spacing = random.uniform(0.8, 3, 3).tolist()
    case, _ = case_of(tmp_path, voxels, np.digitize(voxels, [0, 40]).astype(np.uint8), affine, spacing=spacing)
    image, classes = spatial_augmentation.read_patch(case, tuple(map(range, case.image.grid.shape)))
    _, box = PatchSampler([case], size).choose(random)
    warp, reads = spatial_augmentation.draw_warp(size, spacing, random), []
    spy(monkeypatch, spatial_augmentation, "read_patch", lambda _, read: reads.append(read))
    warped_image, warped_classes = spatial_augmentation.read_warped(case, box, warp)

    half = (np.array(size) - 1) / 2
    places = (np.indices(size).reshape(3, -1).T - half) @ warp.T + half + [span.start for span in box]
    expected = [
        ndimage.map_coordinates(each[0], places.T, order=n, mode="nearest") for n, each in enumerate((classes, image))
    ]
    np.testing.assert_allclose(warped_image.flatten(), expected[1], atol=0.01)
    assert np.mean(warped_classes.flatten().numpy() == expected[0]) > 0.998
    assert ([len(span) for span in reads[0]] <= np.ptp(places, axis=0) + 3).all()


@pytest.mark.parametrize("seed", range(10))
def test_no_warp_mirrors_or_reads_more_than_was_planned(seed):
    random = np.random.default_rng(seed)
    size, spacing = random.integers(4, 200, 3), np.exp(random.uniform(-0.7, 0.9, 3))
    warps = np.array([spatial_augmentation.draw_warp(size, spacing, random) for _ in range(300)])
    assert (np.abs(warps) @ (size - 1) + 3 <= spatial_augmentation.largest_read(size, spacing)).all()
    assert (np.diagonal(warps, axis1=1, axis2=2) > 0.7).all()
    assert np.ptp(np.linalg.det(warps)) > 0.5


def test_thick_slices_turn_only_within_their_plane():
    warp = spatial_augmentation.draw_warp((64, 64, 16), (0.7, 0.7, 5), np.random.default_rng(0))
    assert (warp != 0).tolist() == [[True, True, False], [True, True, False], [False, False, True]]


@pytest.mark.parametrize(("mirror", "sides"), [("none", {True}), ("A,S", {True}), ("R", {True, False})])
def test_right_stays_right_unless_mirroring_is_asked_for(tmp_path, mirror, sides):
    classes = np.ones((16, 16, 16), np.uint8)
    classes[8:] = 2
    case, settings = case_of(tmp_path, 100 * classes.astype(np.int16), classes, mirror=mirror)
    with closing(batches([case], settings)) as stream:
        patches = [(batch.images[0, 0], batch.classes[0, 0]) for batch in itertools.islice(stream, 30)]
    assert {bool(truth[-1, 8, 8] == 2) for _, truth in patches} == sides
    assert all(image[truth == 2].mean() > image[truth == 1].mean() + 50 for image, truth in patches)


@pytest.mark.slow
def test_mirroring_sided_labels_is_warned_of(tmp_path, studies):
    notes = lowmem.train(quick_model(tmp_path, mirror="r", max_epochs=1), lowmem.find_cases(studies)).notes
    assert notes == ["'mirror' has R, so the model cannot tell the sides of: kidney_right."]
    with pytest.raises(lowmem.LowmemError, match="left-right"):
        quick_model(tmp_path, mirror="x,y")


def test_without_augmentation_a_patch_is_what_run_sees(tmp_path):
    voxels = blobs((16, 16, 16))
    case, settings = case_of(tmp_path, voxels, (voxels > 0).astype(np.uint8), augment=False)
    with closing(batches([case], settings)) as stream:
        assert all(np.array_equal(batch.images[0, 0], voxels) for batch in itertools.islice(stream, 10))


def test_intensities_keep_their_order_and_a_flat_patch_stays_as_it_is():
    images = torch.stack([torch.linspace(-2, 3, 64), torch.full((64,), 0.25)]).view(1, 2, 4, 4, 4)
    torch.testing.assert_close(augment(images, torch.zeros(3, 1)), images)
    for draws in itertools.product((-1.0, 1.0), repeat=3):
        ramp, flat = augment(images, torch.tensor(draws)[:, None])[0].flatten(1)
        assert (ramp.diff() > 0).all()
        assert ramp.diff().max() > 2 * ramp.diff().min()
        torch.testing.assert_close(flat, images[0, 1].flatten())
