"""DICOM as it arrives gives the clean series' voxels, or a message that names the cause."""

import os
import shutil
import sys

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.volumes.files import open_volume
from lowmem.volumes.search import find_scans
from sample_data.dicom import write_series
from tests.support.dicom_forms import (
    AFFINE,
    VOXELS,
    as_enhanced,
    at_heights,
    clean,
    cut,
    dataset,
    edit,
    edit_all,
    moved,
    recode,
    segmentation,
    without_preamble,
)
from tests.support.helpers import blobs, read_with_itk
from tests.volumes.helpers import assert_reads_as, voxels_of

CORONAL = [1, 0, 0, 0, 0, -1]


def beside(paths, name, **tags):
    """Write another file, made from the first slice."""
    return edit(paths[0], paths[0].with_name(name), SOPInstanceUID=uid.generate_uid(), **tags)


def no_image(paths, name, sop_class):
    return beside(paths, name, SOPClassUID=sop_class, PixelData=None, Rows=None, Columns=None, Modality=None)


def damaged_report(paths):
    report = pydicom.dcmread(no_image(paths, "IM0100", uid.BasicTextSRStorage))
    report.save_as(report.filename, write_like_original=False)
    cut(paths[0].with_name("IM0100"), 420)


def in_the_syntax_of_ge(path):
    """Rewrite the file as implicit and little-endian, except for its pixels."""
    edit(recode(path, uid.ImplicitVRLittleEndian), PixelData=pydicom.dcmread(path).pixel_array.byteswap().tobytes())
    path.write_bytes(path.read_bytes().replace(b"1.2.840.10008.1.2\0", b"1.2.840.113619.5.2"))


SAME = {
    "an index": lambda paths: no_image(paths, "DIRFILE", uid.MediaStorageDirectoryStorage),
    "a report": lambda paths: no_image(paths, "IM0100", uid.XRayRadiationDoseSRStorage),
    "a cut report": damaged_report,
    "a maker's own data": lambda paths: no_image(paths, "XX0001", "1.3.46.670589.11.0.0.12.2"),
    "a dose grid": lambda paths: beside(paths, "IM0100", SOPClassUID=uid.RTDoseStorage, Modality="RTDOSE"),
    "a grey dose screen": lambda paths: beside(
        paths, "IM0100", ImageType=["DERIVED", "SECONDARY"], ImagePositionPatient=None, PixelSpacing=None
    ),
    "a screenshot": lambda paths: beside(
        paths, "IM0100", SOPClassUID=uid.SecondaryCaptureImageStorage, ImagePositionPatient=None
    ),
    "a colour picture": lambda paths: beside(paths, "IM0100", SamplesPerPixel=3, Columns=6),
    "a localizer": lambda paths: beside(paths, "IM0100", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
    "a reference image": lambda paths: beside(paths, "IM0100", ImageOrientationPatient=CORONAL),
    "a slice of another series": lambda paths: beside(paths, "IM0100", SeriesInstanceUID="1.2", SeriesNumber=9),
    "a viewer's files": lambda paths: [paths[0].with_name(name).touch() for name in ("LOCKFILE", "IM0001.jpg")],
    "a copy": lambda paths: shutil.copy(paths[4], paths[4].with_name("IM0004 - Copy")),
    "a second export": lambda paths: [
        recode(edit(path, path.with_suffix(".2"), SOPInstanceUID=uid.generate_uid()), "RLE") for path in paths
    ],
    "few tags": lambda paths: edit_all(
        paths, **dict.fromkeys(["Modality", "SeriesInstanceUID", "PatientID", "InstanceNumber", "SliceThickness"])
    ),
    "no class": lambda paths: edit_all(paths, SOPClassUID=None, SamplesPerPixel=None, PhotometricInterpretation=None),
    "emptied tags": lambda paths: edit_all(paths, Modality="", InstanceNumber="", SliceThickness="", ImageType=""),
    "a series UID for each file": lambda paths: edit_all(paths, SeriesInstanceUID=lambda k: f"1.2.{k}"),
    "a slice without the series' UID": lambda paths: edit(paths[-1], SeriesInstanceUID=None),
    "a slice without the patient": lambda paths: edit(paths[-1], PatientID=""),
    "a patient for each file": lambda paths: edit_all(paths, PatientID=str),
    "a dose page with a size": lambda paths: beside(
        paths, "IM0100", SeriesInstanceUID="1.2", ImageType=["DERIVED", "SECONDARY"], ImagePositionPatient=None
    ),
    "names with a leading dot": lambda paths: [path.rename(path.with_name(f".CT.{path.name}.IMA")) for path in paths],
    "GE's own syntax": lambda paths: list(map(in_the_syntax_of_ge, paths)),
    "spread, with a copy": lambda paths: (
        shutil.copy(paths[2], paths[2].with_name("key")),
        moved([*paths, paths[2].with_name("key")], lambda k: f"D{k // 5}"),
    ),
    "multi-frame without its count": lambda paths: edit(as_enhanced(paths, paths[0]), NumberOfFrames=None),
    "one instance UID for all": lambda paths: edit_all(paths, SOPInstanceUID="1.2"),
    "a distance of zero": lambda paths: edit_all(paths, SpacingBetweenSlices=0, SliceThickness=0),
    "no preamble": lambda paths: [without_preamble(path, keeps_meta=k % 2) for k, path in enumerate(paths)],
    "nested": lambda paths: moved(paths, lambda k: "DICOM/PA1/ST1/SE1"),
    "a new folder after four files": lambda paths: moved(paths, lambda k: f"DICOM/{k // 4:08d}"),
    "a folder for each file": lambda paths: moved(paths, str),
    "multi-frame": lambda paths: as_enhanced(paths, paths[0].with_name("whole")),
    "multi-frame in two parts": lambda paths: [
        as_enhanced(paths[n::2], paths[0].with_name(f"part{n}")) for n in range(2)
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SAME)
def test_the_voxels_are_those_of_the_clean_series(tmp_path, form):
    SAME[form](clean(tmp_path / "ct"))
    assert_reads_as(tmp_path / "ct", VOXELS, AFFINE)
    volume = open_volume(tmp_path / "ct")
    assert volume.modality == "CT"
    assert ["IM0100" in note for note in volume.notes] == [True] * (form == "a reference image")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_files_with_latin_1_names(tmp_path):
    for path in clean(tmp_path / "ct"):
        recode(path, "RLE").rename(path.with_name(os.fsdecode(b"M\xfcller") + path.name))
    assert_reads_as(tmp_path / "ct", VOXELS, AFFINE)


PLAIN = [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian]


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [*PLAIN, "RLE", "JPEG", "JPEG2000"])
@pytest.mark.parametrize("is_multi_frame", [False, True])
def test_transfer_syntaxes(tmp_path, syntax, is_multi_frame):
    voxels = blobs((70, 64, 4))
    paths = write_series(tmp_path / "ct", voxels, AFFINE, slopes=True)
    paths = [as_enhanced(paths, tmp_path / "ct" / "whole.dcm")] if is_multi_frame else paths
    for path in paths:
        recode(path, syntax, fragments=3)
    assert_reads_as(paths[0] if is_multi_frame else tmp_path / "ct", voxels, AFFINE)
    cut(paths[-1], -40)
    with pytest.raises(LowmemError, match=f"{paths[-1].name} is damaged"):
        voxels_of(tmp_path / "ct")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_stored_values_become_what_itk_makes_of_them(tmp_path, seed):
    random = np.random.default_rng(seed)
    signed, inverted = seed // 2 % 2, seed // 4 % 2
    bits = 16 if seed % 2 or (signed and inverted) else 12  # ITK inverts no signed values of 12 bits
    tags = {
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": signed,
        "RescaleSlope": [1, 0.37][seed // 8],
    }
    tags["PhotometricInterpretation"] = f"MONOCHROME{2 - inverted}"
    paths = edit_all(clean(tmp_path / "ct"), PixelData=lambda _: random.bytes(VOXELS[..., 0].nbytes), **tags)
    expected = [sitk.GetArrayFromImage(sitk.ReadImage(str(path)))[0].T for path in paths]
    np.testing.assert_allclose(voxels_of(tmp_path / "ct"), np.stack(expected, -1), rtol=1e-5, atol=1e-2)


DAMAGE = {
    "emptied": lambda path: cut(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(2000)),
    "overwritten": lambda path: path.write_bytes(b"<html>" * 300),
    "a broken link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "without its position": lambda path: edit(path, ImagePositionPatient=None),
    "without its spacing": lambda path: edit(path, PixelSpacing=None),
    "with another spacing": lambda path: edit(path, PixelSpacing=[2, 2]),
    "with half a position": lambda path: edit(path, ImagePositionPatient=[1, 2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["IM{:04d}", "1.2.840.{}.77.dcm", "{:X}BC0F3A9"])
def test_an_unreadable_slice_at_the_end_is_named(tmp_path, damage, name):
    paths = [path.rename(path.with_name(name.format(7 + k))) for k, path in enumerate(clean(tmp_path / "ct"))]
    DAMAGE[damage](paths[-1])
    with pytest.raises(LowmemError, match=paths[-1].name):
        open_volume(tmp_path / "ct")


@pytest.mark.slow
@pytest.mark.parametrize("has_preamble", [True, False])
def test_a_slice_is_named_wherever_it_is_cut(tmp_path, has_preamble):
    last = clean(tmp_path / "ct", voxels=VOXELS[:3, :2, :3])[-1]
    if not has_preamble:
        without_preamble(last, keeps_meta=False)
    whole = last.read_bytes()
    for length in range(0, len(whole), 3):
        last.write_bytes(whole[:length])
        with pytest.raises(LowmemError, match=last.name):
            open_volume(tmp_path / "ct")


def test_a_damaged_slice_costs_only_its_own_series(tmp_path):
    clean(tmp_path / "all")
    others = [path.rename(tmp_path / "all" / f"B{path.name}") for path in clean(tmp_path / "b", seed=1)]
    cut(others[-1], -10)
    outcomes = []
    for scan in find_scans(tmp_path / "all").scans:
        try:
            outcomes.append(open_volume(scan.path).geometry.shape == VOXELS.shape)
        except LowmemError as error:
            outcomes.append(others[-1].name in str(error) and "refused")
    assert sorted(map(str, outcomes)) == ["True", "refused"]


@pytest.mark.slow
@pytest.mark.parametrize("spacing", [0.5, 0.625, 0.67, 1.25, 3.75])
def test_rounded_positions_give_the_even_grid(tmp_path, spacing):
    at_heights(tmp_path / "ct", 0.04 + spacing * np.arange(30), digits=1)
    volume = open_volume(tmp_path / "ct")
    assert (volume.geometry.shape[2], volume.notes) == (30, ())
    assert volume.geometry.spacing_mm[2] == pytest.approx(spacing, abs=0.1 / 29)


@pytest.mark.parametrize(
    "gaps",
    [[1] * 6 + [2] * 5, [5] * 4 + [2.5] * 7, [2.5] * 5 + [3.75] + [5] * 5, [4] * 5 + [1.1] + [7] * 4, [2, 3] * 4],
    ids=str,
)
def test_uneven_slices_are_interpolated_to_where_they_lie(tmp_path, gaps):
    heights = np.cumsum([0, *gaps])
    at_heights(tmp_path / "ct", heights)
    volume, voxels = open_volume(tmp_path / "ct"), voxels_of(tmp_path / "ct")
    on_grid = volume.geometry.voxel_to_world[2] @ [[0], [0], [1], [0]] * np.arange(voxels.shape[2])
    np.testing.assert_allclose(voxels[1, 2], 10 * on_grid, atol=0.6)
    assert on_grid[-1] == pytest.approx(heights[-1])
    assert on_grid[1] < 1.05 * min(gaps[0], gaps[-1])
    assert "interpolated" in volume.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("absent", [[1], [5], [10], [4, 5, 6], [3, 5], [3, 5, 7, 9], [2, 8]], ids=str)
@pytest.mark.parametrize("step", [1, -3])
def test_missing_slices_are_not_taken_for_thicker_ones(tmp_path, absent, step):
    kept = np.delete(np.arange(12), absent)
    paths = at_heights(tmp_path / "ct", 0.625 * kept, digits=1, numbers=(50 + step * kept).tolist())
    with pytest.raises(LowmemError, match=f"missing: {paths[absent[0] - 1].name} and {paths[absent[0]].name}"):
        open_volume(tmp_path / "ct")


@pytest.mark.parametrize("by", ["SliceLocation", "InstanceNumber"])
def test_slices_without_positions_are_stacked_with_a_warning(tmp_path, by):
    order = {by: lambda k: 2.5 * k - 7 if by == "SliceLocation" else k}
    paths = edit_all(clean(tmp_path / "ct"), ImagePositionPatient=None, ImageOrientationPatient=None, **order)
    assert_reads_as(tmp_path / "ct", VOXELS, np.diag([-0.8, -1.1, 2.5, 1]))
    assert "state no position" in open_volume(tmp_path / "ct").notes[1]
    edit_all(paths, SliceLocation=None, SliceThickness=None)
    with pytest.raises(LowmemError, match="no ImagePositionPatient"):
        open_volume(tmp_path / "ct")
    edit_all(paths, PixelSpacing=None)
    with pytest.raises(LowmemError, match="no PixelSpacing"):
        open_volume(tmp_path / "ct")


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["EchoNumbers", "TemporalPositionIdentifier", "InstanceNumber", "multi-frame"])
def test_each_phase_of_a_series_is_a_scan(tmp_path, tag):
    phases, paths = [blobs(VOXELS.shape, seed) * (np.arange(9) > 0) for seed in range(3)], []
    for phase, voxels in enumerate(phases):
        own = clean(tmp_path / str(phase) / "mr", voxels=voxels)
        edit_all(own, SOPInstanceUID=lambda _: uid.generate_uid(), InstanceNumber=lambda k, n=phase: 3 * k + n)
        if tag != "InstanceNumber":
            edit_all(own, **{tag.replace("multi-frame", "TemporalPositionIdentifier"): phase + 1})
        paths += [path.rename(tmp_path / "0" / "mr" / f"{path.name}.{phase}") for path in own]
    if tag == "multi-frame":
        as_enhanced([path.rename(path.with_name(path.suffix[1] + path.stem)) for path in paths], paths[0])
    scans = find_scans(tmp_path / "0").scans
    for scan, voxels in zip(scans, phases, strict=True):
        assert_reads_as(scan.path, voxels, AFFINE)
    Cache().evictor.tidy()
    assert len(Cache().entries()) == 3


def test_nuclear_medicine_states_one_position_for_all_frames(tmp_path):
    paths = clean(tmp_path / "ct")
    top = pydicom.dcmread(paths[-1])
    detector = dataset(
        ImagePositionPatient=top.ImagePositionPatient, ImageOrientationPatient=top.ImageOrientationPatient
    )
    spect = edit(
        paths[-1],
        tmp_path / "spect.dcm",
        SOPClassUID=uid.NuclearMedicineImageStorage,
        Modality="NM",
        NumberOfFrames=len(paths),
        SpacingBetweenSlices=-2.5,
        DetectorInformationSequence=[detector],
        ImagePositionPatient=None,
        ImageOrientationPatient=None,
        PixelData=b"".join(pydicom.dcmread(path).PixelData for path in paths[::-1]),
    )
    assert_reads_as(spect, VOXELS, AFFINE)


def test_a_volume_that_itk_writes_as_one_file(tmp_path):
    image = sitk.GetImageFromArray(VOXELS.T.astype(np.uint16))
    image.SetSpacing((0.8, 1.1, 2.5))
    image.SetOrigin((5, -6, 7))
    sitk.WriteImage(image, str(tmp_path / "scan.dcm"))
    assert_reads_as(tmp_path / "scan.dcm", *read_with_itk(tmp_path / "scan.dcm"))


def masks_of(path):
    volume = open_volume(path)
    channels = [slab for _, _, slab in volume.read_slabs([volume.geometry.shape[2]])]
    np.testing.assert_allclose(volume.geometry.voxel_to_world, AFFINE, atol=1e-4)
    return {name: channels[channel] == value for (channel, value), name in volume.segment_names.items()}


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, "RLE"])
@pytest.mark.parametrize("kind", ["FRACTIONAL", "LABELMAP", "LABELMAP with another background"])
def test_segmentations_that_are_not_binary(tmp_path, kind, syntax):
    paths, expected = clean(tmp_path / "ct"), {"liver": VOXELS > 30, "spleen": VOXELS < -10}
    for mask in expected.values():
        mask[..., 4] = False
    slices = [8, 0, 1, 2, 3, 5, 6, 7]
    if kind == "FRACTIONAL":
        names, tags = {1: "liver", 2: "spleen"}, {"MaximumFractionalValue": 100}
        frames = [(n, paths[k], np.where(expected[names[n]][..., k], 50, 49)) for k in slices for n in names]
    else:
        liver, background = (7, 0) if kind == "LABELMAP" else (0, 255)
        names, tags = {background: "Background", liver: "liver", 3: "spleen"}, {}
        if background:
            tags["PixelPaddingValue"] = background
        values = np.select(list(expected.values()), [liver, 3], background)
        frames = [(None, paths[k], values[..., k]) for k in slices]
    path = recode(segmentation(tmp_path / "label.dcm", paths[0], kind.split()[0], frames, names, **tags), syntax)
    np.testing.assert_equal(masks_of(path), expected)
