"""The instruments: a wrong one would put wrong figures in the manual."""

import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from benchmarks.__main__ import cell
from benchmarks.apps import Measurement
from benchmarks.comparison import equal_share, of_length
from lowmem.memory.peak import TreeMemory, tree_bytes
from lowmem.utils.units import MIB


def test_memory_sampled_often_follows_a_child_as_a_full_walk_does():
    code = "print(flush=True); input(); held = b'x' * 2**27; print(flush=True); input()"
    sample = TreeMemory(os.getpid())
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        before = sample()
        child.stdin.write(b"\n")
        child.stdin.flush()
        child.stdout.readline()
        after, walked = sample(), tree_bytes(os.getpid())
        child.kill()
    assert after - before == pytest.approx(128 * MIB, abs=32 * MIB)
    assert after == pytest.approx(walked, abs=64 * MIB)


def saved(voxels, path):
    nib.save(nib.Nifti1Image(voxels, np.diag([1.0, 2, 3, 1])), path)
    return path


@pytest.mark.parametrize("slices", [3, 40])
def test_a_scan_of_another_length_repeats_the_slices(tmp_path, slices):
    voxels = np.arange(2 * 3 * 7, dtype=np.int16).reshape(2, 3, 7)
    made = nib.load(of_length(saved(voxels, tmp_path / "scan.nii.gz"), slices, tmp_path))
    assert np.array_equal(made.dataobj, np.tile(voxels, 6)[..., :slices])
    assert made.header.get_zooms() == (1, 2, 3)


def test_a_peer_is_shown_against_ours_or_as_ended(tmp_path):
    mask = np.zeros((2, 2, 2), np.uint8)
    ours = Measurement(0.5, 10, False, saved(mask, tmp_path / "ours.nii.gz"))
    mask[0, 0] = 1
    stock = Measurement(7, 65, False, saved(mask, tmp_path / "stock.nii.gz"))
    assert equal_share(ours.result, stock.result) == 0.75
    assert cell("Stock app", stock, ours) == "7.00 GiB, 65.0 s (14.0×, 6.5×); 75.0000% equal"
    assert cell("Stock app", Measurement(17, 30, True, None), ours) == "ended at the cap"
