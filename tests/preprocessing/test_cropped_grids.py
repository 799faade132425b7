"""Grids that are cropped, zoomed or resized work with the rest of Run and Train, in the memory that is planned."""

import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from scipy import ndimage

import lowmem
from benchmarks.counting import counting
from lowmem.data.cached_cases import cache_case
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler, read_patch
from lowmem.data.spatial_augmentation import draw_warp, read_warped
from lowmem.inference.uncertainty import uncertainty
from lowmem.memory.tensor_counter import LiveBytes
from lowmem.preprocessing import cubic, scan_view
from lowmem.preprocessing.conflicts import check_preprocessing
from lowmem.preprocessing.grid import oriented_scan
from lowmem.preprocessing.model_input import ModelInput, read_bytes
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Geometry, whole
from tests.support.helpers import (
    ORIENTATIONS,
    TINY_NETWORK,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    random_affine,
    read_with_itk,
    save_nifti,
)
from tests.support.nnunet_steps import Plans, cached, seeded_network, streamed_mask

NNUNET = {"resampling": "nnunet", "blending": "nnunet", "axes": "kji", "intensity": "zscore,first"}
KINDS = {
    "resized": NNUNET | {"spacing": "1.2,0.8,1.7", "intensity": "zscore,masked"},
    "coarse": NNUNET | {"spacing": "2.8,0.9,0.8", "axes": "ikj"},
    "zoomed": NNUNET | {"spacing": 1.5, "zoom": 1.5, "axes": "sar"},
    "zoomed and resized": NNUNET | {"spacing": "1.1,1.3,0.9", "zoom": "0.8,1.2,1.5", "axes": "ipl"},
    "2D": NNUNET | {"spacing": "1,0.8,1.3", "roi_size": "1,16,16"},
    "cropped": {"spacing": "1.2,0.8,1.7", "axes": "lps", "crop_above": 0, "crop_margin": 1},
}


def bordered(voxels):
    return np.pad(voxels, [(3, 6), (5, 0), (2, 4)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_crop_above_is_monais_crop_foreground_before_spacing(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(scan_view, "TILE", (7, 5, 6))
    random = np.random.default_rng(seed)
    affine = random_affine(random) if seed % 2 else affine_for(random.choice(ORIENTATIONS), (1.1, 0.9, 2))
    _, scan = cached(nib.Nifti1Image(bordered(blobs((17, 15, 13), seed) + 40) - 9, affine), tmp_path)
    margin = seed % 4
    settings = make_model(tmp_path, spacing=1.7, intensity="zscore", crop_above=-9, crop_margin=margin).configured
    steps = [
        mt.Orientation("RAS", labels=None),
        mt.CropForeground(lambda image: image > -9, margin=margin, allow_smaller=True),
        mt.Spacing(1.7),
    ]
    resampled = mt.Compose(steps)(mt.LoadImage(ensure_channel_first=True)(scan.source))
    image, network = mt.NormalizeIntensity()(resampled.clone()).as_tensor(), seeded_network(settings)
    logits = sliding_window_inference(image[None], 16, 1, network, 0.4, "gaussian", padding_mode="replicate")[0]
    restored = steps[1].inverse(steps[2].inverse(MetaTensor(logits).copy_meta_from(resampled)))
    expected = restored.argmax(0).numpy()
    assert len(np.unique(expected)) > 2
    assert np.mean(streamed_mask(scan, network, settings) == expected) >= 0.9995


def test_a_scan_with_nothing_above_the_value_is_kept_whole(tmp_path):
    _, scan = cached(nib.Nifti1Image(blobs((9, 8, 7)), affine_for()), tmp_path)
    assert ModelInput.of(scan, make_model(tmp_path, spacing=1, crop_above=9000).configured).grid.shape == (9, 8, 7)


def test_a_spacing_within_the_tolerance_is_kept():
    settings = ModelSettings(spacing=(1, 1, 2), spacing_tolerance=0.25)
    assert oriented_scan(Geometry((9, 9, 9), affine_for("RAS", (0.75, 1.3, 2.5))), settings)[1] == (0.75, 1, 2.5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", range(3))
def test_training_patches_show_the_labels_where_the_image_has_them(tmp_path, kind, axis):
    """The image and the label both count the voxels along one axis, so they may differ by half a voxel at most."""
    random = np.random.default_rng(axis)
    counts = bordered(np.indices((36, 34, 32), np.uint8)[axis] + 1)
    affine = affine_for(random.choice(ORIENTATIONS), (0.9, 1.3, 1.1))
    files = [save_nifti(tmp_path / f"{n}.nii", counts * n, affine) for n in (np.float32(1000), np.uint8(1))]
    given = {"roi_size": 8, "labels": [f"l{n}" for n in range(36)]}
    settings = make_model(tmp_path, **given | KINDS[kind] | {"intensity": "none", "crop_margin": 0}).configured
    case = cache_case(Case("one", *files), settings)

    image, classes = read_patch(case, whole(case.image.grid.shape))
    # A zoom blurs the border of zeros into the outermost voxels, and the spline rings there.
    inner = (0, *(slice(size // 3, -(size // 3)) for size in image.shape[1:]))
    apart = image[inner] / 1000 - classes[inner]
    assert apart.abs().max() < 0.56
    assert apart.mean().abs() < 0.2

    grid, (*_, voxel) = case.image.grid, PatchSampler([case], settings.roi_size).labelled_voxel(random)
    anchor = np.clip((voxel - grid.origin) / grid.steps, 0, np.array(grid.shape) - 1)
    on_scan = [np.interp(at, range(len(along)), along) for at, along in zip(anchor, grid.model_to_scan, strict=True)]
    assert (np.abs(on_scan - voxel) <= np.maximum(grid.steps / 2, 0.5)).all()

    middle = tuple(range(size // 2 - 1, size // 2 + 1) for size in grid.shape)
    image, classes = read_warped(case, middle, draw_warp(settings.roi_size, case.image.spacing_mm, random))
    assert (image / 1000 - classes).abs().max() < 0.56 + grid.steps.max() / 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_patchs_affine_says_where_it_lies_in_the_scan(tmp_path, kind):
    affine = affine_for("PIL", (0.9, 1.3, 1.1))
    voxels = bordered(np.tensordot([100, 230, 370], np.indices((22, 20, 18)), 1) + 1).astype(np.float32)
    loader = lowmem.LoadCachedPatch()
    loader.settings = make_model(tmp_path, **KINDS[kind] | {"intensity": "none", "roi_size": 12}).configured
    patch = loader(save_nifti(tmp_path / "scan.nii", voxels, affine))
    middle = np.linalg.solve(affine, patch.affine.numpy() @ [6, 6, 6, 1])[:3]
    # Along a coarse axis, a patch takes the nearest slice.
    tolerance = 190 if kind == "coarse" else 5
    assert abs(patch[0, 6, 6, 6] - ndimage.map_coordinates(voxels, middle[:, None], order=1)[0]) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resized", "zoomed and resized", "2D"])
def test_options_and_a_gpu_give_the_mask_that_they_should(tmp_path, gpu, kind):
    path = save_nifti(tmp_path / "scan.nii", bordered(blobs((18, 16, 9))), affine_for("LPS", (1.1, 0.9, 2)))
    publish_random_weights(make_model(tmp_path, **KINDS[kind]))

    def run(roi=None, **more):
        with counting(gpu) as counter:
            result = lowmem.segment(path, make_model(tmp_path, **KINDS[kind] | more), "mask.nii", roi=roi)
        assert counter.peak_bytes <= result.memory["planned"]["gpu_bytes"]
        return read_with_itk(result.path)[0]

    mask = run()
    assert len(np.unique(mask)) > 2
    assert np.mean(run(device="cuda", all_in_gpu=True, cache_dir=tmp_path / "cold") == mask) >= 0.9999

    expected = np.zeros_like(mask)
    expected[1:20, 9:14, 6:14] = mask[1:20, 9:14, 6:14]
    np.testing.assert_array_equal(run([1, 20, 9, 14, 6, 14]), expected)
    assert np.mean(run([1, 20, 9, 14, 6, 14], speed="fast") == expected) > 0.97

    largest = run(largest_cc=True)
    for number in range(1, 4):
        sizes = np.bincount(ndimage.label(mask == number, np.ones((3, 3, 3)))[0].ravel())[1:]
        assert np.sum(largest == number) == np.sum((largest == number) & (mask == number)) == sizes.max(initial=0)


@pytest.mark.slow
def test_the_uncertainty_of_flat_patches_counts_every_slice(tmp_path):
    path, scores = save_nifti(tmp_path / "scan.nii", blobs((16, 16, 5)) | 1), []
    network = TINY_NETWORK | {"blocks_down": [2], "blocks_up": []}
    given = NNUNET | {"spacing": 1, "roi_size": "1,16,16", "network": network}
    for resampling in ("nnunet", "none"):
        publish_random_weights(model := make_model(tmp_path, resampling, **given | {"resampling": resampling}))
        scores.append(uncertainty(path, model, 4))
    assert scores[0] == pytest.approx(scores[1], rel=0.01)
    assert scores[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "plans",
    [
        Plans((3, 3, 3), (40, 48, 48), ["masked"]),
        Plans((0.4, 0.4, 0.4), (96, 96, 96), ["zscore"]),
        Plans((0.5, 0.5), (256, 256)),
        Plans((1.2, 1.2, 1.2), (64, 64, 64), is_cascade=True),
        Plans((2.2, 2.2, 2.2), (64, 64, 64), reorients=True, more={"zoom": 2.2}),
    ],
)
def test_reading_takes_no_more_than_is_planned(tmp_path, monkeypatch, plans):
    """NumPy's peak and torch's are added, though they need not come together."""
    monkeypatch.setattr(cubic, "_VOXELS_PER_READ", 2**20)
    voxels = np.random.default_rng(0).integers(0, 4, (150, 150, 130), np.uint8)
    _, scan = cached(nib.Nifti1Image(voxels * np.float32(30), affine_for()), tmp_path)
    previous = plans.is_cascade and cached(nib.Nifti1Image(voxels, affine_for()), tmp_path, "previous.nii")[1]
    settings = plans.settings(tmp_path)
    tracemalloc.start()
    try:
        with LiveBytes("cpu") as tensors:
            window = ModelInput.of(scan, settings, previous=previous or None).read(whole(settings.roi_size))
        peak = tracemalloc.get_traced_memory()[1] + tensors.counter.peak_bytes
    finally:
        tracemalloc.stop()
    steps = np.array(oriented_scan(scan.file, settings)[1])
    planned = max(read_bytes(steps, settings.roi_size, settings) + window.nbytes, read_bytes(steps, settings=settings))
    assert peak <= planned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resampling": "nnunet", "clicks": "labels"}, "resampling=nnunet cannot also have 'clicks'"),
        ({"resampling": "nnunet", "resize": True}, "resampling=nnunet cannot also have 'resize'"),
        ({"crop_above": 0, "clicks": "object"}, "'crop_above' cannot also have 'clicks'"),
        ({"resampling": "nnunet", "zoom": 1, "cascade_channels": 2}, "'zoom' cannot also have 'cascade_channels'"),
        ({"zoom": 1}, "'zoom' needs resampling=nnunet"),
        ({"intensity": "none;zscore,masked"}, "'masked' needs resampling=nnunet"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(settings, message):
    with pytest.raises(lowmem.LowmemError, match=message):
        check_preprocessing(ModelSettings(**settings))


def test_a_cascades_second_stage_is_refused_without_the_first(tmp_path):
    _, scan = cached(nib.Nifti1Image(blobs((9, 8, 7)), affine_for()), tmp_path)
    with pytest.raises(lowmem.LowmemError, match="cannot run without the first"):
        ModelInput.of(scan, Plans((1, 1, 1), is_cascade=True).settings(tmp_path)).read(whole((4, 4, 4)))


def test_a_zoom_past_the_limits_is_refused_from_the_header(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, **NNUNET, spacing=1, zoom=1e-4))
    with pytest.raises(lowmem.LowmemError, match="past the limit"):
        lowmem.segment(scan, model, "mask.nii")
