"""The cache stays right when it is damaged, full, shared or no longer needed."""

import os
import pickle
import shutil

import numpy as np
import psutil
import pytest

import lowmem
from benchmarks.forking import warm_context
from lowmem.cache.entry import disk_bytes
from lowmem.cache.store import Cache
from lowmem.data.cached_cases import cache_case
from lowmem.data.cases import Case
from lowmem.data.patches import PatchSampler, read_patch
from tests.cache.helpers import read_whole
from tests.support.faults import free_disk
from tests.support.helpers import (
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    quick_model,
    read_with_itk,
    save_nifti,
)


def cached_names(folder):
    return sorted(entry.source.name.partition(".")[0] for entry in Cache(folder).entries())


@pytest.fixture
def scans(tmp_path):
    """Return five scans of about the same size, by name."""
    return {name: save_nifti(tmp_path / f"{name}.nii", blobs((40, 40, 20), n)) for n, name in enumerate("abcde")}


@pytest.fixture
def room_for_two(tmp_path, scans):
    return int(2.5 * disk_bytes(Cache(tmp_path / "other").scan(scans["a"]).folder))


def flip(path, random):
    content = bytearray(path.read_bytes())
    if content:
        content[random.integers(len(content))] ^= 1 << random.integers(8)
    path.write_bytes(content)


DAMAGE = {
    "flipped": flip,
    "cut": lambda path, random: os.truncate(path, random.integers(max(path.stat().st_size, 1))),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("while_in_use", [False, True])
def test_damage_to_any_file_of_the_cache_changes_no_patch(tmp_path, scan, damage, while_in_use):
    coarse = affine_for("LPS", (2.2, 1.8, 2.0))
    label = save_nifti(tmp_path / "label.nii", (blobs((15, 13, 21)) > 20).astype(np.uint8), coarse)
    settings, random = make_model(tmp_path).configured, np.random.default_rng(0)

    def patches(case):
        sampler, random = PatchSampler([case], (8, 8, 8)), np.random.default_rng(0)
        return [part.tolist() for _ in range(4) for part in read_patch(*sampler.choose(random))]

    expected = patches(case := cache_case(Case("one", scan, label), settings))
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.parent.name != "locks"]
    assert len(files) == 11
    for path in files * 3:
        if path.exists():
            DAMAGE[damage](path, random)
        assert patches(case if while_in_use else cache_case(Case("one", scan, label), settings)) == expected, path


def test_a_run_mends_a_flipped_bit_and_says_so(tmp_path, scan, caplog):
    model = make_model(tmp_path)
    publish_random_weights(model)
    expected = read_with_itk(lowmem.segment(scan, model, "first.nii").path)[0]
    flip(next((tmp_path / "cache").rglob("*.b2nd")), np.random.default_rng(0))
    np.testing.assert_array_equal(read_with_itk(lowmem.segment(scan, model, "second.nii").path)[0], expected)
    assert f"cached copy of {scan} is damaged" in caplog.text


def test_a_lost_entry_is_not_made_of_a_file_that_has_changed(tmp_path, scans):
    entry = pickle.loads(pickle.dumps(Cache(tmp_path).scan(scans["a"])))
    shutil.rmtree(entry.folder)
    shutil.copy(scans["b"], scans["a"])
    with pytest.raises(lowmem.LowmemError, match=r"a\.nii has changed"):
        read_whole(entry)


def test_what_was_used_longest_ago_is_evicted(tmp_path, scans, room_for_two):
    for name, expected in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("d", "cd"), ("c", "cd"), ("e", "ce")]:
        with Cache(tmp_path, room_for_two) as cache:
            cache.scan(scans[name])
        assert cached_names(tmp_path) == list(expected)


def test_what_is_in_use_is_neither_evicted_nor_cleared(tmp_path, scans, room_for_two, caplog):
    with Cache(tmp_path, room_for_two) as trainer:
        for name in "abc":
            trainer.scan(scans[name])
        assert "more than the cache_limit" in caplog.text
        scans["a"].unlink()
        with Cache(tmp_path, room_for_two) as server:
            server.scan(scans["d"])
        assert cached_names(tmp_path) == list("abc")
        Cache(tmp_path).clear()
        assert cached_names(tmp_path) == list("abc")
    assert cached_names(tmp_path) == list("bc")


@pytest.mark.slow
def test_training_works_under_a_limit_smaller_than_one_scan(tmp_path, studies, caplog):
    assert lowmem.train(quick_model(tmp_path, cache_limit="2KiB"), lowmem.find_cases(studies)).skipped == {}
    assert "made anew" not in caplog.text
    assert cached_names(tmp_path / "cache") == []


def test_a_copy_goes_with_the_last_file_of_its_content(tmp_path, scans):
    cache = Cache(tmp_path)
    twin = shutil.copy(scans["a"], tmp_path / "twin.nii")
    for path in (scans["a"], twin, scans["b"], scans["c"]):
        cache.scan(path)
    scans["a"].unlink()
    scans["b"].unlink()
    cache.scan(shutil.copy(scans["d"], scans["c"]))
    cache.evictor.tidy()
    assert sorted(read_whole(entry).sum() for entry in cache.entries()) == sorted(
        blobs((40, 40, 20), n).sum() for n in (0, 3)
    )
    assert not any(b"b.nii" in path.read_bytes() for path in cache.root.rglob("*") if path.is_file())


def test_the_cache_of_an_older_format_is_not_left_behind(tmp_path, scan):
    for older in ("lowmem-v1", "lowmem-v2"):
        (tmp_path / older / "scan-0").mkdir(parents=True)
    Cache(tmp_path).scan(scan)
    assert [path.name for path in tmp_path.glob("lowmem-*")] == ["lowmem-v3"]


def fill_in_some_order(folder, paths, limit, seed):
    sums = {}
    for path in np.random.default_rng(seed).permutation(paths * 8):
        with Cache(folder, limit) as cache:
            sums.setdefault(path.name, set()).add(int(read_whole(cache.scan(path)).sum()))
    return sums


def die_with_an_entry_in_use(folder, path):
    with Cache(folder) as cache:
        cache.scan(path)
        psutil.Process().kill()


@pytest.mark.slow
def test_processes_that_fill_and_evict_at_once_and_one_that_is_killed(tmp_path, scans, room_for_two):
    context = warm_context()
    killed = context.Process(target=die_with_an_entry_in_use, args=(tmp_path, scans["a"]), daemon=True)
    killed.start()
    with context.Pool(2) as pool:
        jobs = [(tmp_path, list(scans.values()), room_for_two, seed) for seed in range(2)]
        sums = pool.starmap_async(fill_in_some_order, jobs, chunksize=1).get(timeout=300)
    killed.join(timeout=300)
    assert killed.exitcode is not None
    expected = {path.name: {blobs((40, 40, 20), n).sum()} for n, path in enumerate(scans.values())}
    assert sums == [expected] * 2
    Cache(tmp_path, 1024).evictor.tidy()
    assert [path for path in Cache(tmp_path).root.glob("*/*") if path.parent.name not in ("locks", "files")] == []


def test_a_full_disk_costs_unused_entries_first(tmp_path, monkeypatch):
    scans = [save_nifti(tmp_path / f"{n}.nii.gz", blobs((40, 40, 20), n)) for n in range(4)]
    free_disk(monkeypatch, lambda: 150_000 - sum(path.stat().st_size for path in tmp_path.rglob("*.b2nd")))
    for scan in scans:
        Cache(tmp_path).scan(scan)
    assert sorted(entry.source.name for entry in Cache(tmp_path).entries()) == ["2.nii.gz", "3.nii.gz"]
