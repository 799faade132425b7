"""Scans in every format are read as NiBabel and SimpleITK read them, and are segmented like a clean file."""

import gzip
import shutil

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import lowmem
from lowmem import LowmemError
from lowmem.cli import main
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from sample_data.dicom import write_series
from tests.support import balls
from tests.support.helpers import (
    ORIENTATIONS,
    affine_for,
    blobs,
    make_model,
    publish_random_weights,
    random_affine,
    read_with_itk,
    save_nifti,
)
from tests.volumes.helpers import assert_reads_as, cached, itk_image

TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
TILT = np.array([[1, 0, 0], [0, 1, 0.3], [0, 0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_any_nifti_is_read_as_nibabel_reads_it(tmp_path, seed):
    random = np.random.default_rng(seed)
    kind = random.choice([nib.Nifti1Image, nib.Nifti2Image])
    dtype = np.dtype(TYPES[seed % len(TYPES)]).newbyteorder(random.choice(["<", ">"]))
    more_axes = [(), (1,), (3,), (1, 2), (1, 1)][random.integers(5)]
    voxels = random.integers(0, 100, (*random.integers(1, 40, 3), *more_axes))
    image = kind(voxels, None, kind.header_class(endianness=dtype.str[0].replace("|", "<")), dtype=dtype)
    for form in [["qform"], ["sform"], ["qform", "sform"]][random.integers(3)]:
        image.header.set_qform(affine := random_affine(np.random.default_rng(seed)), image.header["qform_code"].item())
        getattr(image.header, f"set_{form}")(affine, 1)
    image.header.set_slope_inter(*[(1, 0), (0.25, -1024)][random.integers(2)])
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * random.integers(1, 99)))
    nib.save(image, path := tmp_path / f"é 1.5{random.choice(['.nii', '.nii.gz'])}")
    loaded = nib.load(path)
    assert_reads_as(path, loaded.get_fdata(), loaded.affine)


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".nrrd", ".nhdr", ".mha", ".mhd", ".nii.gz"])
@pytest.mark.parametrize("seed", range(10))
def test_what_itk_writes_is_read_as_it_was(tmp_path, extension, seed):
    random = np.random.default_rng(seed)
    voxels = random.integers(0, 100, (*random.integers(1, 40, 3), *[3] * (seed % 3 == 0))).astype(TYPES[seed])
    affine, path = random_affine(random), tmp_path / f"rein é.v2{extension}"
    sitk.WriteImage(itk_image(voxels, affine), str(path), useCompression=bool(seed % 2))
    assert_reads_as(path, voxels, affine)


@pytest.mark.parametrize("extension", [".nrrd", ".mha", ".nii"])
def test_channels_as_a_fourth_axis(tmp_path, extension):
    voxels, affine = blobs((5, 6, 40, 2)), affine_for("PIR", (1, 2, 3))
    channels = sitk.JoinSeries([itk_image(voxels[..., channel], affine) for channel in range(2)])
    sitk.WriteImage(channels, str(tmp_path / f"scan{extension}"))
    assert_reads_as(tmp_path / f"scan{extension}", voxels, affine)


@pytest.mark.parametrize(
    ("fields", "packed"),
    [
        ("encoding: raw\nbyte skip: 3", lambda data: b"abc" + data),
        ("encoding: raw\nbyte skip: -1", lambda data: b"whatever" + data),
        ("encoding: gzip\nline skip: 2\nbyte skip: 1", lambda data: b"a\nb\n" + gzip.compress(b"c" + data)),
    ],
)
def test_a_big_endian_nhdr_from_windows_with_a_preamble(tmp_path, fields, packed):
    voxels = blobs((3, 4, 5))
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\nsizes: 3 4 5\nspacings: 1 2 3\nendian: big\n{fields}\ndata file: é.raw"
    )
    (tmp_path / "scan.nhdr").write_bytes(header.replace("\n", "\r\n").encode())
    (tmp_path / "é.raw").write_bytes(packed(voxels.T.astype(">i2").tobytes()))
    assert_reads_as(tmp_path / "scan.nhdr", voxels, np.diag([-1, -2, 3, 1]))
    assert "orientation" in open_volume(tmp_path / "scan.nhdr").notes[0]


def test_a_changed_data_file_is_another_scan(tmp_path):
    for seed in (0, 1):
        sitk.WriteImage(itk_image(blobs((3, 4, 5), seed), affine_for()), str(tmp_path / "scan.mhd"))
        assert_reads_as(tmp_path / "scan.mhd", blobs((3, 4, 5), seed), affine_for())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_dicom_series_is_read_as_itk_reads_it(tmp_path, seed):
    random = np.random.default_rng(seed)
    voxels, affine = blobs(random.integers([10, 10, 2], 20), seed), random_affine(random)
    write_series(tmp_path / "series", voxels, affine, seed, compress=seed % 2, slopes=seed > 5)
    (tmp_path / "series" / "notes.txt").write_text("no slice")
    assert_reads_as(tmp_path / "series", voxels, affine)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "series")), sitk.sitkFloat32)
    sitk.WriteImage(image, str(tmp_path / "itk.nrrd"))
    # In ITK's own order of slices, which a mask's reader may rely on.
    ours = open_volume(tmp_path / "series").geometry.voxel_to_world
    np.testing.assert_allclose(ours, read_with_itk(tmp_path / "itk.nrrd")[1], atol=1e-3)


def test_faults_of_a_dicom_series_name_its_files(tmp_path):
    def series(name, count=8, affine=None, **more):
        affine = affine_for("LPS", (1, 1, 2.5)) if affine is None else affine
        return write_series(tmp_path / name, blobs((40, 40, count)), affine, **more)

    missing, cut, cut_rle = series("missing"), series("cut"), series("rle", compress=True)
    missing[3].unlink()
    doubled = series("doubled")[2]
    doubled.with_name("copy").write_bytes(doubled.read_bytes()[:-2] + b"\x01\x02")
    for path in (cut[5], cut_rle[5]):
        path.write_bytes(path.read_bytes()[:-300])
    series("two")
    for path in series("other", seed=1):
        path.rename(tmp_path / "two" / f"other{path.name}")
    for name, message in [
        ("missing", f"missing: {missing[2].name} and {missing[4].name} are 5 mm apart, and most are 2.5"),
        ("doubled", f"two different slices at one position, {doubled.name} and copy"),
        ("cut", f"{cut[5].name} .*truncated"),
        ("rle", f"{cut_rle[5].name} .*(truncated|damaged)"),
        ("two", "several DICOM series"),
        ("other", "no DICOM images"),
    ]:
        with pytest.raises(LowmemError, match=message):
            cached(tmp_path / name)

    slightly = series("slightly")
    shutil.copy(series("moved/slightly", affine=affine_for("LPS", (1, 1, 2.5), (12.5, -40, 7.1)))[3], slightly[3])
    assert "slightly uneven" in open_volume(tmp_path / "slightly").notes[0]


@pytest.fixture
def masked(tmp_path):
    """Return a function from a file to its mask in RAS order, by a network that shows any shift or change of value."""
    model = make_model(tmp_path, spacing=1.4)
    publish_random_weights(model)

    def mask_of(path):
        result = lowmem.segment(path, model, tmp_path / "mask.nrrd")
        mask = nib.as_closest_canonical(nib.Nifti1Image(*read_with_itk(result.path)))
        assert np.bincount(np.ravel(mask.dataobj)).max() < 0.9 * np.prod(mask.shape)
        return np.asarray(mask.dataobj), mask.affine, result.notes

    return mask_of


@pytest.mark.slow
def test_all_48_orientations_give_one_mask(tmp_path, masked):
    clean = nib.Nifti1Image(blobs((14, 12, 9)), affine_for("RAS", (1.1, 0.9, 2)))
    nib.save(clean, tmp_path / "clean.nii")
    expected, expected_affine, _ = masked(tmp_path / "clean.nii")
    for codes in ORIENTATIONS:
        turn = nib.orientations.ornt_transform(nib.io_orientation(clean.affine), nib.orientations.axcodes2ornt(codes))
        nib.save(clean.as_reoriented(turn), tmp_path / "turned.nii")
        mask, affine, notes = masked(tmp_path / "turned.nii")
        assert np.mean(mask == expected) > 0.999, codes
        np.testing.assert_allclose(affine, expected_affine, atol=1e-4)
        assert notes == []


def in_units(voxels, affine, path, units, per_mm):
    image = nib.Nifti1Image(voxels, np.diag([per_mm, per_mm, per_mm, 1]) @ affine)
    image.header.set_xyzt_units(units)
    nib.save(image, path)


def scaled(voxels, affine, path):
    image = nib.Nifti2Image((voxels + 1024) * 2, affine, nib.Nifti2Header(endianness=">"), dtype=">u4")
    image.header.set_slope_inter(0.5, -1024)
    nib.save(image, path)


def with_holes(voxels, affine, path):
    image = nib.Nifti1Image(
        np.where(voxels == 0, np.resize([np.nan, np.inf, -np.inf], voxels.shape), voxels + 7.0), affine
    )
    image.header.set_slope_inter(1, -7)
    nib.save(image, path)


def through_itk(voxels, affine, path):
    sitk.WriteImage(itk_image(voxels, affine), str(path), useCompression=True)


def not_quite_square(voxels, affine, path):
    noise = np.random.default_rng(0).uniform(-3e-4, 3e-4, (3, 3)) * (1 - np.eye(3))
    save_nifti(path, voxels, affine + np.pad(noise, (0, 1)))


WRITERS = {
    "metres.nii": lambda *given: in_units(*given, "meter", 0.001),
    "microns.nii": lambda *given: in_units(*given, "micron", 1000),
    "scaled.nii.gz": scaled,
    "holes.nii": with_holes,
    "rounded.nii": not_quite_square,
    "doubles.nii": lambda voxels, affine, path: save_nifti(path, voxels.astype(float)[..., None], affine),
    "not really.nii.gz": lambda voxels, affine, path: save_nifti("plain.nii", voxels, affine).rename(path),
    "Über 1.2.3.NRRD": lambda voxels, affine, path: write_volume(path, Geometry(voxels.shape, affine), "i2", [voxels]),
    "detached.nhdr": through_itk,
    "packed.mha": through_itk,
    "detached.mhd": through_itk,
    "series 1.2": lambda voxels, affine, path: write_series(path, voxels, affine),
}


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 3, 21])
@pytest.mark.parametrize("name", WRITERS)
def test_the_mask_is_that_of_a_clean_file(tmp_path, masked, name, depth):
    voxels, affine = blobs((30, 26, depth)), affine_for("LPS", (1.1, 0.9, 2))
    expected, expected_affine, _ = masked(save_nifti(tmp_path / "clean.nii", voxels, affine))
    WRITERS[name](voxels, affine, tmp_path / name)
    mask, found_affine, notes = masked(tmp_path / name)
    assert np.mean(mask == expected) > 0.995
    np.testing.assert_allclose(found_affine, expected_affine, atol=0.01 if name == "rounded.nii" else 1e-3)
    assert ["NaN or infinite" in note for note in notes] == [True] * (name == "holes.nii")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scan.nii", "scan.nrrd", "series"])
@pytest.mark.parametrize("turn", [TILT, Rotation.from_rotvec([0.3, 0.1, -0.2]).as_matrix()], ids=["tilted", "oblique"])
def test_tilted_and_oblique_axes_are_kept(tmp_path, name, turn):
    model, (shape, affine) = make_model(tmp_path, **balls.SETTINGS), balls.centred(turn=turn)
    balls.publish_knowing_weights(model)
    if name == "series":
        write_series(tmp_path / name, balls.scanned(shape, affine), affine)
    else:
        write_volume(tmp_path / name, Geometry(shape, affine), np.int16, [balls.scanned(shape, affine)])
    result = lowmem.segment(tmp_path / name, model, tmp_path / "mask.nii")
    mask = nib.load(result.path)
    np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
    assert np.mean(mask.get_fdata() == balls.truth(shape, affine)) > 0.99
    assert ("tilted axes" in " ".join(result.notes)) == (turn is TILT)
    if name == "scan.nii":  # whichever form a reader takes, mask and scan agree
        np.testing.assert_allclose(read_with_itk(result.path)[1], read_with_itk(tmp_path / name)[1], atol=1e-4)


def test_the_command_line_takes_a_folder_of_mixed_formats(tmp_path, caplog):
    model, (shape, affine) = make_model(tmp_path, **balls.SETTINGS), balls.centred(shape=(20, 20, 12))
    balls.publish_knowing_weights(model)
    write_series(tmp_path / "in" / "1.2.840", balls.scanned(shape, affine), affine)
    write_series(tmp_path / "in" / "gap", balls.scanned(shape, affine), affine)[4].unlink()
    for name in ("a.mhd", "b.nhdr", "c.nii.gz"):
        through_itk(balls.scanned(shape, affine), affine, tmp_path / "in" / name)
    assert main(["segment", "in", "--model", "m", "-o", "out"]) == 1
    assert "No mask for gap" in caplog.text
    masks = {path.name: read_with_itk(path)[0] for path in (tmp_path / "out").iterdir()}
    assert sorted(masks) == ["1.2.840.nrrd", "a.nrrd", "b.nrrd", "c.nii.gz"]
    assert all(np.array_equal(mask, masks["a.nrrd"]) for mask in masks.values())
    assert main(["segment", "in/1.2.840", "--model", "m", "-o", "one.nii.gz"]) == 0


@pytest.mark.slow
def test_two_channels_train_and_run_in_any_layout(tmp_path):
    def case(name, seed):
        """Each channel shows one ball only, on a scale of its own."""
        shape, affine = balls.centred(spacing=(2, 2, 2), shape=(28, 26, 24))
        truth, noise = balls.truth(shape, affine).clip(max=2), np.random.default_rng(seed).normal(0, 0.05, (*shape, 2))
        voxels = ((truth[..., None] == [1, 2]) + noise).astype(np.float32) * np.float32([1, 5000])
        save_nifti(tmp_path / "studies" / "labels" / "final" / f"{name}.nii", truth, affine)
        return save_nifti(tmp_path / "studies" / f"{name}.nii.gz", voxels, affine), voxels, affine, truth

    scan, voxels, affine, truth = [case(f"c{n}", n) for n in range(4)][-1]
    flat = save_nifti(tmp_path / "studies" / "c0.nii.gz", voxels[..., 0], affine)
    settings = balls.SETTINGS | {"labels": "a,b", "spacing": 2, "intensity": "zscore"}
    model = make_model(tmp_path, **settings, max_epochs=2, learning_rate=0.1)
    result = lowmem.train(model, lowmem.find_cases(tmp_path / "studies"))
    assert result.dice > 0.98
    assert "has 1 channel(s), and the model takes 2" in result.skipped["c0"]

    through_itk(voxels, affine, tmp_path / "vector.nrrd")
    assert nrrd.read_header(str(tmp_path / "vector.nrrd"))["sizes"][0] == 2
    for path in (scan, tmp_path / "vector.nrrd"):
        segmentation = lowmem.segment(path, model, tmp_path / "mask.nii")
        assert np.mean(read_with_itk(segmentation.path)[0] == truth) > 0.999
        assert segmentation.notes == []
    with pytest.raises(LowmemError, match=r"c0\.nii\.gz has 1 channel"):
        lowmem.segment(flat, model, tmp_path / "mask.nii")
    swapped = save_nifti(tmp_path / "swapped.nii", voxels[..., ::-1], affine)
    assert "channel 1 of" in lowmem.segment(swapped, model, tmp_path / "mask.nii").notes[0]
