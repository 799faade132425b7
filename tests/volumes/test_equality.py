"""Two files are the same scan if they have equal values at equal places."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from lowmem.volumes.equality import is_same_scan
from lowmem.volumes.files import open_volume
from sample_data.dicom import write_series
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, random_affine, save_nifti

VOXELS, AFFINE = blobs((11, 9, 7)), affine_for("LPS", (0.7031251, 0.7031251, 2.5), (-181.37, 170.11, -1033.3))


def same(first, second):
    answers = {is_same_scan(open_volume(a), open_volume(b)) for a, b in ((first, second), (second, first))}
    assert len(answers) == 1
    return answers.pop()


def through_itk(source, target):
    sitk.WriteImage(sitk.ReadImage(str(source)), str(target))
    return target


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_scaled_scan_is_what_itk_saves_of_it(tmp_path, extension):
    image = nib.Nifti1Image(VOXELS, random_affine(np.random.default_rng(0)))
    image.header.set_slope_inter(0.123456, -1024.3)
    nib.save(image, scan := tmp_path / "scan.nii.gz")
    assert open_volume(scan).slope != 1
    assert same(scan, through_itk(scan, tmp_path / f"copy{extension}"))
    assert not same(scan, save_nifti(tmp_path / "unscaled.nii", VOXELS, image.affine))


def test_what_is_not_finite_may_become_zero(tmp_path):
    scan = save_nifti(tmp_path / "scan.nii", np.where(VOXELS > 40, np.nan, VOXELS).astype(np.float32), AFFINE)
    assert same(scan, through_itk(scan, tmp_path / "copy.nrrd"))
    assert not same(scan, save_nifti(tmp_path / "other.nii", VOXELS, AFFINE))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [(), (2,)])
def test_in_any_order_of_axes_one_voxel_makes_another_scan(tmp_path, monkeypatch, channels):
    monkeypatch.setattr("lowmem.volumes.equality._SLAB_BYTES", 600)
    random, voxels = np.random.default_rng(1), blobs((*VOXELS.shape, *channels))
    scan = save_nifti(tmp_path / "scan.nii", voxels, AFFINE)
    for codes in ORIENTATIONS:
        turn = nib.orientations.ornt_transform(nib.io_orientation(AFFINE), nib.orientations.axcodes2ornt(codes))
        image = nib.load(scan).as_reoriented(turn)
        turned = np.array(image.dataobj, random.choice(["i2", "i4", "f4", "f8"]))
        assert same(scan, save_nifti(tmp_path / f"{codes}.nii", turned, image.affine))
        turned[tuple(random.integers(turned.shape))] += 1
        assert not same(scan, save_nifti(tmp_path / f"{codes}-edited.nii", turned, image.affine))


def test_another_place_spacing_or_side_makes_another_scan(tmp_path):
    scan = save_nifti(tmp_path / "scan.nii", VOXELS, AFFINE)
    for number, change in enumerate([np.diag([1, 1, 1.05, 1]), np.diag([-1, 1, 1, 1]), np.eye(4) + np.eye(4, k=3) / 2]):
        assert not same(scan, save_nifti(tmp_path / f"{number}.nii", VOXELS, AFFINE @ change))
    assert not same(scan, save_nifti(tmp_path / "short.nii", VOXELS[..., :-1], AFFINE))


@pytest.mark.parametrize("tilt", [0, 0.3])
def test_a_series_is_what_itk_saves_of_it(tmp_path, tilt):
    affine = AFFINE.copy()
    affine[1, 2] = tilt
    slices = write_series(tmp_path / "series", VOXELS, affine)
    sitk.WriteImage(sitk.ReadImage([str(file) for file in slices]), str(tmp_path / "copy.nii.gz"))
    assert same(tmp_path / "series", tmp_path / "copy.nii.gz")
