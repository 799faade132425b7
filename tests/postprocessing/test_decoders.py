"""Decoding only at the borders between labels gives what decoding every interpolated voxel would."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from lowmem.inference.predict import predict
from lowmem.inference.run import start_run
from lowmem.postprocessing.decoders import argmax
from lowmem.postprocessing.restore import cut_into_cells, decode, restore
from lowmem.preprocessing.grid import ModelGrid
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import Geometry, slices, whole
from tests.support.helpers import make_model, publish_random_weights


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (4, 8, 6), (2, 3, 1)])
def test_of_equal_logits_the_first_wins(shape):
    logits = torch.from_numpy(np.random.default_rng(0).integers(-2, 2, (9, *shape))).float()
    assert torch.equal(decode(Cell(whole(shape), logits), (8, 8, 8)).long(), logits.argmax(0))


@pytest.mark.parametrize("classes", [9, 105])
def test_the_first_wins_with_the_classes_last_in_memory_too(classes):
    logits = torch.from_numpy(np.random.default_rng(0).integers(-20, 20, (4, 6, 7, classes))).float().movedim(-1, 0)
    part = logits[:, :, 1:, :5]
    assert torch.equal(decode(Cell(whole(part.shape[1:]), part), (8, 8, 8)).long(), part.argmax(0))


def sigmoid_regions(logits):
    """Each channel is a region that may overlap the others, and is one bit of the label."""
    return sum((channel > 0).to(torch.int16) << bit for bit, channel in enumerate(logits))


@pytest.mark.parametrize("settings", [{}, {"blending": "none"}, {"restoring": "nearest"}, {"resize": True}])
def test_every_grid_hands_its_logits_to_the_decoder(tmp_path, scan, settings):
    model = make_model(tmp_path, **settings)
    network, settings = publish_random_weights(model), model.run_settings()

    def mask_with(decoder):
        mask = np.full((30, 26, 21), 255, np.uint8)
        with start_run(model.served(), [open_volume(scan).geometry]) as (cache, job):
            for block in predict(cache.scan(scan), network, settings, job.fallback, decoder=decoder):
                mask[slices(block.box)] = block.classes
        return mask

    plain = mask_with(argmax)
    assert len(np.unique(plain)) > 1
    np.testing.assert_array_equal(mask_with(lambda logits: 9 - argmax(logits)), 9 - plain)


@pytest.mark.parametrize("seed", range(6))
def test_overlapping_regions_are_restored_as_on_the_whole_volume(seed):
    random = np.random.default_rng(seed)
    grid = ModelGrid.over(Geometry(tuple(random.integers(9, 30, 3).tolist()), np.eye(4)), random.uniform(0.7, 4, 3))
    logits = ndimage.gaussian_filter(random.normal(size=(3, *grid.shape)), (0, 1, 1, 1))
    places = np.meshgrid(*map(grid.scan_to_model, range(3)), indexing="ij")
    on_scan = np.stack([ndimage.map_coordinates(channel, places, order=1, mode="nearest") for channel in logits])
    block = restore(Cell(whole(grid.shape), torch.from_numpy(logits).float()), grid, (16, 16, 16), sigmoid_regions)
    is_clear = (abs(on_scan) > 1e-5).all(axis=0)
    np.testing.assert_array_equal(block.classes[is_clear], sigmoid_regions(torch.from_numpy(on_scan)).numpy()[is_clear])


def test_cells_on_the_scans_own_grid_are_only_decoded():
    logits = torch.from_numpy(np.random.default_rng(0).normal(size=(4, 9, 7, 1))).float()
    grid, mask = ModelGrid.over(Geometry((9, 7, 1), np.eye(4)), (1, 1, 1)), np.full((9, 7, 1), -1)
    for box in cut_into_cells(grid.shape, (4, 3, 1)):
        block = restore(Cell(box, logits[(slice(None), *slices(box))]), grid, (8, 8, 8))
        assert (mask[slices(block.box)] == -1).all()
        mask[slices(block.box)] = block.classes
    np.testing.assert_array_equal(mask, logits.argmax(0).numpy())
