import nibabel as nib
import numpy as np
import pytest

from lowmem.selftest.phantom import NOISE_HU, ORGANS
from sample_data.phantom import write_studies


def test_a_phantom_has_every_organ_on_its_side_with_its_density(tmp_path):
    write_studies(tmp_path, 1, 0, (64, 56, 40), (4, 4, 6))
    scan, label = nib.load(tmp_path / "phantom_000.nii.gz"), nib.load(tmp_path / "labels/final/phantom_000.nii.gz")
    assert (nib.aff2axcodes(scan.affine), scan.header.get_zooms()) == (("L", "P", "S"), (4, 4, 6))
    for value, organ in enumerate(ORGANS, start=1):
        inside = label.get_fdata() == value
        assert scan.get_fdata()[inside].mean() == pytest.approx(organ.hounsfield, abs=12)
        assert scan.get_fdata()[inside].std() == pytest.approx(NOISE_HU, abs=3)
        to_the_right = nib.affines.apply_affine(label.affine, np.argwhere(inside).mean(axis=0))[0] > 0
        assert organ.name.rpartition("_")[2] != ("left" if to_the_right else "right")


def test_writing_again_leaves_edited_labels_alone(tmp_path):
    write_studies(tmp_path, 1, 1, (8, 8, 8))
    label = tmp_path / "labels/final/phantom_000.nii.gz"
    label.write_bytes(b"edited")
    (tmp_path / "phantom_000.nii.gz").unlink()
    write_studies(tmp_path, 1, 1, (8, 8, 8))
    assert label.read_bytes() == b"edited"
