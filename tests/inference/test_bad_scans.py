"""A damaged or absurd scan is refused by name and in little memory, and stops no training."""

import gzip
import os
import shutil

import nibabel as nib
import numpy as np
import psutil
import pytest

import lowmem
from lowmem import LowmemError
from lowmem.inference.scan_checks import check_scan
from lowmem.utils.units import GIB
from lowmem.volumes.files import open_volume
from tests.support.faults import limited, on_linux
from tests.support.helpers import blobs, make_model, publish_random_weights, quick_model, save_nifti


def header_only(path, shape, spacing=1.0, packed_bytes=100):
    header = nib.Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.uint8)
    header.set_sform(np.diag([spacing] * 3 + [1]), 1)
    header["pixdim"][1:4] = spacing
    content = header.binaryblock + bytes(4) + np.random.default_rng(0).bytes(packed_bytes)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    return path


def text_file(path, content):
    path.write_bytes(content)
    return path


def steep(path):
    image = nib.Nifti1Image(blobs((9, 9, 9)), np.eye(4))
    image.header.set_slope_inter(3e37, 0)
    nib.save(image, path)
    return path


NRRD = b"NRRD0004\ntype: float\ndimension: 3\nspacings: 1 1 1\nencoding: gzip\n"


BAD_FILES = {
    "empty.nii.gz": (lambda path: text_file(path, b""), "is empty"),
    "page.nii": (lambda path: text_file(path, b"<html>" * 99), "not a readable NIfTI"),
    "cut.nii": (lambda path: header_only(path, (1024, 1024, 5000)), "truncated"),
    "cut.nii.gz": (lambda path: header_only(path, (1024, 1024, 5000)), "truncated"),
    "cut later.nii.gz": (lambda path: header_only(path, (200, 200, 200), packed_bytes=10**6), "truncated"),
    "long.nii.gz": (lambda path: header_only(path, (2, 2, 2**40)), "limit of 65,536"),
    "wide.nii.gz": (lambda path: header_only(path, (30000, 30000, 2)), "limit of 33,554,432"),
    "large.nii.gz": (lambda path: header_only(path, (5000, 5000, 5000)), "limit of 68,719,476,736"),
    "movie.nii.gz": (lambda path: header_only(path, (4, 4, 4, 3000)), "limit of 256 channels"),
    "none.nii": (lambda path: header_only(path, (4, 0, 4)), "empty or damaged"),
    "two.nii": (lambda path: header_only(path, (3, 3, 3, 2)), "2 channel.* takes 1"),
    "metres.nii": (lambda path: header_only(path, (20, 20, 20), 1000, 8000), "model's spacing .* past the limit"),
    "many.nii": (lambda path: header_only(path, (20, 20, 20), 200, 8000), "patches, which is past the limit"),
    "dust.nii": (lambda path: header_only(path, (4, 4, 4), 0.001), "100 times finer"),
    "large.nrrd": (lambda path: text_file(path, NRRD + b"sizes: 99999999999 9 9\n\n"), "limit of 65,536"),
    "endless.nrrd": (lambda path: text_file(path, NRRD + b"#" * 2**23), "has no end"),
    "pointer.nrrd": (lambda path: text_file(path, NRRD + b"sizes: 1 1 1\ndata file: a\n\n"), "only a .nhdr file"),
    "alone.nhdr": (lambda path: text_file(path, NRRD + b"sizes: 1 1 1\ndata file: a\n\n"), "which is missing"),
    "endless.mha": (lambda path: text_file(path, b"a" * 2**23), "no ElementDataFile"),
    "steep.nii": (steep, "too large to compute with"),
    "nan.nii": (lambda path: save_nifti(path, np.full((3, 3, 3), np.nan)), "Every voxel"),
}


@pytest.mark.slow
@on_linux
def test_each_bad_scan_is_refused_by_name_in_little_memory_and_ends_no_training(tmp_path, studies):
    model = quick_model(tmp_path)
    publish_random_weights(model)
    lowmem.segment(studies / "phantom_000.nii.gz", model, "good.nii")
    label = studies / "labels" / "final" / "phantom_000.nii.gz"
    for number, (name, (write, message)) in enumerate(BAD_FILES.items()):
        scan = write(studies / f"{number} {name}")
        shutil.copy(label, label.with_name(f"{number} {name.partition('.')[0]}.nii.gz"))
        with limited("RLIMIT_AS", psutil.Process().memory_info().vms + GIB // 2), pytest.raises(LowmemError) as refusal:
            lowmem.segment(scan, model, "mask.nii")
        assert refusal.match(message)
        assert name in str(refusal.value)
    assert not (tmp_path / "mask.nii").exists()
    assert len(lowmem.train(model, lowmem.find_cases(studies)).skipped) == len(BAD_FILES)


def test_the_limits_lie_well_above_the_largest_real_scans(tmp_path):
    scan = header_only(tmp_path / "large.nii.gz", (2048, 2048, 10_000), 0.5)
    os.truncate(scan, 2**26)
    check_scan(open_volume(scan), make_model(tmp_path, spacing=0.5, roi_size=96).configured)
    with pytest.raises(LowmemError, match="past the limit"):
        check_scan(open_volume(scan), make_model(tmp_path, spacing=0.4, roi_size=96).configured)
