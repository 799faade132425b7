"""A batch ends with a table and a page, which are the same however often it was cut short."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import lowmem
from lowmem.batch import worker
from lowmem.utils.colours import class_colour
from tests.batch.conftest import read_table, write_model, write_scan
from tests.support.cohort import shared_cohort
from tests.support.helpers import affine_for, read_with_itk, save_nifti

SEGMENT = "segment scans --model m.yaml -o masks --statistics table.csv"


def write_scans(count):
    return [write_scan(Path("scans") / f"s{n}.nii.gz", large=5 + n % 2, seed=n) for n in range(count)]


def sections(page):
    """Return the page's titles and the names of its scans, in their order."""
    return re.findall(r"<h[23][^>]*>(.*?)(?: <small>.*)?</h[23]>", Path(page).read_text(encoding="utf-8"))


def test_the_table_has_a_row_for_each_scan_and_structure_and_one_for_a_failure(command):
    scan = write_scan(Path("scans/a.nii.gz"), small=0)
    Path("scans/b.nii.gz").touch()
    assert "1 of 2 scan(s)" in command(SEGMENT, status=1)
    absent, found, failed = read_table("table.csv")
    values = read_with_itk(scan)[0][read_with_itk("masks/a.nii.gz")[0] == 300]
    figures = [float(found[name]) for name in ("voxels", "volume_ml", "components", "mean", "std", "min", "max")]
    assert figures == pytest.approx([216, 1.728, 1, values.mean(), values.std(ddof=1), values.min(), values.max()])
    assert (found["scan"], found["structure"], found["touches_edge"], found["error"]) == ("a", "large", "False", "")
    assert (absent["structure"], absent["volume_ml"], absent["components"], absent["mean"]) == ("small", "0.0", "0", "")
    assert (failed["scan"], failed["volume_ml"], "is empty" in failed["error"]) == ("b", "", True)


def test_one_scan_gets_json_and_leaves_nothing_else(command, tmp_path):
    write_scan(Path("a.nii.gz"))
    command("segment a.nii.gz --model m.yaml -o out/a.nrrd --statistics out/a.json")
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.json", "a.nrrd"]
    table = json.loads(Path("out/a.json").read_bytes())
    assert (table["format"], [row["voxels"] for row in table["rows"]]) == (1, [27, 216])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nifti", "seg-nrrd", "per-structure"])
def test_a_kill_before_or_after_a_record_and_resume_give_the_same_table(command, monkeypatch, format):
    write_model(Path(), "{a/b: 7, large: 300}")
    write_scans(3)
    line = f"{SEGMENT} --format {format} --contiguous"
    command(line.replace("masks", "whole").replace("table", "whole"))
    write_record, calls = worker.write_record, iter(range(9))

    def killed_at_the_second(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        write_record(*arguments)

    monkeypatch.setattr(worker, "write_record", killed_at_the_second)
    command(line, status=130)
    assert not Path("table.csv").exists()
    assert "Skipped 2 scan(s)" in command(f"{line} --resume")
    assert Path("table.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert next(calls) == 4  # The first scan was not measured again.


def test_resume_measures_a_mask_that_has_been_corrected(command):
    write_scans(2)
    command(SEGMENT)
    mask = nib.load("masks/s1.nii.gz")
    save_nifti("masks/s1.nii.gz", np.where(np.asarray(mask.dataobj) == 7, np.uint16(0), mask.dataobj), mask.affine)
    command(f"{SEGMENT} --resume")
    assert [row["voxels"] for row in read_table("table.csv")] == ["27", "125", "0", "216"]
    assert "has been changed" in Path("masks.review.html").read_text(encoding="utf-8")


def test_resume_tells_other_weights_and_a_moved_scan_from_another_scan(command):
    write_scans(2)
    command(SEGMENT)
    before = read_table("table.csv")
    write_model(Path(), levels=(0, 101, 200))
    Path("scans").rename("moved")
    assert "Other weights have made the masks of s0" in command(f"{SEGMENT} --resume".replace("scans", "moved"))
    assert read_table("table.csv") == before
    write_scan(Path("scans/s0.nii.gz"), seed=9)
    assert "the mask of another scan" in command(f"{SEGMENT} --resume", status=1)
    assert [row["volume_ml"] for row in read_table("table.csv")] == [""]


@pytest.mark.slow
def test_resume_refuses_a_mask_in_dicom_that_refers_to_another_series(command):
    first, second = (study.ct.folder for study in shared_cohort()[1][:2])
    command(f"segment {first} --model m.yaml -o mask.dcm")
    assert "another scan" in command(f"segment {second} --model m.yaml -o mask.dcm --resume --statistics t.csv", 1)


@pytest.mark.slow
def test_the_page_shows_failures_outliers_and_warnings_first_and_names_stay_text(command):
    write_model(Path(), "['=1+1', '<script>']")
    scans = write_scans(7)
    write_scan(scans[4], large=1)
    write_scan(scans[5], small=0)
    voxels = np.asarray(nib.load(scans[6]).dataobj).astype(np.float32)
    voxels[-1, -1, -1] = np.nan
    save_nifti(scans[6], voxels, nib.load(scans[6]).affine)
    Path("scans/z&.nii.gz").touch()
    batch = lowmem.segment_batch("scans", lowmem.load_model("m.yaml"), "masks", statistics="table.csv")

    assert (list(batch.failed), len(batch.masks), batch.skipped) == (["z&"], 7, [])
    first = ["Failed", "z&amp;", "Outlying volumes", "s4", "s5", "Warnings", "s6"]
    assert sections(batch.review) == [*first, "Nothing stands out", "s0", "s1", "s2", "s3"]
    page = batch.review.read_text(encoding="utf-8")
    assert page.count('<ul class="legend">\n<li><svg class="swatch"') == page.count("<img") > 0
    assert "&lt;script&gt; has 0.008 mL" in page
    assert "=1+1 was not found, though it was in 6 of 7 scans" in page
    assert "<script" not in page
    pictures = re.findall(r'base64,([^"]*)', page)
    assert [Image.open(io.BytesIO(base64.b64decode(each))).width > 900 for each in pictures] == [True] * 7
    assert read_table("table.csv")[0]["structure"] == "'=1+1"


def test_the_folder_holds_only_masks_and_the_page_lies_beside_it_or_where_it_is_asked_for(command, monkeypatch):
    write_scans(2)
    command("segment scans --model m.yaml -o out/masks --skip-review")
    assert [path.name for path in Path("out").iterdir()] == ["masks"]
    command("segment scans --model m.yaml -o out/masks --resume")
    assert sorted(path.name for path in Path("out/masks").iterdir()) == ["s0.nii.gz", "s1.nii.gz"]
    assert Path("out/masks.review.html").read_text(encoding="utf-8").count("was there already") == 1
    Path("here").mkdir()
    monkeypatch.chdir("here")
    assert "--review FILE" in command("segment ../scans --model ../m.yaml -o . --statistics t.csv")
    command("segment ../scans --model ../m.yaml -o . --resume --review page.html")
    assert (len(read_table("t.csv")), len(sections("page.html")), list(Path("..").glob("*here.*"))) == (4, 3, [])


def test_two_scans_of_one_name_keep_their_own_rows(command):
    write_scan(Path("scans/a.nii.gz"), small=2)
    write_scan(Path("scans/a.nii"))
    command(SEGMENT)
    assert [(row["scan"], row["voxels"]) for row in read_table("table.csv")[::2]] == [
        ("a.nii", "27"),
        ("a.nii.gz", "8"),
    ]


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SLA"])
def test_a_preview_shows_the_patients_right_on_the_left_and_goes_with_its_mask(command, codes):
    voxels = np.zeros((20, 20, 20), np.int16)
    voxels[14:18, 14:18, 14:18] = 200  # right, anterior and superior
    turn = nib.orientations.ornt_transform(nib.orientations.axcodes2ornt("RAS"), nib.orientations.axcodes2ornt(codes))
    nib.save(nib.Nifti1Image(voxels, affine_for()).as_reoriented(turn), "scan.nii")
    assert "mask.preview.png" in command("segment scan.nii --model m.yaml -o out/mask.nii --preview")
    picture = np.array(Image.open("out/mask.preview.png"))
    for view in np.array_split(picture[:-30], 3, axis=1):
        assert (np.argwhere((view == class_colour(2)).all(axis=2)) < np.array(view.shape[:2]) / 2).all()
        assert (view == class_colour(2)).all(axis=2).sum() > 200
    command("segment scan.nii --model m.yaml -o out/mask.nii --overwrite")
    assert [path.name for path in Path("out").iterdir()] == ["mask.nii"]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "ending"), [("dicom-seg", ".seg.dcm"), ("rtstruct", ".rtstruct.dcm")])
def test_masks_in_dicom_give_the_table_of_the_run_when_they_are_read_back(command, format, ending):
    write_model(Path(), "[kidney_left, kidney_right, vertebra]", (20, 150, 300, 600))
    studies = shared_cohort()[1]
    line = f"segment {studies[0].ct.folder} {studies[3].ct.folder} --model m.yaml -o masks --format {format}"
    command(f"{line} --statistics run.csv")
    assert len(list(Path("masks").glob(f"*{ending}"))) == 2
    first = read_table("run.csv")[0]
    assert (first["patient"], first["unit"]) == (studies[0].patient_id, "HU")
    assert int(first["voxels"]) == studies[0].mask("kidney_left").sum()
    shutil.rmtree(".masks.records")
    command(f"{line} --statistics resumed.csv --resume")
    assert read_table("resumed.csv") == read_table("run.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o masks --statistics table.xlsx", "ends in .csv or .json"),
        ("-o masks --statistics m.yaml/table.csv", "no folder that you may write to"),
        ("-o masks --review m.yaml", "ends in .html"),
        ("-o a.nrrd --format nifti", "End it in .nii.gz"),
        ("-o a.nrrd --format dicom-seg", "End it in .dcm"),
        ("-o a.dcm --format nrrd", "End it in .nrrd"),
        ("-o masks --format rtstruct --per-structure", "one of the two"),
        ("-o a.dcm", "DICOM"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_run(command, tmp_path, options, message):
    write_scan(Path("scan.nii.gz"))
    assert message in command(f"segment scan.nii.gz --model m.yaml {options}", status=1)
    assert not list(tmp_path.glob("default-cache/*/scan-*"))
