"""Slices from the cache equal those of the whole volume, and their markers name the patient's true sides."""

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.review import slices
from lowmem.review.scan import ShownScan
from lowmem.review.slices import PLANES, Plane
from sample_data.cohort_images import study_tags, write_pet
from sample_data.dicom import write_series
from tests.support import balls
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, random_affine, save_nifti

WORLD = {"R": (0, 1), "L": (0, -1), "A": (1, 1), "P": (1, -1), "S": (2, 1), "I": (2, -1)}


def shown(path):
    return ShownScan.open(path, Cache())


def whole_volume_slices(path, plane):
    voxels = np.asanyarray(nib.as_closest_canonical(nib.load(path)).dataobj)
    return np.moveaxis(voxels, ("sagittal", "coronal", "axial").index(plane), 0)[:, ::-1, ::-1].swapaxes(1, 2)


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(["u1", ">i2", "f8", "i4"])))
def test_each_slice_is_that_of_the_whole_volume(tmp_path, monkeypatch, seed, dtype):
    monkeypatch.setattr(slices, "_TILE", 8)
    random = np.random.default_rng(seed)
    voxels = random.integers(0, 200, random.integers(1, 20, 3)).astype(dtype)
    scan = shown(path := save_nifti(tmp_path / "scan.nii", voxels, random_affine(random)))
    for name in PLANES:
        expected, plane = whole_volume_slices(path, name), Plane(name, scan.entry.geometry)
        np.testing.assert_array_equal([plane.read(scan.entry, index) for index in range(len(expected))], expected)
    assert plane.read(scan.entry, 0).dtype.name == scan.description()["dtype"]


def test_a_very_long_side_has_every_few_voxels(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "_TILE", 8)
    monkeypatch.setattr(slices, "LONGEST_SIDE", 10)
    scan = shown(path := save_nifti(tmp_path / "scan.nii", blobs((11, 9, 29)), affine_for("LPS")))
    plane = Plane("coronal", scan.entry.geometry)
    assert plane.steps == (3, 2)
    np.testing.assert_array_equal(plane.read(scan.entry, 4), whole_volume_slices(path, "coronal")[4, ::3, ::2])


@pytest.mark.parametrize("codes", ORIENTATIONS)
def test_each_marker_is_on_the_side_of_the_patient_that_it_names(tmp_path, codes):
    """The phantom's channels hold each voxel's position in the world."""
    affine = affine_for(codes, (1, 2, 3))
    positions = np.moveaxis(np.indices((3, 4, 5)), 0, -1) @ affine[:3, :3].T
    scan = shown(save_nifti(tmp_path / "scan.nii", positions.astype(np.int16), affine))
    described = scan.description()
    for name, plane in described["planes"].items():
        for edge, letter in plane["sides"].items():
            axis, sign = WORLD[letter]
            towards = sign * Plane(name, scan.entry.geometry).read(scan.entry, 1, channel=axis)
            at_edge = {"top": towards[0], "bottom": towards[-1], "left": towards[:, 0], "right": towards[:, -1]}[edge]
            assert (at_edge == towards.max()).all()
            assert towards.max() > towards.min()
    edges = {name: plane["sides"]["right"] + plane["sides"]["top"] for name, plane in described["planes"].items()}
    assert edges == {"axial": "LA", "coronal": "LS", "sagittal": "PS"}
    assert described["is_reversed"] == [letter in codes for letter in "LPI"]
    assert (described["notes"], described["has_orientation"]) == ([], True)


def test_an_oblique_scan_and_one_without_orientation_say_so(tmp_path):
    shape, affine = balls.centred(shape=(4, 4, 4), turn=Rotation.from_euler("x", 20, degrees=True).as_matrix())
    assert "oblique, by up to 20°" in shown(save_nifti(tmp_path / "oblique.nii", blobs(shape), affine)).notes()[0]
    nib.save(nib.Nifti1Image(blobs(shape), None), tmp_path / "blank.nii")
    described = shown(tmp_path / "blank.nii").description()
    assert not described["has_orientation"]
    assert "does not state its orientation" in described["notes"][0]


def test_ct_gets_the_hu_windows_and_mr_its_percentiles(tmp_path):
    voxels = np.arange(1000, dtype=np.int16).reshape(10, 10, 10)
    write_series(tmp_path / "series", voxels, affine_for())
    both = save_nifti(tmp_path / "both.nii", np.stack([voxels - 1000, voxels, 0 * voxels], axis=-1))
    (by_tag,), (ct, mr, blank) = (shown(path).description()["channels"] for path in (tmp_path / "series", both))
    for channel in (by_tag, ct):
        assert (channel["unit"], channel["windows"][0]) == ("HU", {"name": "Soft tissue", "low": -160, "high": 240})
    (window,) = mr["windows"]
    assert (mr["unit"], window["low"], window["high"]) == ("", pytest.approx(5, abs=10), pytest.approx(995, abs=10))
    assert blank["windows"][0]["low"] < blank["windows"][0]["high"]


def test_a_pet_is_shown_in_suv(tmp_path):
    suv = np.arange(48).reshape(4, 4, 3) / 4
    write_pet(tmp_path / "pet", study_tags("PHANTOM", "20240115", 70, "1.2.3"), suv, np.diag([-1, -1, 1, 1]))
    described = (scan := shown(tmp_path / "pet")).description()
    (channel,) = described["channels"]
    assert (channel["unit"], channel["windows"][1]) == ("SUV", {"name": "SUV 0 to 5", "low": 0, "high": 5})
    values = Plane("axial", scan.entry.geometry).read(scan.entry, 1) * described["slope"] + described["intercept"]
    np.testing.assert_allclose(values, suv[::-1, ::-1, 1].T, atol=0.01)


def test_a_series_that_has_gained_a_slice_is_another_scan(tmp_path):
    last = write_series(tmp_path / "series", blobs((4, 4, 5)), affine_for())[-1]
    moved = last.rename(tmp_path / last.name)
    scan = shown(tmp_path / "series")
    assert scan.is_still(tmp_path / "series")
    moved.rename(last)
    assert not scan.is_still(tmp_path / "series")


def test_slices_outlast_the_eviction_of_their_scan(scan):
    opened = shown(scan)
    Cache().clear()
    found = Plane("axial", opened.entry.geometry).read(opened.entry, 3)
    np.testing.assert_array_equal(found, whole_volume_slices(scan, "axial")[3])


@pytest.mark.parametrize(
    ("plane", "index", "channel", "message"),
    [("axial", 21, 0, "0 to 20"), ("axial", -1, 0, "0 to 20"), ("axial", 0, 1, "no channel"), ("up", 0, 0, "sagittal")],
)
def test_a_slice_that_is_not_there_is_refused(scan, plane, index, channel, message):
    entry = shown(scan).entry
    with pytest.raises(LowmemError, match=message):
        Plane(plane, entry.geometry).read(entry, index, channel)
