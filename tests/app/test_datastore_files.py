"""The records of a studies folder outlast restarts, kills, damage and other programs. No server is needed."""

import errno
import json
import os
import shutil
import sys
import unicodedata
import uuid
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from fastapi import HTTPException
from monailabel.datastore.local import LocalDatastore

import lowmem
from lowmem.data.cached_cases import cache_case
from lowmem.volumes import search
from lowmem.volumes.alignment import shares_grid
from lowmem.volumes.files import open_volume
from lowmem_app.datastore.edits import Studies
from lowmem_app.routes.sessions import TidySessions
from lowmem_app.utils.temp_files import new_temp_folder, remove_abandoned_temp_folders, temp_folder
from sample_data.dicom import write_series
from tests.app.clients import GRID, TRUTH, wait_for
from tests.support import balls
from tests.support.helpers import affine_for, blobs, make_model, save_nifti, write_dicom_seg

RECORDS, JOURNAL = Path("studies/datastore_v2.json"), Path("studies/.datastore_v2.journal")
NAMES = ["a", "b", "c", "d"]


@pytest.fixture
def start(monkeypatch):
    """Return a function that makes the datastore of a server that has just started."""
    monkeypatch.setattr("monailabel.config.settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD", False)

    for name in NAMES:
        save_nifti(f"studies/{name}.nii.gz", blobs((5, 4, 3)))
    return lambda: Studies("studies", on_removal=lambda: None)


@pytest.fixture
def journalled(start, monkeypatch):
    """Every file of records counts as large, and no process lives to write its journal into it."""
    monkeypatch.setattr("lowmem_app.datastore.records._JOURNAL_FROM_BYTES", 0)
    monkeypatch.setattr("lowmem_app.datastore.catalog.Catalog._write_journal_soon", lambda _: None)


def submit(studies, image, segment):
    label = save_nifti("label.nii.gz", (blobs((5, 4, 3), list(segment.encode(errors="replace"))) > 0).astype(np.uint8))
    studies.save_label(image, str(label), "final", {"label_info": [{"name": segment}]})


def segments(studies):
    infos = {image: studies.get_label_info(image, "final") for image in studies.get_labeled_images()}
    return {image: info["label_info"][0]["name"] if "label_info" in info else None for image, info in infos.items()}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is no UTF-8")
def test_what_a_released_server_spoilt_is_mended_with_a_copy_kept(start):
    latin, decomposed = os.fsdecode(b"M\xfcller"), unicodedata.normalize("NFD", "Jürgen")
    for name in (latin, decomposed):
        shutil.copy("studies/a.nii.gz", f"studies/{name}.nii.gz")
    stock = LocalDatastore("studies")
    for image, segment in {"a": "liver", "b": "spleen\ud800", latin: "aorta", decomposed: "heart"}.items():
        submit(stock, image, segment)
    stock.update_label_info("a", "final", {"score": float("nan"), "deep": json.loads("[" * 220 + "]" * 220)})
    spoilt = RECORDS.read_bytes()
    with pytest.raises(ValueError, match="Invalid JSON"):
        LocalDatastore("studies")

    studies = start()
    assert segments(studies) == {"a": "liver", "b": "spleen?", "Müller": "aorta", decomposed: "heart"}
    assert [path.read_bytes() for path in Path("studies/.earlier").rglob("*.json")] == [spoilt]
    assert {case.name: case.names[1] for case in lowmem.find_cases("studies")}["Müller"] == "aorta"
    submit(studies, "a", "kidney")
    assert segments(LocalDatastore("studies", read_only=True)) == segments(start()) == segments(studies)


def test_damage_anywhere_loses_no_label_and_only_the_records_that_it_hits(start):
    studies, random = start(), np.random.default_rng(0)
    for name in NAMES:
        submit(studies, name, f"organ {name}")
    whole = RECORDS.read_bytes()
    spans = [(whole.index(line), whole.index(line) + len(line)) for line in whole.splitlines()[1:-1]]
    cases = [(content, 0, len(whole)) for content in (b"", b"[]", b"null", b'{"objects": 3}', bytes(999))]
    cases.append((b"\xef\xbb\xbf" + whole, 0, 0))
    cases += [(whole.replace(b'"ts":', b'"score": %b, "ts":' % number), 0, 0) for number in (b"NaN", b"1e999")]
    for at in random.integers(len(whole), size=15).tolist():
        cases += [(whole[:at], at, len(whole)), (whole[:at] + bytes(20) + whole[at + 20 :], at, at + 20)]
    for content, first, last in cases:
        RECORDS.write_bytes(content)
        found = segments(start())
        assert sorted(found) == NAMES
        for name, (begin, end) in zip(NAMES, spans, strict=True):
            is_hit = first < end and begin < last
            assert found[name] == f"organ {name}" or (is_hit and found[name] is None)
        assert segments(LocalDatastore("studies", read_only=True)) == found
    assert len(list(Path("studies/.segment_names").iterdir())) == len(NAMES)


def test_the_journal_reaches_other_processes_and_outlasts_a_kill(start, journalled):
    server, scorer = start(), start()
    before = RECORDS.read_bytes()
    submit(server, "a", "liver")
    with JOURNAL.open("ab") as file:
        file.write(b'\n{"b": {"image": {"ex')
    scorer.update_image_info("a", {"score": 3})
    submit(server, "b", "spleen")
    assert RECORDS.read_bytes() == before
    start()
    stock = LocalDatastore("studies")
    assert (segments(stock), stock.get_image_info("a")["score"]) == ({"a": "liver", "b": "spleen"}, 3)
    assert not JOURNAL.exists()


def test_a_journal_never_undoes_what_the_stock_app_stored_later(start, journalled):
    submit(start(), "a", "liver")
    submit(LocalDatastore("studies"), "a", "spleen")
    assert segments(start()) == {"a": "spleen"}


def test_the_journal_is_soon_in_the_file(start, monkeypatch):
    monkeypatch.setattr("lowmem_app.datastore.records._JOURNAL_FROM_BYTES", 0)
    monkeypatch.setattr("lowmem_app.datastore.catalog._JOURNAL_SECONDS", 0.1)
    submit(start(), "a", "liver")
    wait_for(lambda: not JOURNAL.exists(), 30)
    assert segments(LocalDatastore("studies")) == {"a": "liver"}


@pytest.mark.parametrize("failing", range(3), ids=["record", "label", "copy"])
def test_a_journalled_submit_that_finds_the_disk_full_changes_nothing(start, journalled, monkeypatch, failing):
    studies, calls = start(), []
    submit(studies, "a", "liver")
    label = Path("studies/labels/final/a.nii.gz").read_bytes()

    def fsync(_):
        calls.append(None)
        if len(calls) > failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(HTTPException, match="Free some disk space"):
        patch.setattr(os, "fsync", fsync)
        submit(studies, "a", "spleen")
    assert segments(studies) == segments(start()) == {"a": "liver"}
    assert Path("studies/labels/final/a.nii.gz").read_bytes() == label


def test_a_start_parses_only_the_dicom_folders_that_have_changed(start, monkeypatch):
    def searched_by_a_start():
        folders.clear()
        assert sorted(start().list_images()) == ["P1_CT", "P2_CT", *NAMES]
        return sorted(folder.parent.name for folder in folders)

    folders, series_among = [], search.series_among
    monkeypatch.setattr(search, "series_among", lambda files: folders.extend(files) or series_among(files))
    slices = [write_series(Path(f"studies/{name}/CT"), blobs((5, 4, 3)), affine_for()) for name in ("P1", "P2")]
    assert (searched_by_a_start(), searched_by_a_start()) == (["P1", "P2"], [])
    slices[1][-1].unlink()
    assert searched_by_a_start() == ["P2"]
    submit(start(), "P1_CT", "liver")
    Path("studies/.dicom_series.json").write_text("{")
    assert searched_by_a_start() == ["P1", "P2"]
    assert segments(start()) == {"P1_CT": "liver"}


@pytest.mark.slow
def test_changes_that_send_no_event_are_noticed_too(start, monkeypatch):
    monkeypatch.setattr("monailabel.config.settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD", True)
    monkeypatch.setattr("lowmem_app.datastore.watcher.Watcher._observe", lambda _: None)
    studies = start()
    Path("studies/a.nii.gz").rename("studies/labels/final/b.nii.gz")
    write_series(Path("studies/CT"), blobs((5, 4, 3)), affine_for())
    wait_for(lambda: sorted(studies.get_unlabeled_images()) == ["CT", "c", "d"], 60)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd"])
def test_an_upload_with_reversed_slices_keeps_the_label_and_gives_clicks_its_order(start, extension):
    studies, stored = start(), Path("studies/a.nii.gz").read_bytes()
    submit(studies, "a", "liver")
    sitk.WriteImage(sitk.ReadImage("studies/a.nii.gz")[:, :, ::-1], upload := f"upload{extension}")
    for _ in range(2):
        studies.add_image("a", upload, {})
    assert segments(studies) == segments(start()) == {"a": "liver"}
    assert Path(studies.get_image_uri("a")).read_bytes() == Path(upload).read_bytes()
    assert [path.read_bytes() for path in Path("studies/.earlier").rglob("*.gz")] == [stored]
    (case,) = lowmem.find_cases("studies")
    assert (case.fault, shares_grid(open_volume(case.label), open_volume(case.scan))) == ("", True)


def test_the_scan_that_has_a_label_stays_when_a_namesake_joins_it(start, caplog):
    save_nifti("studies/case0.nii", blobs((5, 4, 3)))
    submit(start(), "case0", "liver")
    save_nifti("studies/case0.nii.gz", blobs((5, 4, 3), 1))
    assert Path(start().get_image_uri("case0")).name == "case0.nii"
    assert "case0.nii.gz is left out" in caplog.text


def test_a_name_that_ends_like_a_segmentation_keeps_its_label_from_another_scan(start):
    save_nifti("studies/a.seg.nii.gz", blobs((5, 4, 3)))
    Path("label.nrrd").write_bytes(b"NRRD")
    start().save_label("a.seg", "label.nrrd", "final", {})
    assert start().get_labeled_images() == ["a.seg"]


def test_such_a_name_keeps_the_label_that_the_stock_app_stored(start):
    save_nifti("studies/a.seg.nii.gz", blobs((5, 4, 3)))
    Path("label.nrrd").write_bytes(b"NRRD")
    LocalDatastore("studies").save_label("a.seg", "label.nrrd", "final", {"label_info": [{"name": "liver"}]})
    assert segments(start()) == segments(start()) == {"a.seg": "liver"}


def test_a_label_that_is_a_folder_or_a_dicom_segmentation_goes_when_another_scan_comes(start):
    save_nifti("studies/labels/final/a/liver.nii.gz", np.ones((5, 4, 3), np.uint8))
    slices = write_series(Path("studies/CT"), blobs((5, 4, 3)), affine_for("LPS"))
    write_dicom_seg(Path("studies/labels/final/CT.dcm"), slices, {"liver": np.ones((5, 4, 3), bool)})
    studies, other = start(), save_nifti("other.nii", blobs((5, 4, 3), 1))
    assert sorted(studies.get_labeled_images()) == [case.name for case in lowmem.find_cases("studies")] == ["CT", "a"]
    for image in ("CT", "a"):
        studies.add_image(image, str(other), {})
    assert (studies.get_labeled_images(), list(Path("studies/labels/final").iterdir())) == ([], [])
    kept = Path("studies/.earlier/labels/final")
    assert [len(list(kept.glob(each))) for each in ("a/*/a/liver.nii.gz", "CT/*.dcm")] == [1, 1]


def test_a_series_that_is_spread_over_two_folders_is_named_in_the_log(start, caplog):
    slices = write_series(Path("studies/part1"), blobs((5, 4, 6)), affine_for())
    Path("studies/part2").mkdir()
    for path in slices[3:]:
        shutil.move(path, "studies/part2")
    start()
    assert "The scans part1, part2 are of one DICOM series" in caplog.text


def series(folder, seed):
    return write_series(Path(folder), blobs((5, 4, 3), seed), affine_for(), seed)


def series_warnings(studies, image):
    return " ".join(studies.catalog.series_warnings(studies.require(image)))


def test_a_labelled_series_stays_when_another_of_its_name_joins_it(start):
    series("studies/P1/CT", 1)
    submit(start(), "P1_CT", "liver")
    series("studies/P1_CT", 2)
    for _ in range(2):
        scan = start().require("P1_CT")
        assert (scan.path.name, [each.name for each in scan.namesakes]) == ("CT", ["P1_CT"])


@pytest.mark.parametrize("name", ["Before", "later"])
def test_a_label_follows_its_renamed_folder_but_not_a_copy(start, name):
    series("studies/CT", 1)
    submit(start(), "CT", "liver")
    Path("studies/CT").rename(f"studies/{name}")
    assert segments(start()) == {name: "liver"}
    shutil.copytree(f"studies/{name}", "studies/copy")
    assert segments(start()) == {name: "liver"}


def test_a_submit_reaches_a_series_that_was_renamed_after_it_was_opened(start):
    first = series("studies/CT", 1)
    studies = start()
    for path in series("other", 2):
        shutil.move(path, f"studies/CT/{path.name}b")
    studies.refresh()
    assert "CT" not in studies.list_images()
    submit(studies, "CT", "liver")
    (case,) = lowmem.find_cases("studies")
    assert sorted(path.name for path in open_volume(case.scan).files) == [path.name for path in first]


def test_a_label_whose_series_was_replaced_is_warned_of_until_it_is_submitted_again(start, caplog):
    series("studies/CT", 1)
    submit(studies := start(), "CT", "liver")
    shutil.rmtree("studies/CT")
    studies.refresh()
    series("studies/CT", 2)
    studies.refresh()
    assert "Check that label" in series_warnings(studies, "CT")
    assert "Check that label" in caplog.text
    submit(studies, "CT", "liver")
    assert not series_warnings(studies, "CT")
    shutil.rmtree("studies/CT")
    series("studies/CT", 3)
    assert "Check that label" in series_warnings(start(), "CT")


def test_loose_slices_whose_names_start_with_a_dot_belong_to_their_series(start):
    for path in series("export", 1):
        shutil.move(path, f"studies/.{path.name}.dcm")
    Path("studies/._0.dcm").write_bytes(b"from macOS")
    studies = start()
    (image,) = set(studies.list_images()) - set(NAMES)
    assert open_volume(Path(studies.get_image_uri(image))).geometry.shape == (5, 4, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is no UTF-8")
def test_a_folder_of_labels_with_a_latin_1_name_spoils_no_record(start, caplog):
    save_nifti("label.nii.gz", blobs((5, 4, 3)))
    (folder := Path("studies/labels", os.fsdecode(b"M\xfcller"))).mkdir(parents=True)
    shutil.move("label.nii.gz", folder / "a.nii.gz")
    assert start().status()["label_tags"] == LocalDatastore("studies", read_only=True).status()["label_tags"] == {}
    assert "its name is not UTF-8" in caplog.text


def test_what_a_killed_server_left_of_a_request_or_a_session_is_deleted(start, tmp_path, monkeypatch):

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with new_temp_folder():
        living = temp_folder()
        left = shutil.copytree(living, str(living).replace(f"p{os.getpid()}.", "p999999999."))
        remove_abandoned_temp_folders()
        assert (living.exists(), Path(left).exists()) == (True, False)

    sessions = TidySessions("sessions")
    kept, _ = sessions.add_session(shutil.copy("studies/a.nii.gz", "a.nii.gz"))
    for name in (str(uuid.uuid4()), "mine"):
        Path("sessions", name).mkdir()
        os.utime(Path("sessions", name), (0, 0))
    assert sessions.remove_expired() == 1
    assert {path.name for path in Path("sessions").iterdir()} == {kept, "mine"}


def test_chosen_extensions_limit_the_scans(start, monkeypatch, caplog):
    monkeypatch.setattr("monailabel.config.settings.MONAI_LABEL_DATASTORE_FILE_EXT", ["*.nii"])
    save_nifti("studies/plain.nii", blobs((5, 4, 3)))
    assert start().list_images() == ["plain"]
    assert "a.nii.gz is left out" in caplog.text
    start().add_image("sent", "studies/a.nii.gz", {})
    submit(start(), "sent", "liver")
    assert segments(start()) == {"sent": "liver"}


def test_names_in_a_record_without_a_checksum_are_tied_to_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr("monailabel.config.settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD", False)
    save_nifti(tmp_path / "studies" / "one.nii.gz", balls.scanned(*GRID), GRID[1])
    upload = save_nifti(tmp_path / "upload.nii.gz", TRUTH.clip(max=2), GRID[1])
    LocalDatastore("studies").save_label("one", str(upload), "final", {"label_info": [{"name": "b"}, {"name": "a"}]})
    for has_record in (True, False):
        (case,) = lowmem.find_cases("studies")
        assert bool(case.record) == has_record
        assert cache_case(case, make_model(tmp_path).configured).class_of == {1: 2, 2: 1}
        Studies("studies", on_removal=print)
        (tmp_path / "studies" / "datastore_v2.json").unlink()
