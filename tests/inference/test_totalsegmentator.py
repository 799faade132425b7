"""TotalSegmentator's tasks give the masks of its own code, on the same seeded weights."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lowmem
from benchmarks.common import read_voxels
from benchmarks.totalsegmentator_runs import at_home, totalsegmentator_mask
from benchmarks.totalsegmentator_weights import write_probes, write_task
from tests.support.helpers import affine_for, blobs, save_nifti
from tests.support.totalsegmentator import write_decisive

pytestmark = pytest.mark.slow


def both_masks(home, scan, name, settings=None, **arguments):
    with at_home(home):
        model = lowmem.load_model(name, {"device": "cpu", "cache_dir": home / "cache"} | (settings or {}))
        ours = read_voxels(lowmem.segment(scan, model, "ours.nii.gz", declared_values=True).path)
    return ours, totalsegmentator_mask(home, scan, **arguments)


def assert_agree(ours, theirs, least_labels):
    assert len(np.unique(theirs)) > least_labels
    assert np.mean(ours == theirs) >= 0.999
    # Agreement on the background is no merit, and the borders are many enough to show a shift by one voxel.
    assert np.mean((ours == theirs)[(ours > 0) | (theirs > 0)]) >= 0.99
    assert all(np.mean(np.roll(theirs, 1, axis) == theirs) < 0.997 for axis in range(3))


def write_scan(kind, voxel_mm):
    """Write a scan of about 30 voxels a side, whose voxels are about this large."""
    voxels, affine = blobs((34, 30, 26)), affine_for("LPS", voxel_mm * np.array([0.8, 0.9, 1.3]))
    if kind == "oblique":
        affine[:3, :3] = Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix() @ affine[:3, :3]
    elif kind == "anisotropic":
        voxels, affine = blobs((48, 44, 9)), affine_for("LAS", voxel_mm * np.array([0.55, 0.55, 3.1]))
    elif kind == "zero-bordered":
        voxels = np.pad(voxels, [(5, 2), (0, 7), (3, 4)])
    elif kind == "transposed":
        affine = affine_for("PIR", voxel_mm * np.array([0.8, 0.9, 1.3]))
    elif kind == "small":
        voxels = voxels[:14, :, :9]
    return save_nifti("scan.nii.gz", voxels, affine)


def test_five_parts_are_merged_as_it_merges_them(tmp_path):
    write_decisive(tmp_path, "totalsegmentator")
    ours, theirs = both_masks(tmp_path, write_scan("oblique", 1.5), "totalsegmentator")
    assert_agree(ours, theirs, 30)
    assert np.histogram(theirs, [1, 25, 51, 69, 92, 118])[0].min() > 200, "Each part shows."


@pytest.mark.parametrize(
    ("kind", "network"),
    [
        ("anisotropic", {}),
        ("zero-bordered", {}),
        ("transposed", {"transpose": (2, 0, 1), "patch": (16, 12, 20), "reader": "SimpleITKIO"}),
        ("small", {}),
    ],
)
def test_fast_agrees_on_awkward_scans(tmp_path, kind, network):
    write_decisive(tmp_path, "totalsegmentator_fast", **network)
    assert_agree(*both_masks(tmp_path, write_scan(kind, 3), "totalsegmentator_fast", fast=True), 8)


def test_close_calls_among_117_labels_differ_only_by_its_fp16_sums(tmp_path, monkeypatch):
    write_task(tmp_path, "totalsegmentator_fastest")
    monkeypatch.setattr(torch, "half", torch.float32)
    ours, theirs = both_masks(tmp_path, write_scan("oblique", 6), "totalsegmentator_fastest", fastest=True)
    assert_agree(ours, theirs, 60)
    assert np.mean(ours == theirs) >= 0.9999


def test_mr_agrees_on_a_scan_with_fractions(tmp_path):
    write_decisive(tmp_path, "totalsegmentator_mr")
    scan = save_nifti("scan.nii.gz", (blobs((30, 28, 14)) / 6).astype(np.float32), affine_for("LPS", (1.2, 1.3, 3)))
    assert_agree(*both_masks(tmp_path, scan, "totalsegmentator_mr", task="total_mr"), 15)


def scan_with_one_bright_organ(home, coarse, structure, dtype=np.int16):
    """Write a scan, and a coarse model that finds `structure` in a small part of it, and nothing elsewhere."""
    write_probes(home, coarse, {structure: 200}, 16)
    voxels = ndimage.zoom(blobs((24, 22, 20)).astype(float), 2, order=1).clip(max=60)
    voxels[19:27, 21:28, 8:15] += 400
    return save_nifti("scan.nii.gz", voxels.astype(dtype), affine_for("LPS", (2.1, 2.3, 2.6)))


def assert_cropped(mask):
    (box,) = ndimage.find_objects((mask > 0).astype(np.uint8))
    assert 0.02 < mask[box].size / mask.size < 0.5


def test_structures_are_its_roi_subset(tmp_path):
    structures = ["liver", "spleen", "pancreas", "trachea", "duodenum", "heart", "pulmonary_vein", "iliac_vena_left"]
    write_decisive(tmp_path, "totalsegmentator")
    scan = scan_with_one_bright_organ(tmp_path, "totalsegmentator_fastest", "liver")
    ours, theirs = both_masks(tmp_path, scan, "totalsegmentator", {"structures": structures}, roi_subset=structures)
    assert_agree(ours, theirs, 5)
    assert_cropped(ours)


def test_an_mr_task_is_cropped_by_the_mr_model_and_loses_its_fractions(tmp_path):
    write_task(tmp_path, "totalsegmentator_liver_segments_mr", patch=(16, 32, 32))
    scan = scan_with_one_bright_organ(tmp_path, "totalsegmentator_mr_fast", "liver", np.float32)
    ours, theirs = both_masks(tmp_path, scan, "totalsegmentator_liver_segments_mr", task="liver_segments_mr")
    assert_agree(ours, theirs, 6)
    assert_cropped(ours)


@pytest.mark.parametrize(
    ("task", "structure", "network"),
    [
        ("kidney_cysts", "colon", {"auxiliary": 2, "patch": (28, 28, 28)}),
        ("pleural_pericard_effusion", "lung_upper_lobe_left", {"folds": (0, 1), "spacing": (2.8, 2.0, 2.5)}),
    ],
    ids=["auxiliary labels", "all folds and no zoom"],
)
def test_a_cropping_task_agrees(tmp_path, task, structure, network):
    write_task(tmp_path, f"totalsegmentator_{task}", **network)
    scan = scan_with_one_bright_organ(tmp_path, "totalsegmentator_fastest", structure)
    ours, theirs = both_masks(tmp_path, scan, f"totalsegmentator_{task}", task=task)
    assert_agree(ours, theirs, 2)
    assert_cropped(ours)


def test_without_its_organ_a_scan_gets_an_empty_mask(tmp_path, caplog):
    write_task(tmp_path, "totalsegmentator_liver_vessels")
    scan = scan_with_one_bright_organ(tmp_path, "totalsegmentator_fastest", "brain")
    ours, theirs = both_masks(tmp_path, scan, "totalsegmentator_liver_vessels", task="liver_vessels")
    assert (ours.any(), theirs.any(), ours.shape) == (False, False, theirs.shape)
    assert "found no liver" in caplog.text


def test_the_teeth_are_found_by_a_model_that_is_cropped_in_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("totalsegmentator.python_api.convert_device_to_string", str)  # Its own fails on a CPU.
    voxels = blobs((36, 30, 26)).clip(max=60)
    voxels[8:24, 6:24, 4:20] += 250
    voxels[12:15, 10:14, 9:12] += 300
    scan = save_nifti("scan.nii.gz", voxels, affine_for("LPS", (1.1, 1.2, 1.3)))
    write_probes(tmp_path, "totalsegmentator_fastest", {"skull": 150}, 16)
    write_probes(tmp_path, "totalsegmentator_craniofacial_structures", {"head": 150, "teeth_upper": 450}, 48)
    write_decisive(tmp_path, "totalsegmentator_teeth", patch=(32, 32, 32), spacing=(0.8, 0.8, 0.8))
    ours, theirs = both_masks(tmp_path, scan, "totalsegmentator_teeth", task="teeth")
    assert_agree(ours, theirs, 4)
    assert_cropped(ours)
