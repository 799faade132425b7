"""What changes in an archive meanwhile neither reaches another patient nor takes the place of a person's work."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from fastapi import HTTPException

from lowmem.archive.connection import Connection
from lowmem.archive.search import Catalogue
from lowmem.cache.store import Cache
from lowmem.review.scan import ShownScan
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry
from lowmem_app.pages.review_accept import accept
from lowmem_app.pages.review_views import MaskCopy, View, recorded_prediction, with_label, with_models_mask
from tests.app.test_archive_studies import (  # noqa: F401
    AFFINE,
    LIVER,
    MASK,
    SHAPE,
    add_scan,
    add_seg,
    archive,
    started,
    submit,
    trained_on,
)
from tests.archive.fake import encoded, instance, multipart
from tests.support.helpers import make_model, read_with_itk

# ruff: noqa: F811


def file_of(mask):
    write_volume(Path("mask.nii.gz"), Geometry(SHAPE, AFFINE), np.uint8, [mask])
    return "mask.nii.gz"


def shown(studies, uid):
    with Cache() as cache:
        return View(uid, ShownScan.open(studies.require(uid).path, cache))


@pytest.fixture
def run_settings(tmp_path):
    return make_model(tmp_path, labels="liver:5,spleen:1").run_settings()


@pytest.mark.parametrize("are_files_corrected", [True, False])
def test_a_submit_never_goes_to_a_patient_who_has_been_corrected(archive, are_files_corrected):
    uid, studies = add_scan(archive), started(archive)
    studies.require(uid)
    files = {each.SOPInstanceUID: multipart(encoded(each)) for each in archive.instances}
    for image in archive.instances:
        image.PatientID = "CORRECTED"
    if are_files_corrected:
        submit(studies, uid)
        assert (archive.instances[-1].Modality, archive.instances[-1].PatientID) == ("SEG", "CORRECTED")
    else:
        archive.interfere = lambda request: files.get(request.words[-1])
        with pytest.raises(HTTPException, match=r"its study under 'CORRECTED'.*Your work is kept"):
            submit(studies, uid)
        assert not archive.uploads()


def test_a_series_that_is_sent_again_with_new_uids_is_fetched_again(archive):
    uid = add_scan(archive)
    for image in archive.instances:
        image.NumberOfSeriesRelatedInstances = SHAPE[2]
    (studies := started(archive)).require(uid)
    for number, image in enumerate(archive.instances):
        image.SOPInstanceUID = f"1.9.{number}"
    assert {path.stem for path in studies.require(uid).path.iterdir()} == {f"1.9.{n}" for n in range(SHAPE[2])}


def test_a_programs_seg_yields_to_a_submit_and_another_persons_is_announced(archive):
    uid = add_scan(archive)
    add_seg(archive, 1 - MASK, how="AUTOMATIC")
    (note,) = (studies := started(archive)).cases()[0].folder_notes
    assert "marked as made by a program" in note
    studies.save_label(uid, file_of(MASK), "final", LIVER | {"accepted_in_review": {"model": "m"}})
    add_seg(archive, 1 - MASK, how="AUTOMATIC", ContentDate="29990101")
    np.testing.assert_array_equal(trained_on(archive), MASK)
    assert studies.cases()[0].folder_notes == ()
    add_seg(archive, 0 * MASK, ContentDate="29980101")
    (note,) = studies.cases()[0].folder_notes
    assert "not your Submit" in note and not trained_on(archive).any()


@pytest.mark.parametrize(
    "change", [lambda series: series.insert(0, instance(series="1.9")), lambda series: series.pop(0)]
)
def test_a_list_that_shifts_between_its_pages_is_made_again(archive, change):
    archive.instances = [instance(series=f"1.{number}") for number in range(5)]
    archive.pages = lambda matches, offset: matches[offset : offset + 2]
    archive.interfere = lambda _: (change(archive.instances) and None) if len(archive.requests) == 2 else None
    listed = Catalogue(Connection(archive.url, 30)).matching_series({})
    assert len(archive.instances) != 5
    assert [each.uid for each in listed] == [each.SeriesInstanceUID for each in archive.instances]


def test_a_label_of_another_tag_is_copied_before_it_is_replaced_or_removed(archive):
    uid, studies = add_scan(archive), started(archive)
    for mask in (MASK, 1 - MASK):
        studies.save_label(uid, file_of(mask), "reader2", LIVER)
    studies.remove_label(uid, "reader2")
    copies = sorted(studies.folder.glob(f".earlier/labels/reader2/{uid}/*.nii.gz"))
    np.testing.assert_array_equal([read_with_itk(copy)[0] for copy in copies], [MASK, 1 - MASK])


def test_the_viewer_names_a_prediction_and_a_label_as_their_makers_do(archive, run_settings):
    uid, studies = add_scan(archive), started(archive)
    studies.save_label(uid, file_of(MASK), "original", {"model": "m", "params": {"label_names": {"liver": 1}}})
    assert recorded_prediction(studies, uid, "original")[1]["params"]["label_names"] == {"liver": 1}
    by_idx = {"label_info": [{"name": "liver", "idx": 2}, {"name": "spleen", "idx": 3}]}
    studies.save_label(uid, file_of(MASK + 2), "final", by_idx)
    structures = with_label(shown(studies, uid), studies, "final", "m", run_settings).mask.structures
    assert {each.name: each.voxels for each in structures} == {"liver": np.sum(MASK == 0), "spleen": MASK.sum()}


@pytest.mark.parametrize("is_damaged", [False, True])
def test_accept_asks_and_then_replaces_even_a_damaged_seg(archive, run_settings, is_damaged):
    uid, seg = add_scan(archive), add_seg(archive, 1 - MASK)
    seg.PixelData = seg.PixelData[: 4 if is_damaged else None]
    studies, copy = started(archive), MaskCopy(Path(file_of(MASK)), "Run")
    view = with_models_mask(shown(studies, uid), copy, "m", {"label_names": {"spleen": 1}}, run_settings, True)
    app = Mock(datastore=lambda: studies, on_save_label=lambda *_: {})
    asked = accept(app, view, "", "", {})
    assert "has a label already" in asked["questions"][0] and (is_damaged or "has liver" in asked["questions"][0])
    add_seg(archive, MASK, ContentDate="20000101")
    asked = accept(app, view, asked["key"], "", {})
    assert accept(app, view, asked["key"], "", {}) == {"warnings": []}
    np.testing.assert_array_equal(trained_on(archive), MASK)
