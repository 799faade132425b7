"""Volumes are opened, written and listed, and a damaged file is refused by name."""

import gzip

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from lowmem import LowmemError
from lowmem.volumes.files import list_volumes, open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from lowmem.volumes.names import EXTENSIONS, READABLE
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, random_affine, read_with_itk, save_nifti
from tests.volumes.helpers import assert_reads_as, read_all


@pytest.mark.parametrize("codes", ORIENTATIONS)
def test_ras_order_is_nibabels_closest_canonical(codes):
    voxels, affine = blobs((4, 5, 6)), affine_for(codes, (1, 2, 3))
    expected = nib.as_closest_canonical(nib.Nifti1Image(voxels, affine))
    geometry = Geometry(voxels.shape, affine)
    assert geometry.in_ras_order().shape == expected.shape
    np.testing.assert_allclose(geometry.in_ras_order().voxel_to_world, expected.affine)
    np.testing.assert_array_equal(geometry.file_to_ras(voxels), expected.dataobj)


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("seed", range(8))
def test_itk_reads_what_we_write_and_we_read_what_it_writes(tmp_path, extension, seed):
    random = np.random.default_rng(seed)
    dtype = random.choice(["uint8", "int16", "uint16", "int32", "float32", "float64"])
    voxels, affine = np.abs(blobs(random.integers(2, 9, 3), seed)).astype(dtype), random_affine(random)
    ours, theirs = tmp_path / f"ours{extension}", tmp_path / f"theirs{extension}"
    write_volume(ours, Geometry(voxels.shape, affine), dtype, [voxels[..., :1], voxels[..., 1:]])
    sitk.WriteImage(sitk.ReadImage(str(ours)), str(theirs), useCompression=bool(seed % 2))
    for found, found_affine in (read_with_itk(ours), read_all(theirs), read_all(ours)):
        np.testing.assert_array_equal(found, voxels)
        np.testing.assert_allclose(found_affine, affine, atol=1e-3)


@pytest.mark.parametrize("name", ["scan.nii.gz", "scan.nrrd"])
def test_gzip_in_several_members(tmp_path, name):
    voxels, path = blobs((9, 8, 7)), tmp_path / name
    write_volume(path, Geometry(voxels.shape, affine_for()), np.int16, [voxels])
    start = open_volume(path).source.start
    header, stream = path.read_bytes()[:start], gzip.decompress(path.read_bytes()[start:])
    path.write_bytes(header + b"".join(gzip.compress(stream[n : n + 101]) for n in range(0, len(stream), 101)))
    np.testing.assert_array_equal(read_all(path)[0], voxels)


def test_big_endian_nifti_2_with_slope_and_a_trailing_axis(tmp_path):
    voxels = blobs((5, 6, 7))
    image = nib.Nifti2Image(voxels[..., None], affine_for(), nib.Nifti2Header(endianness=">"), dtype=">i2")
    image.header.set_slope_inter(0.5, -1024)
    nib.save(image, tmp_path / "scan.nii")
    np.testing.assert_array_equal(read_all(tmp_path / "scan.nii")[0], voxels * 0.5 - 1024)


@pytest.mark.parametrize("qform_code", [0, 1, 2])
@pytest.mark.parametrize("sform_code", [0, 1, 2])
@pytest.mark.parametrize("units", ["mm", "micron"])
def test_qform_sform_and_units_are_read_as_itk_reads_them(tmp_path, qform_code, sform_code, units):
    image = nib.Nifti1Image(blobs((4, 5, 6)), None)
    image.header.set_qform(affine_for("LPS", (1, 2, 3)), qform_code)
    image.header.set_sform(affine_for("RAS", (1, 2, 3), (5, 5, 5)), sform_code)
    image.header.set_xyzt_units(units)
    nib.save(image, tmp_path / "scan.nii")
    np.testing.assert_allclose(read_all(tmp_path / "scan.nii")[1], read_with_itk(tmp_path / "scan.nii")[1], atol=1e-5)


def test_segment_names_keep_their_accents(tmp_path):
    path = tmp_path / "label.seg.nrrd"
    write_volume(path, Geometry((2, 2, 2), affine_for()), np.uint8, [np.ones((2, 2, 2))])
    fields = "\nSegment0_LabelValue:=7\nSegment0_Name:=Hépatique 肝\n\n".encode()
    path.write_bytes(path.read_bytes().replace(b"\n\n", fields, 1))
    assert open_volume(path).segment_names == {(0, 7): "Hépatique 肝"}


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz", "scan.nrrd"])
def test_a_cut_file_is_refused_by_name_wherever_it_ends(tmp_path, name):
    voxels, path = blobs((9, 8, 7)), tmp_path / name
    write_volume(path, Geometry(voxels.shape, affine_for()), np.int16, [voxels])
    whole = path.read_bytes()
    for length in [0, *range(1, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(LowmemError, match=name):
            read_all(path)


def test_a_flipped_bit_in_gzipped_voxels_is_noticed(tmp_path):
    path = save_nifti(tmp_path / "scan.nii", blobs((9, 8, 7)))
    stored = bytearray(gzip.compress(path.read_bytes(), compresslevel=0))
    stored[-20] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(stored)
    with pytest.raises(LowmemError, match=r"scan\.nii\.gz"):
        read_all(tmp_path / "scan.nii.gz")


def test_what_cannot_be_read_says_why(tmp_path):
    nrrd.write(str(tmp_path / "nowhere.nrrd"), blobs((3, 3, 3)))
    (tmp_path / "scan.img").write_bytes(b"voxels")
    for path, reason in [
        (save_nifti(tmp_path / "4d.nii", blobs((3, 3, 3, 2, 2))), "Only 3D"),
        (save_nifti(tmp_path / "complex.nii", np.zeros((3, 3, 3), np.complex64)), "complex64"),
        (tmp_path / "nowhere.nrrd", "orientation"),
        (tmp_path / "scan.img", "must end in"),
        (tmp_path / "absent.nii", "no file"),
    ]:
        with pytest.raises(LowmemError, match=reason):
            open_volume(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = save_nifti(tmp_path / "mask.nii.gz", blobs((3, 3, 3)))
    before = path.read_bytes()
    with pytest.raises(ValueError, match="voxels"):
        write_volume(path, Geometry((3, 3, 3), affine_for()), np.uint8, [np.zeros((3, 3, 2))])
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_listing_leaves_out_hidden_and_other_files(tmp_path):
    for name in ("b.NII.GZ", "a.nrrd", "._a.nrrd", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in list_volumes(tmp_path)] == ["a.nrrd", "b.NII.GZ"]


def test_the_order_of_extensions_is_that_in_which_the_app_has_always_preferred_files():
    released = [".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".mha", ".seg.nhdr", ".nhdr", ".mhd", ".hdr.gz", ".hdr"]
    assert [extension for extension in READABLE if extension in released] == released


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_every_format_with_a_writer_reads_its_own_files(tmp_path, extension):
    voxels, affine, path = blobs((5, 6, 7)), affine_for("PIR", (1, 2, 3)), tmp_path / f"mask{extension}"
    write_volume(path, Geometry(voxels.shape, affine), np.int16, [voxels[..., :3], voxels[..., 3:]])
    assert_reads_as(path, voxels, affine)
