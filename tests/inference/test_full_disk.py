"""A Run on a full disk fails with advice and leaves nothing behind."""

import pytest

import lowmem
from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.inference import planning
from tests.support.faults import free_disk, limited, on_linux
from tests.support.helpers import (
    TINY_NETWORK,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    quick_model,
    save_nifti,
)


def test_too_little_disk_is_refused_before_the_work(tmp_path, studies, monkeypatch):
    scan = save_nifti(tmp_path / "scan.nii.gz", blobs((30, 26, 21)), affine_for("LPI", (1, 1, 2)))
    model = quick_model(tmp_path, network=TINY_NETWORK)
    publish_random_weights(model)
    with monkeypatch.context() as patch:
        free_disk(patch, lambda: 5000)
        with pytest.raises(
            LowmemError, match=r"too little disk space .* caching scan\.nii\.gz needs about .*'cache_dir'"
        ):
            lowmem.segment(scan, model, "mask.nii")
        with pytest.raises(LowmemError, match=r"too little disk space .* saving the weights"):
            lowmem.train(model, lowmem.find_cases(studies))
    Cache(tmp_path / "cache").scan(scan)
    free_disk(monkeypatch, lambda: 5000)
    for spill in ("SPILL_BYTES", "MASK_SPILL_BYTES"):
        with monkeypatch.context() as patch, pytest.raises(LowmemError, match=r"too little disk space .* the Run on"):
            patch.setattr(planning, spill, 0)
            lowmem.segment(scan, model, "mask.nii")


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("file_bytes", [100, 3000, 12_000, 19_000])
def test_a_write_that_fails_in_a_run_leaves_nothing_and_the_next_run_works(tmp_path, scan, file_bytes):
    model = make_model(tmp_path)
    publish_random_weights(model)
    with limited("RLIMIT_FSIZE", file_bytes), pytest.raises(LowmemError, match=r"Free some"):
        lowmem.segment(scan, model, "mask.nii")
    assert [*tmp_path.rglob("*.partial"), *tmp_path.glob("mask*")] == []
    second = lowmem.segment(scan, model, "mask.nii").path.read_bytes()
    assert second == lowmem.segment(scan, make_model(tmp_path, cache_dir="fresh"), "fresh.nii").path.read_bytes()
