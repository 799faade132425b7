"""Every spelling of NIfTI, Analyze, NRRD and MetaImage is read as ITK reads it."""

import bz2
import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from lowmem import LowmemError
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from tests.support.helpers import affine_for, blobs, read_with_itk, save_nifti
from tests.volumes.header_forms import (
    FLAWS,
    METAIMAGES,
    NRRDS,
    RAW,
    VOXELS,
    flawed_nifti,
    write_analyze,
    write_metaimage,
    write_nrrd,
)
from tests.volumes.helpers import assert_reads_as, itk_image, read_all


def assert_as_itk(path):
    expected, expected_affine = read_with_itk(path)
    np.testing.assert_allclose(read_all(path)[0], expected, rtol=1e-6)
    np.testing.assert_allclose(open_volume(path).slicer_geometry.voxel_to_world, expected_affine, atol=2e-3)


def test_flawed_nifti_headers(tmp_path):
    for seed in range(10 * len(FLAWS)):
        assert_as_itk(flawed_nifti(tmp_path / f"{seed}.nii", seed))


@pytest.mark.parametrize("tail", [b"\r\n", bytes(700), b"\x1f", b"--boundary--" * 99])
def test_bytes_after_the_gzip_stream(tmp_path, tail):
    path = save_nifti(tmp_path / "scan.nii.gz", VOXELS)
    path.write_bytes(path.read_bytes() + tail)
    assert_reads_as(path, VOXELS, affine_for())


@pytest.mark.parametrize("names", ["a.hdr a.img", "a.hdr a.img.gz", "a.hdr.gz a.img.gz", "A.HDR A.IMG"])
@pytest.mark.parametrize("kind", [nib.Nifti1Pair, nib.Nifti2Pair])
def test_a_nifti_pair_by_either_name(tmp_path, names, kind):
    affine, paths = affine_for("PIR", (1, 2, 3)), [tmp_path / name for name in names.split()]
    nib.save(kind(VOXELS, affine), tmp_path / "plain.hdr")
    for path, plain in zip(paths, ["plain.hdr", "plain.img"], strict=True):
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)((tmp_path / plain).read_bytes()))
    for path in paths:
        assert_reads_as(path, VOXELS, affine)
    paths[1].unlink()
    with pytest.raises(LowmemError, match=r"\.img file, which is missing"):
        open_volume(paths[0])


@pytest.mark.parametrize("orient", range(6))
@pytest.mark.parametrize("order", "<>")
def test_analyze(tmp_path, orient, order):
    assert_as_itk(write_analyze(tmp_path / "scan.hdr", orient, order))
    assert "which side is left" in open_volume(tmp_path / "scan.hdr").notes[0]


@pytest.mark.parametrize("form", NRRDS)
def test_nrrd(tmp_path, form):
    assert_as_itk(write_nrrd(tmp_path / "scan.nrrd", *NRRDS[form]))
    np.testing.assert_array_equal(read_all(tmp_path / "scan.nrrd")[0], VOXELS)


def test_nrrd_that_only_the_specification_allows(tmp_path):
    affine = read_with_itk(write_nrrd(tmp_path / "plain.nrrd", {}))[1]
    assert_reads_as(write_nrrd(tmp_path / "a.nrrd", {"encoding": "bzip2"}, bz2.compress(RAW)), VOXELS, affine)
    single = {"dimension": 5, "sizes": "1 4 5 1 6", "space directions": "none (0,1,0) (2,0,0) none (0,0.5,3)"}
    assert_reads_as(write_nrrd(tmp_path / "b.nrrd", single), VOXELS, affine)


@pytest.mark.parametrize("encoding", ["text", "hex"])
def test_text_that_is_longer_than_one_block(tmp_path, encoding):
    voxels = blobs((90, 80, 40))
    body = ", ".join(map(str, voxels.T.ravel())) if encoding == "text" else voxels.T.tobytes().hex(" ", 3)
    path = write_nrrd(tmp_path / "scan.nrrd", {"sizes": "90 80 40", "encoding": encoding}, body.encode())
    np.testing.assert_array_equal(read_all(path)[0], voxels)


def write_slices(folder, thickness=1, first=1):
    names = [f"slice{first + k:02d}.raw" for k in range(6 // thickness)]
    for name, slab in zip(names, np.split(VOXELS.T, len(names)), strict=True):
        (folder / name).write_bytes(slab.tobytes())
    return "".join(f"\n{name}" for name in names)


@pytest.mark.parametrize("field", ["LIST{}", "LIST 3{}", "slice%02d.raw 1 6 1"])
def test_nrrd_in_several_files(tmp_path, field):
    listed = write_slices(tmp_path, thickness=2 if "3" in field else 1)
    path = write_nrrd(tmp_path / "scan.nhdr", {"data file": field.format(listed)}, b"")
    path.write_bytes(path.read_bytes().rstrip() + b"\n")
    assert_as_itk(path)
    with pytest.raises(LowmemError, match=r"only a \.nhdr"):
        open_volume(path.rename(path.with_suffix(".nrrd")))


@pytest.mark.parametrize("form", METAIMAGES)
@pytest.mark.parametrize("separator", [" = ", ":\t"])
def test_metaimage(tmp_path, form, separator):
    assert_as_itk(write_metaimage(tmp_path / "scan.mha", *METAIMAGES[form], separator=separator))
    np.testing.assert_array_equal(read_all(tmp_path / "scan.mha")[0], VOXELS)


@pytest.mark.parametrize("field", ["LIST{}", "LIST 2D{0}{0}", "slice%02d.raw 1 6 1", "slice%02d.raw"])
def test_metaimage_in_several_files(tmp_path, field):
    assert_as_itk(write_metaimage(tmp_path / "scan.mhd", {}, b"", field.format(write_slices(tmp_path))))


@pytest.mark.slow
@pytest.mark.parametrize("extension", [".nrrd", ".mha", ".nii", ".hdr"])
def test_a_garbled_header_is_read_or_refused_by_name(tmp_path, extension):
    sitk.WriteImage(itk_image(VOXELS, affine_for()), str(path := tmp_path / f"scan{extension}"))
    whole, random, refusals = path.read_bytes(), np.random.default_rng(0), []
    for _ in range(150):
        garbled = bytearray(whole)
        for place in random.integers(0, len(whole) - len(RAW) * (extension != ".hdr"), 2):
            garbled[place] = random.choice(list(b"\0\n\xff -.09(,e"))
        path.write_bytes(garbled)
        try:
            open_volume(path)
        except LowmemError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 150
    assert all("scan." in refusal for refusal in refusals)


def test_written_segments_and_raw_voxels_read_back(tmp_path):
    path, segments = tmp_path / "mask.seg.nrrd", {"Hépatique 肝": 7, "a\\n: b:=c\nendian: big": 300}
    write_volume(path, Geometry(VOXELS.shape, affine_for()), "u2", [VOXELS > 0], compress=False, segments=segments)
    assert open_volume(path).segment_names == {(0, value): name for name, value in segments.items()}
    assert path.read_bytes().endswith((VOXELS > 0).T.astype("<u2").tobytes())
    assert sitk.ReadImage(str(path)).GetMetaData("Segment1_Name") == list(segments)[1]
