"""A Run takes the CPU's back end where it pays, checks it against torch, and goes on without it if need be."""

import re
import sys

import numpy as np
import pytest
import torch
from monai.networks.nets import UNet

import lowmem
from lowmem.devices import precision
from lowmem.devices.placement import CPU, Placement
from lowmem.inference.planning import RunPlanner
from lowmem.memory.budget import Budget
from lowmem.networks.backend import jit, layers, winograd
from lowmem.networks.backend.choice import LLVM_BYTES
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.backend_check import CheckedPredictor, _middle
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.volumes.geometry import Geometry
from tests.support.helpers import blobs, make_model, publish_random_weights, read_with_itk, save_nifti

NETWORK = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]}


@pytest.fixture
def run(tmp_path):
    """The scan starts with a patch of one value, as a CT does whose air is clipped."""
    voxels = blobs((64, 24, 24))
    voxels[:28] = voxels.min()
    scan = save_nifti(tmp_path / "scan.nii.gz", voxels)
    given = {"labels": "a,b,c", "network": NETWORK, "roi_size": 24, "spacing": 1, "intensity": "none", "device": "cpu"}
    publish_random_weights(make_model(tmp_path, **given))

    def segment(**options):
        result = lowmem.segment(scan, make_model(tmp_path, **given | options), tmp_path / "mask.nrrd")
        return read_with_itk(result.path)[0], result

    return segment


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mirroring": True, "overlap": 0}, {"sw_batch_size": 2}])
def test_the_back_end_gives_torchs_mask(run, options):
    (expected, plain), (mask, result) = run(**options), run(backend="winograd", **options)
    assert (plain.memory["backend"], result.memory["backend"], result.memory["notes"]) == ("torch", "winograd", [])
    assert len(np.unique(expected)) > 2 and (mask == expected).mean() > 0.9999


def wrong_on_contrast(parts, weight, bias, result):
    winograd.convolve(parts, weight, bias, result)
    if weight.shape[1] == 1 and parts[0].std() > 5:  # The noise that stands in for a blank patch has less.
        result[::4] *= 1.05


def giving_nan(parts, weight, bias, result):
    result.fill_(torch.nan)


def failing_at_full_size(parts, weight, bias, result):
    if len(result) == 24:
        raise RuntimeError("view size is not compatible")
    winograd.convolve(parts, weight, bias, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (wrong_on_contrast, r"patch 2 of 4 \(its output differs from torch's by"),
        (giving_nan, r"patch 1 of 4 \(its output differs"),
        (failing_at_full_size, r"patch 1 of 4 \(view size is not compatible\)"),
    ],
)
def test_a_faulty_back_end_is_replaced_by_torch(run, monkeypatch, caplog, fault, cause):
    expected, _ = run()
    monkeypatch.setattr(layers, "convolve", fault)
    mask, result = run(backend="winograd")
    (note,) = result.memory["notes"]
    assert re.search(cause, note) and "going on with backend=torch" in note and note in caplog.text
    assert result.memory["backend"] == "torch" and (mask == expected).mean() > 0.9999


@pytest.mark.slow
def test_a_run_needs_neither_llvm_nor_the_right_to_compile(run, monkeypatch):
    def forbid():
        raise PermissionError("cannot allocate executable memory")

    monkeypatch.setattr(jit.binding, "check_jit_execution", forbid)
    monkeypatch.setattr(winograd, "_convolution", winograd._Convolution)
    assert "cannot allocate executable memory" in run(backend="winograd")[1].memory["notes"][0]
    monkeypatch.setitem(sys.modules, layers.__name__, None)
    assert run(backend="winograd")[1].memory["backend"] == "torch"


class OneSizeOnly(torch.nn.Conv3d):
    def forward(self, windows):
        assert windows.shape[2:] == (32, 32, 32)
        return super().forward(windows)


@torch.no_grad()
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.Sequential(OneSizeOnly(1, 4, 1), torch.nn.Conv3d(4, 2, 3, padding=1)),
        lambda: UNet(3, 1, 2, (8, 8, 8, 8), (2, 2, 2), num_res_units=2),
    ],
)
def test_neither_a_blank_window_nor_a_network_of_one_size_fails_the_check(build):
    network, window = build().eval(), torch.zeros(1, 1, 32, 32, 32)
    predictor = CheckedPredictor(network, lambda each: TorchPredictor(each, Placement(CPU, CPU), None, 2))
    assert predictor(window).shape == (1, 2, 32, 32, 32)
    window[..., 12:] = torch.rand(32, 32, 20, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(predictor(window), network(window), atol=1e-3, rtol=0)


def plan_of(ram_bytes=2**40, **settings):
    settings = RunSettings(labels="a", network={"_target_": "SegResNet", "init_filters": 8}, roi_size=96, **settings)
    return RunPlanner(settings, [Geometry((64, 64, 64), np.eye(4))], Budget(None, 0, ram_bytes)).choose()


@pytest.mark.parametrize(
    ("settings", "backend", "computes_in"),
    [
        ({}, "winograd", "fp32"),
        ({"speed": "fast"}, "winograd", "fp32"),
        ({"speed": "fast", "backend": "torch"}, "torch", "bf16"),
        ({"precision": "bf16"}, "torch", "bf16"),
    ],
)
def test_the_back_end_is_chosen_unless_another_or_bf16_is_asked_for(monkeypatch, settings, backend, computes_in):
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: True)
    placement = plan_of(**settings).placement
    assert (placement.backend, placement.precision) == (backend, computes_in)


def test_the_plan_counts_the_back_end_and_does_without_it_if_only_torch_fits():
    tight = plan_of(plan_of(backend="torch").ram_bytes)
    assert tight.placement.backend == "torch" and "back end does not fit" in tight.notes[0]
    assert plan_of().ram_bytes >= plan_of(backend="torch").ram_bytes + LLVM_BYTES


@pytest.mark.parametrize(
    ("window", "part"),
    [
        ((128, 112, 96), (64, 32, 32)),
        ((160, 192, 40), (64, 64, 16)),
        ((1, 512, 20), (1, 256, 16)),
        ((8, 24, 7), (8, 16, 7)),
    ],
)
def test_the_part_that_is_checked_can_be_halved_as_often_as_the_window(window, part):
    assert _middle(torch.empty(1, 1, *window, device="meta")).shape[2:] == part
