"""The datastore of an archive copes with one that is slow, late, away or odd, and with what MONAI Label has stored."""

import json
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest
import requests
from dicomweb_client import DICOMwebClient
from fastapi import HTTPException
from monailabel.config import settings
from monailabel.datastore.dicom import DICOMWebDatastore
from monailabel.datastore.local import LocalDatastore

import lowmem
from lowmem.cache.store import Cache
from lowmem.dicom_output.seg import write_seg
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from lowmem_app.datastore import archive_index, archive_queries
from lowmem_app.datastore.archive_connection import ServerConnection
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.tasks.active_learning import ByName
from lowmem_app.tasks.archive import CheckedInArchive, infer_in_archive
from sample_data.dicom import write_series
from tests.app.clients import wait_for
from tests.archive.fake import FakeArchive, multipart
from tests.dicom_output.helpers import read_back, written
from tests.support.helpers import affine_for, read_with_itk

SHAPE, AFFINE = (5, 4, 10), affine_for("LPS", (1, 1, 2))
VOXELS = np.random.default_rng(0).integers(-900, 900, SHAPE)
MASK = (VOXELS > 0).astype(np.uint8)
LIVER = {"label_info": [{"name": "liver", "idx": 1}]}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_CACHE_PATH", str(tmp_path / "downloads"))
    monkeypatch.setattr(archive_queries, "RECHECK_SECONDS", -1)
    with FakeArchive() as server:
        server.pages = lambda matches, offset: matches[offset:]
        yield server


def add_scan(archive, name="ct", planes=range(SHAPE[2])):
    images = [pydicom.dcmread(file) for file in write_series(Path(name), VOXELS, AFFINE)]
    for number, image in enumerate(images):
        image.update({"InstanceNumber": number, "StudyDate": "20240115", "SeriesDescription": name, "SeriesNumber": 2})
    archive.instances += [images[plane] for plane in planes]
    return str(images[0].SeriesInstanceUID)


def add_seg(archive, mask, name="ct", how="MANUAL", **tags):
    written(write_seg, Path("seg.dcm"), Path(name), np.array([mask]), ["liver"])
    archive.instances.append(seg := pydicom.dcmread("seg.dcm"))
    seg.update({"ManufacturerModelName": "another program"} | tags)
    seg.SegmentSequence[0].SegmentAlgorithmType = how
    return seg


def started(archive):
    studies = ArchiveStudies(archive.url, Cache)
    studies.index.serve(30)
    return studies


def submit(studies, uid, mask=MASK):
    write_volume(Path("upload.nii.gz"), Geometry(SHAPE, AFFINE), np.uint8, [mask])
    return studies.save_label(uid, "upload.nii.gz", "final", LIVER)


def trained_on(archive):
    """Return the mask that a new process would train on."""
    (case,) = ArchiveStudies(archive.url, Cache).cases()
    return read_back(case.label, case.scan)[0][0]


def test_the_counts_never_wait_for_the_archive(archive, monkeypatch):
    monkeypatch.setattr(archive_index, "LEAST_PAUSE_SECONDS", 0)
    uid, may_answer = add_scan(archive), threading.Event()
    studies = started(archive)
    archive.interfere = lambda _: None if may_answer.wait(30) else (500, {}, b"")
    add_seg(archive, MASK)
    studies.index.expire()
    assert studies.status() == {"total": 1, "completed": 0, "label_tags": {}}
    assert studies.overview() == [(uid, "phantom, 2024-01-15, CT 2 ct", False, "")]
    may_answer.set()
    wait_for(lambda: studies.status()["completed"] == 1, 30)
    archive.instances.pop()
    wait_for(lambda: studies.status()["completed"] == 0, 30)


def test_a_header_is_read_once_for_all_processes(archive):
    add_scan(archive), add_scan(archive, "other")
    for model in ("another program", "a third", "radiology-lowmem"):
        add_seg(archive, MASK, "other" if "lowmem" in model else "ct", ManufacturerModelName=model)
    for _ in range(2):
        assert started(archive).status() == {"total": 2, "completed": 1, "label_tags": {"final": 1}}
    assert len(archive.downloads()) == 3


def test_the_latest_label_counts_and_a_submit_beats_a_wrong_clock(archive):
    uid = add_scan(archive)
    add_seg(archive, 1 - MASK, ContentDate="29990101")
    add_seg(archive, 0 * MASK, ContentDate="20200101")
    add_seg(archive, 0 * MASK, ContentDate="30000101", ManufacturerModelName="radiology-lowmem")
    np.testing.assert_array_equal(trained_on(archive), 1 - MASK)
    submit(studies := started(archive), uid)
    shutil.rmtree(studies.folder)
    np.testing.assert_array_equal(trained_on(archive), MASK)


def test_a_submit_counts_before_the_archive_lists_it(archive):
    uid = add_scan(archive)
    submit(studies := started(archive), uid)
    archive.instances.pop()
    studies.refresh()
    assert studies.get_labeled_images() == [uid]
    np.testing.assert_array_equal(trained_on(archive), MASK)


@pytest.mark.parametrize("is_away", [False, True])
def test_a_failed_store_loses_nothing_and_says_so(archive, is_away):
    uid, studies = add_scan(archive), started(archive)
    studies.require(uid)
    archive.interfere = lambda request: (
        (401, {}, b"") if is_away else (507, {}, b"") if request.command == "POST" else None
    )
    for mask in (1 - MASK, MASK):
        with pytest.raises(HTTPException, match=r"502: The label is not in the archive.*Your work is kept") as failure:
            submit(studies, uid, mask)
    (row,), (unsent,) = studies.overview(), studies.unsent()
    assert not row.is_labelled and str(unsent) in row.fault and str(unsent) in failure.value.detail
    assert len(list(studies.folder.glob(f".earlier/labels/final/{uid}/*.nii.gz"))) == 2

    archive.interfere = lambda _: None
    lowmem.store_in_archive(*failure.value.detail.split("lowmem archive store ")[1].split(" ", 1))
    studies.refresh()
    assert studies.overview()[0][2:] == (True, "")
    np.testing.assert_array_equal(trained_on(archive), MASK)


def test_a_label_that_cannot_become_a_seg_is_kept(archive):
    uid, studies = add_scan(archive), started(archive)
    with pytest.raises(HTTPException, match=r"400: The label is not in the archive\. Nothing names") as failure:
        submit(studies, uid, 2 * MASK)
    np.testing.assert_array_equal(read_with_itk(failure.value.detail.split("kept as ")[1][:-1])[0], 2 * MASK)
    assert not archive.uploads()


def test_a_label_of_bare_bytes_takes_the_scans_grid(archive):
    Path("label.bin").write_bytes(MASK.tobytes("F"))
    uid = add_scan(archive)
    started(archive).save_label(uid, "label.bin", "final", LIVER)
    np.testing.assert_array_equal(trained_on(archive), MASK)


def test_next_sample_passes_over_a_series_with_a_gap_and_those_just_labelled_or_deleted(archive):
    uids = [add_scan(archive, "gap", (0, 1, 2, 3, 5, 6, 7, 8, 9)), add_scan(archive, "taken"), add_scan(archive)]
    uids.insert(0, add_scan(archive, "deleted", [0]))
    studies = started(archive)
    archive.instances.pop()
    add_seg(archive, MASK, "taken")
    assert CheckedInArchive(ByName(lambda ids: min(ids, key=uids.index), ""))({}, studies) == {"id": uids[3]}
    assert ["are missing" in row.fault for row in studies.overview()] == [True, False, False, False]
    with pytest.raises(lowmem.LowmemError, match=r"CT 2 gap cannot be used.*are missing"):
        studies.get_image_uri(uids[1])
    add_scan(archive, "gap", [4])
    np.testing.assert_array_equal(read_with_itk(studies.get_image_uri(uids[1]))[0], VOXELS)


def test_the_clicks_of_ohif_count_uneven_slices(archive):
    def task(request):
        write_volume(Path("mask.nrrd"), Geometry(SHAPE, AFFINE), np.uint8, [MASK])
        return "mask.nrrd", {"clicks": request["foreground"]}

    task.description, kept = "", [0, 2, 4, 6, 7, 8, 9]
    uid = add_scan(archive, planes=kept)
    for number, image in enumerate(archive.instances):
        image.InstanceNumber = number
    request = {"image": uid, "result_extension": ".nrrd", "result_compress": False, "foreground": [[1, 2, 2]]}
    assert infer_in_archive(task, request, started(archive))["params"] == {"clicks": [[1, 2, 4]]}
    np.testing.assert_array_equal(read_with_itk("mask.nrrd")[0], MASK[..., kept])


def test_monai_labels_own_downloads_are_completed_and_its_submits_keep_their_names(archive, monkeypatch):
    uid = add_scan(archive)
    seg = add_seg(archive, MASK, ContentDescription="MONAI Label - Image segmentation")
    client = Mock(DICOMwebClient(archive.url), base_url=archive.url)
    client.search_for_series.return_value = [archive.instances[0].to_json_dict()]
    client.retrieve_series.return_value = archive.instances[:5]  # cut short
    monkeypatch.setattr("monailabel.datastore.local.Observer", Mock())
    monkeypatch.setattr("monailabel.datastore.local.PollingObserver", Mock())
    stock = DICOMWebDatastore(client, {}, settings.MONAI_LABEL_DICOMWEB_CACHE_PATH)
    Path(stock.get_image_uri(uid)).unlink()  # At first it gives a temporary copy.
    nifti = stock.get_image_uri(uid)
    write_volume(Path("old.nii.gz"), Geometry(SHAPE, AFFINE), np.uint8, [2 * MASK])
    info = {"label_info": [{"name": "liver"}, {"name": "spleen"}], "SeriesInstanceUID": seg.SeriesInstanceUID}
    LocalDatastore.save_label(stock, uid, "old.nii.gz", "final", info)
    stock.update_image_info(uid, {"note": "kept"})

    studies = started(archive)
    assert studies.get_image_uri(uid) == nifti and studies.get_image_info(uid)["note"] == "kept"
    np.testing.assert_array_equal(read_with_itk(nifti)[0], VOXELS)
    assert len(archive.downloads()) == 1 + 5
    (case,) = studies.cases()
    assert (case.names, case.folder_notes) == ({1: "liver", 2: "spleen"}, ())
    studies.remove_image(uid)
    np.testing.assert_array_equal(read_with_itk(case.label)[0], 2 * MASK)  # A running Train keeps its own copy.
    assert "misnames the segments" in studies.cases()[0].folder_notes[0]
    assert len(list(studies.folder.glob(f".earlier/labels/final/{uid}/*.nii.gz"))) == 1


def test_an_unreadable_label_is_named_to_train(archive):
    add_scan(archive), add_seg(archive, MASK)
    broken = add_seg(archive, MASK)
    archive.interfere = lambda request: multipart(b"no DICOM") if broken.SOPInstanceUID in request.words else None
    (case,) = started(archive).cases()
    assert f"{broken.SeriesInstanceUID} of the patient 'phantom' is left out" in case.folder_notes[0]


def test_the_server_starts_while_its_archive_is_away(archive):
    uid, archive.interfere = add_scan(archive), lambda _: (401, {}, b"")
    studies = started(archive)
    assert studies.status()["total"] == 0 and "MONAI_LABEL_DICOMWEB_USERNAME" in studies.index.fault
    archive.interfere = lambda _: None
    assert studies.get_unlabeled_images() == [uid]
    with pytest.raises(HTTPException, match="404"):
        studies.require("1.2.3")


def test_prefixes_a_filter_and_a_login_in_the_url_are_used(archive, monkeypatch):
    for service in ("QIDO", "WADO", "STOW"):
        monkeypatch.setattr(settings, f"MONAI_LABEL_{service}_PREFIX", service)
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_SEARCH_FILTER", {"BodyPartExamined": "LIVER"})
    seen = set()
    archive.interfere = lambda request: seen.add((request.words.pop(0), request.command, len(request.words) == 6))
    uid, studies = add_scan(archive), ArchiveStudies(archive.url.replace("//", "//a:b%40@"), Cache)
    assert studies.list_images() == [uid] and archive.requests[0].query["BodyPartExamined"] == ["LIVER"]
    submit(studies, uid)
    assert seen == {("QIDO", "GET", False), ("WADO", "GET", True), ("STOW", "POST", False)}
    assert {request.headers["Authorization"] for request in archive.requests} == {"Basic YTpiQA=="}
    assert studies.name() == archive.url


def test_a_redirected_download_is_followed_without_the_login(archive, monkeypatch):
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_USERNAME", "a")
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_PASSWORD", "b")
    with FakeArchive() as storage:
        uid, storage.instances = add_scan(archive), archive.instances
        moved = lambda request: (307, {"Location": storage.url + request.path.removeprefix("/web")}, b"")  # noqa: E731
        archive.interfere = lambda request: moved(request) if len(request.words) == 6 else None
        assert open_volume(started(archive).require(uid).path).geometry.shape == SHAPE
    assert {request.headers["Authorization"] for request in storage.requests} == {None}


def test_google_clouds_token_is_sent(monkeypatch):
    credentials = Mock(before_request=lambda _, method, url, headers: headers.update(authorization="Bearer token"))
    monkeypatch.setattr("google.auth.default", lambda scopes: (credentials, "project"))
    connection = ServerConnection("https://healthcare.googleapis.com/v1/dicomWeb")
    unsent = connection.prepare_request(requests.Request("GET", connection.url))
    assert unsent.headers["Authorization"] == "Bearer token"


@pytest.mark.filterwarnings("ignore")
def test_an_archive_of_frames_is_fetched_whole_or_not_at_all(archive, monkeypatch):
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_FETCH_BY_FRAME", True)
    uid = add_scan(archive)
    add_seg(archive, MASK)
    pixels = {each.SOPInstanceUID: each.pop("PixelData").value for each in archive.instances}
    lost = [archive.instances[-2].SOPInstanceUID]

    def frames_only(request):
        if request.words[-1] == "metadata":
            own = [each.to_json_dict() for each in archive.instances if each.SeriesInstanceUID == request.words[3]]
            return 200, {}, json.dumps(own).encode()
        if len(request.words) >= 6:
            is_there = "frames" in request.words and request.words[5] not in lost
            return multipart(pixels[request.words[5]]) if is_there else (404, {}, b"")

    archive.interfere = frames_only
    studies = started(archive)
    assert studies.get_labeled_images() == [uid]
    with pytest.raises(lowmem.LowmemError, match="404 Not Found"):
        studies.require(uid)
    assert not (studies.folder / uid).exists()
    lost.clear()
    np.testing.assert_array_equal(read_with_itk(studies.get_image_uri(uid))[0], VOXELS)
