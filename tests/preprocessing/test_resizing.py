"""Turned axes, resizing and percentiles, against NumPy and torch on whole arrays."""

import numpy as np
import pytest
import torch

from lowmem.cache.store import Cache
from lowmem.preprocessing import resized
from lowmem.preprocessing.model_input import ModelInput
from lowmem.preprocessing.orientation import Orientation
from lowmem.preprocessing.percentiles import percentiles
from lowmem.settings.schema import Settings
from lowmem.volumes.geometry import Geometry, slices
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, save_nifti


@pytest.mark.parametrize("axes", ["file", "slices"])
def test_voxels_points_boxes_and_positions_turn_alike(axes):
    random = np.random.default_rng(0)
    for codes in ORIENTATIONS:
        file = Geometry((5, 6, 7), affine_for(codes, (1, 2, 3)))
        voxels, orientation = np.arange(210).reshape(file.shape), Orientation.of(file, axes)
        in_ras, order = file.file_to_ras(voxels), [0, 1, 2] if axes == "file" else [2, 0, 1]
        np.testing.assert_array_equal(turned := orientation.from_ras(in_ras), voxels.transpose(order))
        np.testing.assert_array_equal(orientation.to_ras(turned), in_ras)
        np.testing.assert_allclose(
            orientation.geometry(file.in_ras_order()).voxel_to_world, file.voxel_to_world[:, [*order, 3]]
        )
        point = random.integers(turned.shape)
        assert in_ras[tuple(orientation.points_to_ras(point))] == turned[tuple(point)]
        np.testing.assert_array_equal(orientation.points_from_ras(orientation.points_to_ras(point)), point)
        box = tuple(range(at, random.integers(at, size) + 1) for at, size in zip(point, turned.shape, strict=True))
        assert set(in_ras[slices(orientation.box_to_ras(box))].ravel()) == set(turned[slices(box)].ravel())
        assert orientation.box_from_ras(orientation.box_to_ras(box)) == box


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_resizing_in_tiles_is_torchs_area_mode(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(resized, "READ_AT_ONCE", (9, 7, 11))
    voxels, size = blobs(random.integers(3, 40, 3), seed), random.integers(2, 24, 3).tolist()
    settings = Settings(labels="a", resize=True, roi_size=size, intensity="none")
    scan = Cache(tmp_path / "cache").scan(save_nifti(tmp_path / "scan.nii", voxels, affine_for("RAS", (0.7, 1, 3))))
    expected = torch.nn.functional.interpolate(torch.from_numpy(voxels).float()[None, None], size, mode="area")[0]
    for _ in ("computed", "recalled"):
        found = resized.Resized.of(ModelInput.of(scan, settings), settings).read()
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_percentiles_in_tiles_are_numpys(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=[1, 2, 77, 5000][seed % 4]) * 10.0 ** random.integers(-6, 9)
    values = (np.rint(values / np.abs(values).max() * 3) if seed % 3 == 0 else values).astype(np.float32)
    wanted = [0, 0.05, *random.uniform(0, 100, 3), 99.95, 100]
    found = percentiles(lambda: np.array_split(values, min(len(values), 5)), wanted)
    np.testing.assert_allclose(found, np.percentile(values.astype(float), wanted), rtol=1e-9, atol=1e-30)
