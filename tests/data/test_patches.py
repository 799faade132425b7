"""Training patches show every class, line up with their labels, and depend on the seed alone."""

import itertools
from collections import Counter
from contextlib import closing

import nibabel as nib
import numpy as np
import pytest
import torch

import lowmem
from lowmem.data.batches import batches
from lowmem.data.cached_cases import cache_case, cache_cases
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler, read_patch
from tests.support.helpers import (
    affine_for,
    blobs,
    make_model,
    quick_model,
    save_nifti,
)


@pytest.mark.slow
def test_single_patches_show_a_one_voxel_class_as_often_as_a_large_one(tmp_path):
    values = np.zeros((90, 80, 70), np.uint8)
    values[:30, :30], values[85, 70, 3] = 1, 2
    affine = affine_for("LPI", (1, 2, 1))
    files = save_nifti(tmp_path / "s.nii", blobs(values.shape), affine), save_nifti(tmp_path / "l.nii", values, affine)
    case = cache_case(Case("one", *files), make_model(tmp_path, spacing=0.9).configured)
    sampler, random = PatchSampler([case], (8, 8, 8)), np.random.default_rng(0)
    shown = Counter(int(read_patch(*sampler.choose(random))[1].max()) for _ in range(300))
    assert min(shown[1], shown[2]) > 75
    assert shown[0] > 50


@pytest.mark.parametrize("label_codes", ["RAS", "PIL"])
def test_image_and_label_patches_line_up_in_a_scan_thinner_than_the_patch(tmp_path, label_codes):
    voxels = blobs((30, 24, 5))
    scan = save_nifti(tmp_path / "s.nii", voxels, affine_for("LPS"))
    label = nib.Nifti1Image((voxels > 20).astype(np.uint8), affine_for("LPS"))
    turn = nib.orientations.ornt_transform(nib.io_orientation(label.affine), nib.orientations.axcodes2ornt(label_codes))
    nib.save(label.as_reoriented(turn), tmp_path / "l.nii")
    case = cache_case(
        Case("one", scan, tmp_path / "l.nii"), make_model(tmp_path, spacing=1, intensity="none").configured
    )
    sampler, random = PatchSampler([case], (16, 16, 16)), np.random.default_rng(0)
    for _ in range(10):
        image, classes = read_patch(*sampler.choose(random))
        assert image.shape == (1, 16, 16, 16)
        assert torch.equal(image > 20, classes == 1)


@pytest.mark.slow
def test_the_seed_decides_the_batches_and_the_workers_do_not(tmp_path, studies):
    def first_images(**given):
        settings = quick_model(tmp_path, batch_size=2, **given).configured
        stream = batches(cache_cases(lowmem.find_cases(studies), settings)[0], settings)
        with closing(stream):
            return torch.cat([batch.images for batch in itertools.islice(stream, 5)])

    assert torch.equal(first_images(workers=0), first_images(workers=3))
    assert not torch.equal(first_images(seed=0), first_images(seed=1))
