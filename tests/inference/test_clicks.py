"""Clicks at full resolution: only the windows that hold a new one are computed, and the mask is a whole Run's."""

import shutil

import numpy as np
import pytest
import torch
from monai.networks.layers import GaussianFilter

import lowmem
from lowmem.cli import main
from lowmem.models.checkpoint import write_checkpoint
from lowmem.networks.build import build_network
from lowmem.preprocessing.clicks import Clicks, click_channels
from lowmem.preprocessing.sliced_clicks import SlicedClicks
from lowmem.settings.schema import Settings
from lowmem.sliding_window.predictors import TorchPredictor
from tests.support.gpus import spy
from tests.support.helpers import ORIENTATIONS, TINY_NETWORK, affine_for, blobs, make_model, read_with_itk, save_nifti

SHAPE = (61, 50, 33)
NAMES = ["a", "b", "c", "background"]


def publish(model, seed=0):
    """A group norm spreads a click's effect over all of its window."""
    settings = model.training_settings()
    write_checkpoint(model.published_path, network := build_network(settings, seed).eval(), settings)
    return network


@pytest.fixture
def model(tmp_path):
    publish(model := make_model(tmp_path, clicks="labels", network=TINY_NETWORK, spacing=1.5, intensity="-50,80"))
    return model


@pytest.fixture
def scan(tmp_path):
    return save_nifti(tmp_path / "scan.nii", blobs(SHAPE), affine_for("PSL", (1.1, 0.9, 2.0)))


@pytest.fixture
def run(scan, model, monkeypatch):
    """Gives the mask, and counts the windows in `run.windows`."""

    def count(_, windows):
        run.windows += len(windows) * windows.is_cpu

    def run(clicks=None, model=model, scan=scan, **options):
        run.windows = 0
        return read_with_itk(lowmem.segment(scan, model, scan.with_name("mask.nii"), clicks=clicks, **options).path)[0]

    run.windows = 0
    spy(monkeypatch, TorchPredictor, "__call__", count)
    return run


def forget(tmp_path):
    for memo in (tmp_path / "cache").glob("*/*/memo-*"):
        shutil.rmtree(memo)


@pytest.mark.slow
def test_each_click_costs_only_its_windows_and_gives_the_mask_of_a_whole_run(run, scan, tmp_path):
    save_nifti(scan, blobs(SHAPE), affine_for("LPS", (1.5,) * 3))
    random, clicks = np.random.default_rng(0), {}
    starts = [np.array([*range(0, size - 16, 9), size - 16]) for size in SHAPE]
    first = earlier = run()
    every = run.windows
    for _ in range(4):
        i, j, k = voxel = random.integers(SHAPE).tolist()
        clicks.setdefault(random.choice(NAMES), []).append(voxel)
        mask, in_ras = run(clicks), (SHAPE[0] - 1 - i, SHAPE[1] - 1 - j, k)
        holding = [np.sum((along <= at) & (at < along + 16)) for along, at in zip(starts, in_ras, strict=True)]
        assert (run.windows, every, (mask != earlier).any()) == (np.prod(holding), 6 * 5 * 3, True)
        earlier = mask
    np.testing.assert_array_equal(run(), first)
    assert run.windows == 0
    forget(tmp_path)
    np.testing.assert_array_equal(run(dict(reversed(clicks.items()))), earlier)
    assert run.windows == every


@pytest.mark.slow
def test_nothing_is_recalled_from_other_weights_settings_or_voxels_or_from_a_damaged_file(run, model, scan, tmp_path):
    expected = run()
    for number, file in enumerate(sorted((tmp_path / "cache").glob("*/*/memo-*/*"))[:2]):
        content = file.read_bytes()
        file.write_bytes(content[:-9] if number else content[:-30] + bytes([content[-30] ^ 1]) + content[-29:])
    np.testing.assert_array_equal(run(), expected)
    assert run.windows == 2

    for change, request in [
        (lambda: publish(model, seed=1), {}),
        (lambda: None, {"overlap": 0.2}),
        (lambda: save_nifti(scan, blobs(SHAPE, seed=1), affine_for("PSL", (1.1, 0.9, 2.0))), {"overlap": 0.2}),
    ]:
        change()
        mask = run(model=model.with_request(request))
        assert len(list((tmp_path / "cache").glob("*/*/memo-*"))) == 1
        forget(tmp_path)
        np.testing.assert_array_equal(mask, run(model=model.with_request(request)))
        assert (mask != expected).any()
        expected = mask


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_box_gives_its_part_of_the_whole_mask(run, tmp_path, seed):
    random = np.random.default_rng(seed)
    affine = affine_for(random.choice(ORIENTATIONS), random.uniform(0.7, 2, 3))
    scan, clicks = save_nifti(tmp_path / "other.nii", blobs((30, 27, 24)), affine), {"b": [[15, 15, 12]]}
    bounds = [sorted(random.choice(size + 1, 2, replace=False).tolist()) for size in (30, 27, 24)]
    part = run(clicks, scan=scan, roi=np.ravel(bounds).tolist())
    whole, expected, box = run(clicks, scan=scan), np.zeros_like(part), tuple(slice(*each) for each in bounds)
    expected[box] = whole[box]
    np.testing.assert_array_equal(part, expected)
    forget(tmp_path)
    np.testing.assert_array_equal(run(clicks, scan=scan), whole)


@torch.no_grad()
def test_each_voxel_has_the_class_that_its_most_central_window_gives_it(run, model, tmp_path):
    network, voxels = publish(model), blobs((35, 16, 16))
    mask = run({"b": [[13, 5, 9]]}, scan=save_nifti(tmp_path / "ras.nii", voxels, affine_for("RAS", (1.5,) * 3)))
    inputs = torch.zeros((5, *voxels.shape))
    inputs[0], inputs[2, 13, 5, 9] = ((torch.from_numpy(voxels) + 50) / 130).clamp(0, 1), 1
    inputs[2] = GaussianFilter(3, 2.0)(inputs[None, 2:3])[0, 0]
    inputs[2] /= inputs[2].max()
    for start, own in [(0, range(12)), (9, range(13, 21)), (18, range(22, 26)), (19, range(27, 35))]:
        window = inputs[:, start : start + 16].clone()
        window[2] *= start <= 13
        np.testing.assert_array_equal(mask[own], network(window[None])[0].argmax(0)[np.array(own) - start])


def test_the_channels_are_monais_gaussians_with_the_background_last():
    clicks = Clicks(np.array([0, 2, 2, 2]), np.array([[0, 1, 2], [9, 9, 4], [11, 8, 5], [9, 9, 4]]))
    expected = torch.zeros((1, 3, 12, 20, 8))
    expected[0, 2, 0, 1, 2] = expected[0, 1, 9, 9, 4] = expected[0, 1, 11, 8, 5] = 1
    expected = GaussianFilter(3, 3.0)(expected)[0]
    expected[1:] /= expected[1:].amax(dim=(1, 2, 3), keepdim=True)
    settings = Settings(labels="a,b", clicks="labels", click_sigma=3)
    torch.testing.assert_close(click_channels(clicks, (12, 20, 8), settings), expected)


def test_slice_by_slice_the_channels_are_the_planes_of_the_whole_stacks():
    random, size = np.random.default_rng(0), (30, 14, 19)
    settings = Settings(labels="a", clicks="object", crop=(1, 14, 19), roi_size=(1, 14, 19))
    for count in (1, 2, 5, 40, 300):
        clicks = Clicks(random.integers(2, size=count), random.integers(size, size=(count, 3)))
        sliced = SlicedClicks.of(clicks, settings)
        planes = [sliced.added_to(at, torch.zeros((0, 1, *size[1:])), ()) for at in range(size[0])]
        torch.testing.assert_close(torch.cat(planes, dim=1), click_channels(clicks, size, settings))


@pytest.mark.parametrize(
    ("clicks", "reason"),
    [
        ({"a": [[61, 0, 0]]}, r"\[61, 0, 0\] of a lies outside scan.nii"),
        ({"a": [[-1, 0, 0]]}, "lies outside"),
        ({"a": [[float("nan"), 0, 0]]}, "lies outside"),
        ({"a": [1, 2, 3]}, "give a list of voxel indices"),
        ({"a": [[1, 2]]}, "give a list of voxel indices"),
        ({"liver": [[1, 2, 3]]}, "has no label .*liver"),
    ],
)
def test_a_click_that_cannot_be_followed_is_refused(run, scan, clicks, reason):
    with pytest.raises(lowmem.LowmemError, match=reason):
        run(clicks)
    assert not scan.with_name("mask.nii").exists()


def test_weights_that_have_learnt_no_clicks_refuse_them_whatever_the_model_file_says(run, tmp_path):
    publish(make_model(tmp_path, "plain"))
    with pytest.raises(lowmem.LowmemError, match="takes no clicks"):
        run({"a": [[1, 2, 3]]}, make_model(tmp_path, "plain", clicks="labels"))


@pytest.mark.slow
def test_the_command_line_takes_clicks(run, scan, tmp_path, capsys):
    command = ["segment", str(scan), "--model", "m", "--set", f"cache_dir={tmp_path / 'cache'}", "--set", "device=cpu"]
    clicks = ["--click", "b", "30", "20", "10", "--click", "background", "5", "6", "7", "--click", "b", "9", "40", "3"]
    assert main([*command, "-o", "cli.nii", *clicks]) == 0
    expected = run({"b": [[30, 20, 10], [9, 40, 3]], "background": [[5, 6, 7]]})
    np.testing.assert_array_equal(read_with_itk("cli.nii")[0], expected)
    assert (expected != run()).any()
