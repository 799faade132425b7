"""Kills, full disks and absurd headers."""

import gzip
import os
import shutil
import signal
import sys
from contextlib import contextmanager

import nibabel as nib
import numpy as np
import psutil
import pytest

import lowmem
from benchmarks.kills import kill_trainers
from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.inference import planning
from lowmem.inference.predict import load_network
from lowmem.inference.scan_checks import check_scan
from lowmem.reporting.stats import read_stats
from lowmem.training import publishing, run
from lowmem.utils.units import GIB, MIB
from lowmem.volumes.files import open_volume
from tests.support.helpers import (
    TINY_NETWORK,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    quick_model,
    save_nifti,
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


@contextmanager
def limited(name, value):
    process, limit = psutil.Process(), getattr(psutil, name)
    before, handler = process.rlimit(limit), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    process.rlimit(limit, (value, before[1]))
    try:
        yield
    finally:
        process.rlimit(limit, before)
        signal.signal(signal.SIGXFSZ, handler)


def free_disk(monkeypatch, free):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=16 * MIB + free()))


def test_kills_lose_nothing(tmp_path):
    assert {"writing weights", "between writes"} <= set(kill_trainers(tmp_path, kills=8))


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
    "many.nii": (lambda path: header_only(path, (20, 20, 20), 200, 8000), "windows, which is past the limit"),
    "dust.nii": (lambda path: header_only(path, (4, 4, 4), 0.001), "100 times finer"),
    "large.nrrd": (lambda path: text_file(path, NRRD + b"sizes: 99999999999 9 9\n\n"), "limit of 65,536"),
    "endless.nrrd": (lambda path: text_file(path, NRRD + b"#" * 2**23), "has no end"),
    "pointer.nrrd": (lambda path: text_file(path, NRRD + b"sizes: 1 1 1\ndata file: a\n\n"), "only a .nhdr file"),
    "alone.nhdr": (lambda path: text_file(path, NRRD + b"sizes: 1 1 1\ndata file: a\n\n"), "which is missing"),
    "endless.mha": (lambda path: text_file(path, b"a" * 2**23), "no ElementDataFile"),
    "steep.nii": (steep, "too large to compute with"),
    "nan.nii": (lambda path: save_nifti(path, np.full((3, 3, 3), np.nan)), "Every voxel"),
}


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


def test_a_scan_too_large_for_the_disk_is_skipped(tmp_path, studies, monkeypatch):
    cases = lowmem.find_cases(studies)
    with cases[3].scan.open("ab") as file:
        file.write(gzip.compress(np.random.default_rng(0).bytes(2 * MIB), 1))
    free_disk(monkeypatch, lambda: MIB)
    skipped = lowmem.train(quick_model(tmp_path), cases).skipped
    assert list(skipped) == [cases[3].name]
    assert "too little disk space" in skipped[cases[3].name]


def test_weights_that_arrive_during_training_are_kept(tmp_path, studies, monkeypatch):
    model, score, arrived = quick_model(tmp_path, val_interval=1), run.score, []

    def upload_then_score(*arguments):
        publish_random_weights(quick_model(tmp_path, seed=len(arrived)))
        arrived.append(model.published_path.read_bytes())
        return score(*arguments)

    monkeypatch.setattr(run, "score", upload_then_score)
    lowmem.train(model, lowmem.find_cases(studies)[:2])
    assert [path.read_bytes() for path in sorted((model.run_dir / "earlier").iterdir())] == arrived


def test_a_full_disk_costs_unused_entries_first(tmp_path, monkeypatch):
    scans = [save_nifti(tmp_path / f"{n}.nii.gz", blobs((40, 40, 20), n)) for n in range(4)]
    free_disk(monkeypatch, lambda: 150_000 - sum(path.stat().st_size for path in tmp_path.rglob("*.b2nd")))
    for scan in scans:
        Cache(tmp_path).scan(scan)
    assert sorted(entry.source.name for entry in Cache(tmp_path).entries()) == ["2.nii.gz", "3.nii.gz"]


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


@on_linux
def test_a_disk_that_fills_during_training_keeps_the_served_weights(tmp_path, studies, monkeypatch):
    model = quick_model(tmp_path, network=TINY_NETWORK)
    publish_random_weights(model)
    served, offer = model.published_path.read_bytes(), publishing.Publisher.offer

    def offer_without_room(publisher, *arguments):
        publishing.keep_served_weights(model)  # so that it is the new weights that have no room
        with limited("RLIMIT_FSIZE", len(served) // 2):
            return offer(publisher, *arguments)

    with monkeypatch.context() as patch, pytest.raises(LowmemError, match=r"Cannot write .*m\.pt .*Free some"):
        patch.setattr(publishing.Publisher, "offer", offer_without_room)
        lowmem.train(model, lowmem.find_cases(studies)[:2])
    assert (read_stats(model)["stage"], model.published_path.read_bytes()) == ("failed", served)
    assert list(tmp_path.rglob("*.partial")) == []
    assert lowmem.train(model, lowmem.find_cases(studies)[:2]).published
    load_network(model.served())


def test_a_label_replaced_during_training_does_not_disturb_it(tmp_path, studies, monkeypatch):
    cases, score = lowmem.find_cases(studies), run.score

    def replace_all_then_score(*arguments):
        for case in cases:
            save_nifti(case.label, np.zeros((28, 28, 20), np.uint8), nib.load(case.scan).affine)
            Cache(tmp_path / "cache").label(case.label)
        Cache(tmp_path / "cache", 1024).evictor.tidy()
        return score(*arguments)

    expected = lowmem.train(quick_model(tmp_path, name="undisturbed", val_interval=1), cases).dice
    monkeypatch.setattr(run, "score", replace_all_then_score)
    assert lowmem.train(quick_model(tmp_path, val_interval=1), cases).dice == expected
