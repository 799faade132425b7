"""A search for scans reports all that it leaves out, and gives each scan a name of its own."""

import shutil
import unicodedata
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import lowmem
from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.cli import main
from lowmem.volumes.files import open_label, open_volume
from lowmem.volumes.search import find_scans, scans_at
from tests.support import balls
from tests.support.dicom_forms import AFFINE, VOXELS, as_enhanced, clean, edit_all
from tests.support.helpers import CONVOLUTION, blobs, make_model, publish_random_weights, read_with_itk, save_nifti
from tests.volumes.helpers import assert_reads_as


@pytest.fixture
def segment(tmp_path):
    """Return a function that runs the command, and gives its status and the depth of each mask."""
    balls.publish_knowing_weights(make_model(tmp_path, **balls.SETTINGS))

    def run(*arguments, output="out"):
        status = main(["segment", *arguments, "--model", "m", "-o", output])
        return status, {path.name: read_with_itk(path)[0].shape[2] for path in Path(output).glob("*.n*")}

    return run


def series(folder, depth, **tags):
    return edit_all(clean(Path(folder), seed=depth, voxels=VOXELS[..., :depth]), **tags)


def test_every_scan_of_a_tree_gets_a_mask_and_the_rest_is_reported(segment, caplog):
    series("in/A/CT/image", 3)
    series("in/B/CT/image", 4)
    series("in/B/scout", 2, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    as_enhanced(series("in/tmp", 5), Path("in/whole.dcm"))
    nib.save(nib.Nifti1Pair(VOXELS[..., :6], AFFINE), "in/pair.hdr")
    save_nifti("in/t1.nii.gz_crop.nii.gz", VOXELS[..., :7]).rename("in/t1.nii.gz_crop.NII.GZ")
    save_nifti("in/older/nested.nii", VOXELS)
    Path("in/photo.png").write_bytes(b"\x89PNG")
    Path("in/A/up").symlink_to("..")
    masks = {"A_CT_image.nrrd": 3, "B_CT_image.nrrd": 4, "in.nrrd": 5, "pair.nrrd": 6, "t1.nii.gz_crop.NII.GZ": 7}
    assert segment("in") == (0, masks)
    assert all(word in caplog.text for word in ("scout", "nested.nii", "photo.png"))
    assert "pair.img" not in caplog.text


def test_equal_names_get_the_folders_that_differ(segment):
    series("A/CT/image", 3)
    series("B/CT/image", 4)
    assert segment("A/CT/image", "B/CT/image") == (0, {"A_CT_image.nrrd": 3, "B_CT_image.nrrd": 4})
    assert segment("A", "B", "A/CT", output="again") == (0, {"A_CT_image.nrrd": 3, "B_CT_image.nrrd": 4})


def test_a_folder_for_each_case_can_be_resumed_in_place(segment):
    for depth in (3, 4):
        save_nifti(f"in/s{depth}/ct.nii.gz", VOXELS[..., :depth])
        save_nifti(f"in/s{depth}/segmentations/liver.nii.gz", VOXELS[..., :depth])
    for _ in range(2):
        assert segment("in", "--resume", output="in/out") == (0, {"s3_ct.nii.gz": 3, "s4_ct.nii.gz": 4})


def test_one_of_several_series_is_chosen_from_a_list(segment, capsys, caplog):
    series("cd", 3, PatientID="P/1", SeriesNumber=2, SeriesDescription="../Venös 1.0")
    for path in series("other", 4, PatientID="P2", SeriesNumber=2):
        path.rename(f"cd/B{path.name}")
    status, masks = segment("cd")
    assert (status, {name[:-12]: depth for name, depth in masks.items()}) == (0, {"P-1_2_Venös-1-0": 3, "P2_2": 4})

    assert main(["segment", "cd", "--model", "m", "-o", "one.nrrd"]) == 1
    (line,) = [line for line in (capsys.readouterr().err + caplog.text).splitlines() if "4 slices" in line][:1]
    assert main(["segment", line.split()[0], "--model", "m", "-o", "one.nrrd"]) == 0
    assert read_with_itk("one.nrrd")[0].shape[2] == 4
    with pytest.raises(LowmemError, match="several DICOM series") as refusal:
        open_volume(Path("cd"))
    assert line in str(refusal.value)


def test_a_folder_without_one_readable_slice_fails_by_name(segment, caplog):
    series("in/good", 3)
    for path in series("in/bad", 4):
        path.write_bytes(path.read_bytes()[:300])
    assert segment("in") == (1, {"good.nrrd": 3})
    assert "No mask for bad" in caplog.text


@pytest.mark.parametrize("is_copy", [True, False], ids=["a copy", "another patient"])
def test_folders_with_one_uid_need_not_be_one_series(tmp_path, is_copy):
    series(tmp_path / "in" / "a", 3, ImagePositionPatient=lambda k: [0, 0, k])
    shutil.copytree(tmp_path / "in" / "a", tmp_path / "in" / "b")
    if not is_copy:
        edit_all(sorted((tmp_path / "in" / "b").iterdir()), ImagePositionPatient=lambda k: [0, 0, 3 + k])
    assert [(scan.name, scan.summary) for scan in find_scans(tmp_path / "in").scans] == [
        ("a", "CT, 3 slices"),
        ("b", "CT, 3 slices"),
    ]


def test_each_path_that_is_found_opens_its_own_series(tmp_path):
    """One series is spread over two folders, and shares one of them."""
    spread, _ = series(tmp_path / "cd" / "1", 6), series(tmp_path / "cd" / "2", 4)
    for path in spread[3:]:
        path.rename(tmp_path / "cd" / "2" / f"B{path.name}")
    assert sorted(open_volume(scan.path).geometry.shape[2] for scan in find_scans(tmp_path).scans) == [4, 6]


def test_names_fit_a_file_system(segment):
    for depth in (3, 4):
        series(f"in/{'a' * 100}/{depth}/{'b' * 100}/{'ç' * 50}", depth)
    status, masks = segment("in")
    assert (status, sorted(masks.values())) == (0, [3, 4])


def test_names_are_composed(tmp_path):
    save_nifti(tmp_path / "in" / unicodedata.normalize("NFD", "Müller.nii"), VOXELS)
    series(tmp_path / "in" / unicodedata.normalize("NFD", "Öz"), 3)
    assert [scan.name for scan in find_scans(tmp_path / "in").scans] == ["Müller", "Öz"]


def test_a_file_for_each_channel_is_one_scan_for_a_model_with_channels(tmp_path):
    voxels = blobs((12, 10, 8, 2)) * np.float32([1, 0.5])
    save_nifti("in/case_0000.nii.gz", voxels[..., 0].astype(np.int16), AFFINE)
    save_nifti("in/case_0001.nii.gz", voxels[..., 1], AFFINE)
    assert_reads_as(Path("in/case.nii.gz"), voxels, AFFINE)
    for channels, masks in [(2, ["case.nii.gz"]), (1, ["case_0000.nii.gz", "case_0001.nii.gz"])]:
        publish_random_weights(make_model(tmp_path, network=CONVOLUTION | {"in_channels": channels}))
        assert main(["segment", "in", "--model", "m", "-o", f"out{channels}"]) == 0
        assert sorted(path.name for path in Path(f"out{channels}").iterdir()) == masks
    save_nifti("in/case_0001.nii.gz", voxels[..., 1])
    with pytest.raises(LowmemError, match=r"case_0001.* different grids"):
        open_volume(Path("in/case.nii.gz"))


def test_a_file_for_each_structure_is_one_label(tmp_path):
    masks = {"liver": VOXELS > 30, "spleen": VOXELS < -10}
    save_nifti("parts/liver.nii.gz", masks["liver"] * np.uint8(255), AFFINE)
    save_nifti("parts/spleen.nii", masks["spleen"].astype(np.float32), AFFINE)
    save_nifti("parts/both.nii", np.uint8(masks["liver"] + 2 * masks["spleen"]), AFFINE)
    with pytest.raises(LowmemError, match=r"both\.nii holds several values"):
        Cache().label(Path("parts"))
    label = open_label(Path("parts"), only=masks)
    found = {label.segment_names[channel, 1]: slab == 1 for channel, _, slab in label.read_slabs([VOXELS.shape[2]])}
    np.testing.assert_equal(found, masks)
    for name, mask in masks.items():
        assert Cache().label(Path("parts"), only=[name]).voxel_counts[1] == mask.sum()


def test_a_seg_nrrd_has_the_names_and_python_says_when_it_numbers_otherwise(tmp_path):
    model = make_model(tmp_path, **balls.SETTINGS | {"labels": "liver:5,spleen:2,lesion:3"})
    balls.publish_knowing_weights(model)
    scan = save_nifti("scan.nii", VOXELS, AFFINE)
    assert main(["segment", "scan.nii", "--model", "m", "-o", "x.seg.nrrd"]) == 0
    assert open_volume(Path("x.seg.nrrd")).segment_names == {(0, 5): "liver", (0, 2): "spleen", (0, 3): "lesion"}
    (note,) = lowmem.segment(scan, model, "x.seg.nrrd").notes
    assert "liver is 1" in note
    assert "writes 5" in note
    assert open_volume(Path("x.seg.nrrd")).segment_names[0, 1] == "liver"
    assert [lowmem.segment(scan, model, "x.nii", declared_values=chosen).notes for chosen in (True, False)] == [[], []]


def test_the_labels_and_records_of_a_studies_folder_are_not_reported_as_left_out(studies, caplog):
    for name in ("datastore_v2.json", "notes.txt"):
        (studies / name).write_text("{}")
    assert len(scans_at(studies)) == 4
    assert [name in caplog.text for name in ("notes.txt", "datastore_v2.json", "final")] == [True, False, False]
