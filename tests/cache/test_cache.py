"""A file is cached once by its content, and any region of the entry equals the file."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest

from lowmem import LowmemError
from lowmem.cache import keys, store
from lowmem.cache.entry import Entry, voxels_name
from lowmem.cache.foreground import POINTS_PER_VALUE
from lowmem.cache.store import Cache
from lowmem.preprocessing.model_input import ModelInput
from lowmem.volumes.geometry import slices
from lowmem.volumes.volume import Volume
from tests.cache.helpers import read_whole
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, make_model, save_nifti


@pytest.fixture
def decoded(monkeypatch):
    """Record the names of the files whose voxels are read, in order."""
    names, read_slabs = [], Volume.read_slabs
    monkeypatch.setattr(Volume, "read_slabs", lambda self, n: names.append(self.path.name) or read_slabs(self, n))
    return names


@pytest.mark.parametrize("codes", ORIENTATIONS[::5])
def test_regions_equal_the_file_in_ras_order(tmp_path, codes):
    path = save_nifti(tmp_path / "scan.nii.gz", blobs((131, 9, 70)), affine_for(codes))
    expected, entry = np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj), Cache(tmp_path).scan(path)
    np.testing.assert_array_equal(read_whole(entry), expected)
    random = np.random.default_rng(0)
    for _ in range(10):
        box = tuple(range(*sorted(random.choice(size + 1, 2, replace=False))) for size in expected.shape)
        np.testing.assert_array_equal(entry.read(box), expected[slices(box)])


def test_a_scan_is_decoded_once_whatever_its_name_the_model_or_the_process(tmp_path, scan, decoded):
    first = Cache(tmp_path / "cache").scan(scan)
    for spacing in (1, 2):
        ModelInput.of(first, make_model(tmp_path, spacing=spacing).configured)
    second = Cache(tmp_path / "cache").scan(shutil.copy(scan, tmp_path / "copy.nii.gz"))
    assert second.folder == first.folder
    assert decoded == ["scan.nii.gz"]


def test_intensity_numbers_are_kept_for_each_spacing_and_recipe(tmp_path, scan, monkeypatch):
    entry = Cache(tmp_path).scan(scan)
    variants = [{}, {"spacing": 3}, {"intensity": "zscore"}]
    first = [ModelInput.of(entry, make_model(tmp_path, **given).configured).intensities for given in variants]
    monkeypatch.setattr(Entry, "read", None)
    assert [ModelInput.of(entry, make_model(tmp_path, **given).configured).intensities for given in variants] == first
    assert len(set(first)) == 3


@pytest.mark.parametrize("settled_seconds", [-1, 2])
def test_a_label_overwritten_with_the_same_size_and_time_is_the_only_thing_redone(
    tmp_path, scan, decoded, monkeypatch, settled_seconds
):
    monkeypatch.setattr(keys, "_SETTLED_SECONDS", settled_seconds)
    cache, label = Cache(tmp_path), save_nifti(tmp_path / "label.nii", np.full((4, 4, 4), 1, np.uint8))
    cache.scan(scan)
    assert cache.label(label).voxel_counts == {1: 64}
    before = label.stat()
    save_nifti(label, np.full((4, 4, 4), 2, np.uint8))
    os.utime(label, ns=(before.st_atime_ns, before.st_mtime_ns))
    cache.scan(scan)
    assert cache.label(label).voxel_counts == {2: 64}
    assert decoded == ["scan.nii.gz", "label.nii", "label.nii"]


def test_a_label_replaced_while_it_is_read_is_not_stored_under_the_old_key(tmp_path, monkeypatch):
    label = save_nifti(tmp_path / "label.nii.gz", np.full((4, 4, 4), 1, np.uint8))
    original, fill = shutil.copy(label, tmp_path / "original.nii.gz"), store.fill_label
    resubmissions = [np.full((4, 4, 4), 2, np.uint8)]

    def fill_during_submit(volume, folder):
        if resubmissions:
            save_nifti(label, resubmissions.pop())
        fill(volume, folder)

    monkeypatch.setattr(store, "fill_label", fill_during_submit)
    assert Cache(tmp_path).label(label).voxel_counts == {2: 64}
    assert Cache(tmp_path).label(original).voxel_counts == {1: 64}


def test_callers_at_once_share_one_fill(tmp_path, scan, decoded):
    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: Cache(tmp_path).scan(scan), range(4), timeout=120))
    assert len({entry.folder for entry in entries}) == 1
    assert decoded == ["scan.nii.gz"]


def test_a_cut_entry_and_a_killed_fill_are_made_anew(tmp_path, scan):
    cache = Cache(tmp_path)
    entry = cache.scan(scan)
    expected = read_whole(entry)
    shutil.copytree(entry.folder, entry.folder.with_suffix(".partial"))
    os.truncate(entry.folder / voxels_name(), 500)
    assert cache.entries() == []
    np.testing.assert_array_equal(read_whole(cache.scan(scan)), expected)
    assert list(cache.root.glob("*.partial")) == []


def test_a_damaged_scan_leaves_no_entry(tmp_path):
    path = save_nifti(tmp_path / "scan.nii", blobs((8, 8, 80)))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(LowmemError, match="damaged"):
        Cache(tmp_path).scan(path)
    assert list(Cache(tmp_path).root.glob("scan-*")) == []


def test_clear_deletes_only_the_cache(tmp_path, scan):
    (tmp_path / "scan-notes").mkdir()
    cache = Cache(tmp_path)
    cache.scan(scan)
    cache.clear()
    assert cache.entries() == []
    assert scan.exists()
    assert (tmp_path / "scan-notes").exists()


def test_the_foreground_index_counts_every_value_and_samples_it_evenly(tmp_path):
    values = np.zeros((140, 20, 100), np.uint16)
    values[:, 5:15] = 300
    values[139, 0, 99] = 2
    entry = Cache(tmp_path).label(save_nifti(tmp_path / "label.nii.gz", values))
    assert entry.voxel_counts == {300: 140_000, 2: 1}
    assert entry.points(2).tolist() == [[139, 0, 99]]
    points = entry.points(300)
    assert len(np.unique(points, axis=0)) == POINTS_PER_VALUE
    assert (values[tuple(points.T)] == 300).all()
    np.testing.assert_allclose(points.mean(axis=0), [69.5, 9.5, 49.5], atol=4)


def test_label_values_are_rounded_if_nearly_whole_and_refused_if_not(tmp_path):
    nearly = save_nifti(tmp_path / "nearly.nii", np.full((2, 2, 2), 0.9882, np.float32))
    assert Cache(tmp_path).label(nearly).voxel_counts == {1: 8}
    for value in (0.5, -1000, np.nan):
        with pytest.raises(LowmemError, match=r"bad\.nii holds the value"):
            Cache(tmp_path).label(save_nifti(tmp_path / "bad.nii", np.full((2, 2, 2), value, np.float32)))


def test_non_finite_voxels_are_zero_and_reported(tmp_path):
    path = save_nifti(tmp_path / "scan.nii", np.array([[[1.5, np.nan, np.inf]]]))
    for _ in ("cold", "warm"):
        entry = Cache(tmp_path).scan(path)
        assert read_whole(entry).tolist() == [[[1.5, 0, 0]]]
        assert "2 NaN or infinite" in entry.notes[0]


def test_a_signature_keeps_the_form_that_is_stored_on_disk(tmp_path, scan):
    status = scan.stat()
    stored = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino} missing"
    assert keys.file_signature(scan, tmp_path / "absent") == keys.digest(stored)
