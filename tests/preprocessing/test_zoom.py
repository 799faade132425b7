"""The streamed zoom and crop are those of TotalSegmentator's own functions."""

import nibabel as nib
import numpy as np
import pytest

from lowmem.errors import LowmemError
from lowmem.postprocessing import nearest
from lowmem.preprocessing import zoom
from lowmem.preprocessing.model_input import ModelInput
from lowmem.preprocessing.zoom import Zoomed, notes_on_zoom
from lowmem.volumes.geometry import slices, whole
from tests.support.gpus import spy
from tests.support.helpers import affine_for, blobs
from tests.support.nnunet_steps import Plans, awkward_image, cached, seeded_network, streamed_blocks, streamed_mask

pytestmark = pytest.mark.slow  # Importing the peers takes seconds.


@pytest.fixture(autouse=True)
def many_tiles(monkeypatch):
    monkeypatch.setattr(zoom, "_TILE_SIDE", 11)
    monkeypatch.setattr(zoom, "_SCAN_SIDE", 16)
    monkeypatch.setattr(nearest, "BLOCK_SIDE", 9)


def peers_zoom(image, zoom_mm, crop):
    """Return the image that TotalSegmentator hands to nnU-Net, and the canonical one from which it was zoomed."""
    from totalsegmentator.cropping import crop_to_bbox_nifti
    from totalsegmentator.resampling import change_spacing

    canonical = nib.as_closest_canonical(nib.Nifti1Image(image.get_fdata(), image.affine))
    if crop:
        canonical = crop_to_bbox_nifti(canonical, [[span.start, span.stop] for span in crop], np.int32)
    return change_spacing(canonical, zoom_mm, order=1, dtype=np.int32) if any(zoom_mm) else canonical, canonical


def drawn_case(seed, folder):
    """Every third scan has fractions, and flat regions show the last bit of the interpolation."""
    random = np.random.default_rng(seed)
    image = awkward_image(random, spacings=(0.7, 1, 1.5, 1.5, 2.25, 4), least_side=5)
    voxels = np.clip(np.asarray(image.dataobj), -30, 47)
    image = nib.Nifti1Image(voxels * np.float32(0.77) if seed % 3 == 0 else voxels, image.affine)
    if seed % 3 == 1:
        image.header.set_slope_inter(1.3, 0)
    image, scan = cached(image, folder)
    shape = np.array(scan.geometry.shape)
    crop = tuple(map(range, random.integers(0, 2, 3), shape - random.integers(0, 3, 3))) if seed % 2 else None
    return random, image, scan, crop, [[1.5] * 3, [3.0] * 3, [0.75, 0.8, 1.0], [1.5] * 3, [0.0] * 3][seed % 5]


@pytest.mark.parametrize("seed", range(30))
def test_the_zoom_is_totalsegmentators_to_the_last_bit(tmp_path, seed):
    _, image, scan, crop, zoom_mm = drawn_case(seed, tmp_path)
    zoomed = Zoomed.of(scan, zoom_mm, crop)
    expected = peers_zoom(image, zoom_mm, crop)[0].get_fdata(dtype=np.float32)
    np.testing.assert_array_equal(zoomed.read(whole(zoomed.shape)), expected)


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 1.5), (1.5, 1.5, 1.5001)])
def test_fractions_stay_only_in_a_scan_that_has_the_spacing_already(tmp_path, spacing):
    image, scan = cached(nib.Nifti1Image(blobs((9, 8, 7)) / np.float32(3), affine_for("LPS", spacing)), tmp_path)
    expected = peers_zoom(image, [1.5] * 3, None)[0].get_fdata()
    np.testing.assert_array_equal(Zoomed.of(scan, [1.5] * 3, None).read(whole((9, 8, 7))), expected)


@pytest.mark.parametrize("seed", range(15))
def test_the_mask_is_totalsegmentators(tmp_path, seed):
    from totalsegmentator.resampling import change_spacing

    random, image, scan, crop, zoom_mm = drawn_case(seed, tmp_path)
    spacing = zoom_mm[::-1] if any(zoom_mm) and seed % 4 else (1.3, 1.1, 1.2)
    plans = Plans(spacing, schemes=["zscore" if seed % 3 else "ct"], reorients=True, step=0.8, more={"zoom": zoom_mm})
    network = seeded_network(settings := plans.settings(tmp_path))
    zoomed, canonical = peers_zoom(image, zoom_mm, crop)
    labels = nib.Nifti1Image(plans.segment(zoomed, network), zoomed.affine)
    expected = np.zeros(scan.geometry.shape)
    expected[slices(crop or ())] = change_spacing(labels, 1.0, canonical.shape, order=0, dtype=np.uint8).get_fdata()
    assert len(np.unique(expected)) > 2
    mask = streamed_mask(scan, network, settings, crop=crop)
    assert np.mean(mask == expected) >= 0.9999

    starts = random.integers(0, mask.shape)
    box = tuple(map(range, starts, random.integers(starts, mask.shape) + 1))
    in_box = streamed_mask(scan, network, settings, box=box, crop=crop)
    np.testing.assert_array_equal(in_box[slices(box)], mask[slices(box)])


def test_blocks_stay_small_around_a_small_crop_and_a_box_outside_it_is_background(tmp_path):
    _, scan = cached(nib.Nifti1Image(blobs((60, 50, 40)), affine_for()), tmp_path)
    settings = Plans((3, 3, 3), reorients=True, more={"zoom": 3}).settings(tmp_path)
    network, crop = seeded_network(settings), (range(20, 45), range(8, 30), range(25, 40))
    assert max(max(block.classes.shape) for block in streamed_blocks(scan, network, settings, crop=crop)) == 9
    assert not streamed_mask(scan, None, settings, crop=crop, box=(range(5, 50), range(30, 41), range(40))).any()


def test_the_parts_of_a_model_share_one_zoom_and_a_damaged_tile_is_made_anew(tmp_path, monkeypatch):
    _, scan = cached(nib.Nifti1Image(blobs((30, 28, 26)), affine_for()), tmp_path)
    computed = []
    spy(monkeypatch, Zoomed, "_tile", lambda _, channel, box: computed.append(box))

    def read(scheme):
        plans = Plans((1.5,) * 3, schemes=[scheme], reorients=True, more={"zoom": 1.5})
        image = ModelInput.of(scan, plans.settings(tmp_path))
        return image.read(whole(image.grid.shape))

    first, _ = read("ct"), read("zscore")
    assert len(computed) == len(set(computed)) == 8
    content = bytearray((file := next(scan.folder.glob("memo-*/*"))).read_bytes())
    content[-20] ^= 1
    file.write_bytes(content)
    assert (read("ct") == first).all()
    assert len(computed) == 9


def test_a_scan_scaled_to_one_keeps_its_values_or_is_refused_as_a_ct(tmp_path):
    voxels = (blobs((20, 18, 16)) + 200).astype(np.float32)
    plans = Plans((1.5,) * 3, schemes=["zscore"], reorients=True, more={"zoom": 1.5})
    network = seeded_network(settings := plans.settings(tmp_path, modality="MR"))
    wide = cached(nib.Nifti1Image(voxels * 1000, affine_for()), tmp_path)[1]
    narrow = cached(nib.Nifti1Image(voxels / voxels.max(), affine_for()), tmp_path, "scan2.nii")[1]
    assert np.mean(streamed_mask(narrow, network, settings) == streamed_mask(wide, network, settings)) > 0.999
    assert not notes_on_zoom(wide, settings)
    assert "whole numbers" in notes_on_zoom(narrow, settings)[0]
    with pytest.raises(LowmemError, match="takes a CT in HU"):
        notes_on_zoom(narrow, plans.settings(tmp_path, modality="CT"))
