"""An imported nnU-Net model gives the mask of nnU-Net's own predictor."""

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import lowmem
from tests.support.helpers import affine_for, blobs, save_nifti
from tests.support.nnunet import LABELS, nnunet_mask, write_results

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Detected old", "ignore:Network class", "ignore:.*torch.jit"),
]

BATCH_NORM = "nnUNetTrainerBN"  # An instance norm would hide a wrong scale of the intensities.
UNEVEN = {"spacing": (2.1, 1.3, 1.6), "patch": (12, 16, 20)}
REGIONS = {"background": 0, "kidney": [1, 2, 3], "mass": [2, 3], "tumour": 2}


def make_scan(kind="plain", name="scan", seed=0):
    shape, spacing, codes = {
        "anisotropic": ((34, 30, 8), (0.9, 0.8, 5.0), "LPS"),
        "transposed": ((22, 30, 26), (1.8, 1.0, 1.2), "IRP"),
        "small": ((12, 13, 9), (1.4, 1.2, 1.9), "LAS"),
    }.get(kind, ((30, 26, 21), (1.1, 0.9, 2.0), "LPS"))
    voxels, affine = blobs(shape, seed), affine_for(codes, spacing)
    if kind == "oblique":
        affine[:3, :3] = Rotation.from_rotvec([0.3, -0.2, 0.25]).as_matrix() @ affine[:3, :3]
    if kind == "zero-bordered":
        offsets = np.indices(shape) - np.reshape([16, 11, 10], (3, 1, 1, 1))
        voxels[(offsets**2).sum(0) > 100] = 0
        voxels[14:18, 9:13, 9:12] = 0  # a hole, which counts as inside
    return save_nifti(f"{name}.nii.gz", voxels, affine)


def results(folder, **options):
    # With smaller logits, the rounding of nnU-Net's sums in fp16 would decide a share of these small masks.
    return write_results(folder, **UNEVEN | {"logit_size": 300} | options)


def our_mask(folder, scan, **settings):
    model = lowmem.load_model(folder, {"device": "cpu", "mirroring": False} | settings)
    return np.array(nib.load(lowmem.segment(scan, model, "mask.nii.gz", declared_values=True).path).dataobj)


def assert_same_mask(ours, theirs):
    assert (np.bincount(theirs.ravel()) > 0.01 * theirs.size).sum() >= 3
    assert np.mean(ours == theirs) >= 0.999
    assert all(np.mean(np.roll(ours, 1, axis) == theirs) < 0.98 for axis in range(3))


@pytest.mark.parametrize("kind", ["oblique", "anisotropic", "zero-bordered", "transposed", "small"])
@pytest.mark.parametrize(
    "options",
    [
        {"transpose": (1, 2, 0)},
        {"configuration": "2d", "spacing": (1.3, 1.1), "patch": (16, 20), "channels": ["T2"], "masked": True},
    ],
    ids=["3d", "2d"],
)
def test_awkward_scans(tmp_path, kind, options):
    folder, scan = results(tmp_path, **options), make_scan(kind)
    assert_same_mask(our_mask(folder, scan), nnunet_mask(folder, scan))


@pytest.mark.parametrize(
    "options",
    [
        {"residual": True, "reader": "NibabelIO"},
        {"old_plans": True, "reader": "NibabelIOWithReorient", "transpose": (2, 0, 1)},
        {"old_plans": True, "residual": True, "reader": "SimpleITKIOWithReorient", "transpose": (1, 0, 2)},
        {"configuration": "2d", "residual": True, "spacing": (1.3, 1.1), "patch": (16, 20), "transpose": (2, 0, 1)},
        {"configuration": "3d_lowres", "spacing": (6, 1.7, 1.7), "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]]},
        {"labels": {"background": 0, "kidney": 3, "liver": 1, "spleen": 2, "ignore": 4}},
        {"labels": [f"bone {number}" for number in range(12)]},  # so many that the head follows the blending
        {"labels": REGIONS, "regions_class_order": (1, 2, 3)},
        {"labels": REGIONS | {"ignore": 4}, "regions_class_order": (1, 3, 2)},
    ],
    ids=str,
)
def test_networks_readers_and_labels(tmp_path, options):
    folder, scan = results(tmp_path, **options), make_scan("transposed")
    assert_same_mask(our_mask(folder, scan), nnunet_mask(folder, scan))


@pytest.mark.parametrize("masked", [False, True])
def test_each_channel_has_its_own_normalisation(tmp_path, masked):
    schemes = [f"{name}Normalization" for name in ("CT", "ZScore", "RescaleTo01", "No", "RGBTo01")]
    folder = results(tmp_path, trainer=BATCH_NORM, channels="abcde", normalization=schemes, masked=masked)
    scans = [make_scan("zero-bordered", f"case_{number:04}", number) for number in range(5)]
    for scan, change in {
        scans[3]: lambda values: values / 40,
        scans[4]: lambda values: (2 * values).clip(0, 255),
    }.items():
        image = nib.load(scan)
        save_nifti(scan, change(image.get_fdata()).astype(np.float32), image.affine)
    assert_same_mask(our_mask(folder, "case.nii.gz"), nnunet_mask(folder, scans))


@pytest.mark.parametrize(
    "options",
    [{"mirror_axes": (0, 2)}, {"mirror_axes": (1,), "configuration": "2d", "spacing": (1.3, 1.1), "patch": (16, 20)}],
    ids=["3d", "2d"],
)
def test_by_default_five_folds_are_mirrored(tmp_path, options):
    folder, scan = results(tmp_path, folds=(0, 1, 2, 3, 4, "all"), **options), make_scan("small")
    lowmem.segment(scan, lowmem.load_model(folder, {"device": "cpu"}), "default.nii.gz")
    default = np.array(nib.load("default.nii.gz").dataobj)
    assert_same_mask(default, nnunet_mask(folder, scan, range(5), mirroring=True))
    assert_same_mask(chosen := our_mask(folder, scan, folds="3,all"), nnunet_mask(folder, scan, (3, "all")))
    assert np.mean(default == chosen) < 0.98
    assert np.mean(default == our_mask(folder, scan)) < 0.995


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("zero-bordered", {"labels": LABELS}),
        ("anisotropic", {"labels": REGIONS, "regions_class_order": (1, 2, 3), "transpose": (1, 2, 0)}),
    ],
)
def test_the_cascade(tmp_path, kind, options):
    first = results(tmp_path, configuration="3d_lowres", spacing=(2.6, 2.1, 2.2), seed=1, **options)
    second = results(tmp_path, configuration="3d_cascade_fullres", previous_stage="3d_lowres", **options)
    scan = make_scan(kind)
    previous = nnunet_mask(first, scan)
    expected = nnunet_mask(second, scan, previous=previous)
    assert_same_mask(our_mask(second.parent, scan), expected)
    assert np.mean(expected == nnunet_mask(second, scan, previous=0 * previous)) < 0.95
