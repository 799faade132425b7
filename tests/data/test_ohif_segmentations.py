"""A SEG from OHIF is used with a warning. `tests/app/ohif_page.py` checks these tags against OHIF's own file."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

import lowmem
from lowmem.cli import main
from lowmem.data.cached_cases import cache_case
from lowmem.dicom_output import seg
from tests.dicom_output.helpers import written
from tests.support.contours import box, read_masks, write_rtstruct, write_seg
from tests.support.dicom_forms import AFFINE, clean, edit_all
from tests.support.helpers import make_model, write_dicom_seg

OHIF = {"Manufacturer": "Unspecified", "ManufacturerModelName": "Unspecified", "SoftwareVersions": "0"}
WARNING = "has the tags of a segmentation from OHIF"
LIVER = np.zeros((8, 8, 4), bool)
LIVER[2:6, 1:5, 1:3] = True


def export(name, seed=0, **tags):
    """Write a scan and its label, which has no extension, as OHIF names a download."""
    slices = clean(Path("export", name), seed, 100.0 * LIVER)
    edit_all(slices, PatientID=f"PHANTOM-{seed}")
    return write_seg(Path("export", f"Segmentation of {name}"), slices, AFFINE, {"liver": LIVER}, **tags)


def model_for(folder):
    return make_model(folder, labels="liver", roi_size=8, spacing=1, max_epochs=1, steps_per_epoch=1, val_split=0)


def by_highdicom(path, slices):
    sources = [pydicom.dcmread(file) for file in slices]
    for source in sources:
        source.update(dict.fromkeys(["PatientName", "PatientBirthDate", "PatientSex", "StudyID", "StudyDate"], ""))
        source.update(dict.fromkeys(["StudyTime", "AccessionNumber"], ""))
    liver = highdicom.seg.SegmentDescription(1, "liver", codes.SCT.Organ, codes.SCT.Liver, "MANUAL")
    identity = [highdicom.UID(), 1, highdicom.UID(), 1, "Unspecified", "Unspecified", "1.0", "1"]
    highdicom.seg.Segmentation(sources, LIVER.T, "BINARY", [liver], *identity).save_as(path)


def through_dcmjs(path, slices):
    """An anonymiser that is built on dcmjs names itself only in the file's meta information."""
    whole = pydicom.dcmread(write_seg(path, slices, AFFINE, {"liver": LIVER}, Manufacturer="QIICR"))
    whole.file_meta.ImplementationVersionName = "dcmjs-0.0"
    whole.save_as(path)


OTHER_WRITERS = {
    "ours": lambda path, slices: written(seg.write_seg, path, slices[0].parent, LIVER[None], ["liver"]),
    "highdicom": by_highdicom,
    "pydicom-seg": lambda path, slices: write_dicom_seg(path, slices, {"liver": LIVER}),
    "no equipment": lambda path, slices: write_seg(path, slices, AFFINE, {"liver": LIVER}),
    "through dcmjs": through_dcmjs,
    "contours": lambda path, slices: write_rtstruct(path, slices, AFFINE, {"liver": [box((2, 6), (1, 5), 1)]}, **OHIF),
}


@pytest.mark.slow
def test_train_evaluate_and_stats_name_the_file_from_ohif_and_no_other(tmp_path, caplog):
    label, model = export("a", **OHIF), model_for(tmp_path)
    export("b", seed=1)
    for _ in range(2):  # The second Train finds the label in the cache.
        result = lowmem.train(model, "export")
        assert not result.skipped
        (note,) = (note for note in result.notes if WARNING in note)
        assert note.startswith(f"{label} (SEG) {WARNING}")
    assert note in json.loads(next(tmp_path.rglob("train_stats.json")).read_text())["warnings"]
    assert note in next(tmp_path.rglob("report.html")).read_text(encoding="utf-8")

    caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert list(lowmem.evaluate(model, "export").by_case) == ["a", "b"]
    assert main(["stats", "export/a", "export/b", "--masks", "export", "-o", "volumes.csv"]) == 0
    assert [message for message in caplog.messages if WARNING in message] == [note, note]


def test_the_warning_begins_with_the_title_of_a_case_from_an_archive(tmp_path):
    label = export("1.2.3", **OHIF, SeriesDescription="Research Derived series", ContentDate="20240115")
    (case,) = lowmem.find_cases("export")
    (note,) = cache_case(replace(case, title="PHANTOM-0, CT"), model_for(tmp_path).configured).notes
    assert note.startswith(f"PHANTOM-0, CT: {label} (SEG Research Derived series, 20240115) {WARNING}")


@pytest.mark.parametrize("writer", OTHER_WRITERS)
def test_other_programs_files_get_no_warning(writer):
    OTHER_WRITERS[writer](Path("label.dcm"), clean(Path("scan"), voxels=100.0 * LIVER))
    masks, notes = read_masks("label.dcm", "scan")
    assert masks["liver"].any() and notes == ""
