"""A submitted label becomes a SEG with its names, on any grid, and comes back as a file for Slicer."""

from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.volumes.dicom.label_files import read_label_file
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from lowmem_app.datastore.archive_labels import write_seg_as_nrrd, write_submit_as_seg
from tests.dicom_output.helpers import FORMS, NAMES, SHAPE, awkward_masks, read_back, series
from tests.support.programs import dciodvfy_errors

SEG, SCAN = Path("seg.dcm"), Path("scan")
VALUES = np.random.default_rng(0).choice(np.array([0, 1, 3], np.uint8), SHAPE)


def submit(label, info=None, declared=(), replaces=None):
    with Cache() as cache:
        return write_submit_as_seg(SEG, label, info or {}, open_volume(SCAN), declared, replaces or {}, cache)


def plain(voxels=VALUES, name="label.nii.gz"):
    write_volume(Path(name), open_volume(SCAN).geometry, np.uint8, [voxels])
    return Path(name)


def named(*names, idx=None):
    return {"label_info": [{"name": name, "idx": n} for n, name in zip(idx or range(1, 99), names, strict=False)]}


def assert_segments(expected):
    masks, names = read_back(SEG, SCAN)
    assert names == list(expected)
    np.testing.assert_array_equal(masks, list(expected.values()))


@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)))
def test_a_label_in_any_order_of_axes_lies_on_its_slices(seed, form):
    FORMS[form](SCAN)
    random, scan = np.random.default_rng(seed), open_volume(SCAN)
    turn = np.column_stack([random.permutation(3), random.choice([-1, 1], 3)])
    turned = nibabel.Nifti1Image(VALUES, scan.geometry.voxel_to_world).as_reoriented(turn)
    write_volume(label := Path("label.nrrd"), Geometry(turned.shape, turned.affine), "u1", [np.array(turned.dataobj)])
    assert submit(label, named("liver", "empty", "Läsion", idx=(1, 3, 4))) == []  # Slicer's idx skip the background.
    assert_segments({"liver": VALUES == 1, "empty": VALUES == 2, "Läsion": VALUES == 3})


def test_a_label_is_a_valid_seg_that_a_person_stands_for():
    series(SCAN)
    submit(plain(), named("a", "b", "c"), replaces={"1.2.3": "1.2"})
    file, seg = read_label_file(SEG), highdicom.seg.segread(SEG)
    assert not file.is_ours and not file.is_automatic and "Not reviewed" not in seg.ContentDescription
    assert [item.SeriesInstanceUID for item in seg.RelatedSeriesSequence] == ["1.2.3"]
    assert dciodvfy_errors(SEG) == []


def test_an_accepted_mask_is_a_label_that_names_its_model():
    series(SCAN)
    submit(plain(), named("a", "b", "c") | {"accepted_in_review": {"model": "phantom model"}})
    assert not read_label_file(SEG).is_ours and read_label_file(SEG).is_automatic
    assert {each.SegmentAlgorithmName for each in pydicom.dcmread(SEG).SegmentSequence} == {"phantom model"}


def test_cropped_layers_keep_their_overlap_there_and_back():
    series(SCAN)
    masks, scan = awkward_masks(), open_volume(SCAN)
    stored = np.array([*masks, ~masks[0]], np.uint8)[..., 1:-1]  # Slicer crops to the segments.
    shifted = scan.geometry.voxel_to_world @ nibabel.affines.from_matvec(np.eye(3), (0, 0, 1))
    layers = {name: layer for layer, name in enumerate([*NAMES, "background"])}
    options = {"segments": dict.fromkeys(layers, 1), "layers": layers}
    write_volume(label := Path("label.seg.nrrd"), Geometry(stored.shape[1:], shifted), "u1", [stored], **options)
    assert submit(label, named("these", "do not count")) == []
    assert_segments(dict(zip(NAMES, masks, strict=True)))

    with Cache() as cache:
        assert write_seg_as_nrrd(Path("back.seg.nrrd"), [SEG], scan, cache) == NAMES
    image = sitk.ReadImage("back.seg.nrrd")
    for number, (name, mask) in enumerate(zip(NAMES, masks, strict=True)):
        stated, layer, value = (image.GetMetaData(f"Segment{number}_{key}") for key in ("Name", "Layer", "LabelValue"))
        assert stated == name
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image).T[int(layer)] == int(value), mask)


@pytest.mark.parametrize(
    ("info", "declared", "expected"),
    [
        (named("c", "a", idx=(3, 1)), [], {"c": VALUES == 3, "a": VALUES == 1}),
        (named("Liver", "b", "liver"), [], {"Liver": VALUES > 0, "b": VALUES == 2}),
        (named("a", "background", " "), [], {"a": VALUES == 1, "Segment_3": VALUES == 3}),
        ({}, [{"a": 1, "c": 3}, {"A": 1}], {"a": VALUES == 1, "c": VALUES == 3}),
    ],
)
def test_values_are_named_as_train_would_name_them(info, declared, expected):
    series(SCAN)
    submit(plain(), info, declared)
    assert_segments(expected)


@pytest.mark.parametrize(("info", "declared"), [(named("a", "b"), []), ({}, [{"a": 1, "b": 3}, {"c": 3}])])
def test_no_name_is_guessed(info, declared):
    series(SCAN)
    with pytest.raises(LowmemError, match=r"Nothing names the label's value\(s\) 3"):
        submit(plain(), info, declared)
    assert not SEG.exists()


def test_an_empty_label_says_that_its_structures_are_absent():
    series(SCAN)
    (warning,) = submit(plain(0 * VALUES), named("a", "b"))
    assert "is empty" in warning and not any(pydicom.dcmread(SEG).PixelData)
    assert_segments({"a": VALUES == 2, "b": VALUES == 2})
