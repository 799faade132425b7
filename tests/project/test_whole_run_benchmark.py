"""Test what the benchmark of whole Runs rests on: its weights, its shortened scans and its account of results."""

import json
from argparse import Namespace
from dataclasses import replace
from pkgutil import resolve_name

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import SegResNet

from benchmarks import fitting
from benchmarks.measurement import Measurement
from benchmarks.nnunet_results import plain_unet
from benchmarks.whole_run import run_job
from benchmarks.whole_run_inputs import FIVE, NNUNET, PUBLISHED, SEGRESNET, Inputs
from benchmarks.whole_run_jobs import JOBS, OUR_PASS


@pytest.mark.parametrize(
    "build",
    [
        lambda width: plain_unet((2 * width, 4 * width, 5 * width), 3),
        lambda width: SegResNet(
            3, 8 * width, 1, 3, 0.2 if width > 1 else None, blocks_down=(1, 1), blocks_up=(1,)
        ).eval(),
    ],
    ids=["U-Net", "SegResNet"],
)
@torch.no_grad()
def test_a_widened_network_gives_the_logits_of_the_slim_one(build):
    torch.manual_seed(0)
    slim, wide, patch = build(1), build(4), torch.randn(1, 1, 8, 8, 8)
    for parameter in slim.parameters():
        parameter.normal_()
    wide.load_state_dict(fitting.widened(slim, build(4)))
    torch.testing.assert_close(wide(patch), slim(patch), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_confined_class_is_vetoed_away_from_its_place_and_other_classes_stay():
    torch.manual_seed(0)
    slim, wide = plain_unet((4, 16, 16), 3), plain_unet((8, 32, 32), 3)
    image, classes = torch.randn(8, 8, 8), torch.zeros(8, 8, 8)
    classes[:2, 2:6, 4:] = 1
    slim.decoder.seg_layers[-1].bias[1] = 10  # The class wins everywhere.
    fitting.widened(slim, wide)
    fitting.confine(slim, wide, [(image, classes), (-image, 0 * classes)], [1])
    logits = wide(image[None, None])[0]
    assert torch.equal(logits.argmax(0) == 1, classes == 1)
    assert not (wide(-image[None, None])[0].argmax(0) == 1).any()
    torch.testing.assert_close(logits[::2], slim(image[None, None])[0, ::2], rtol=1e-3, atol=1e-3)


@pytest.fixture
def inputs(tmp_path):
    voxels = np.broadcast_to(np.arange(500, dtype=np.int16), (2, 2, 500))
    nib.save(nib.Nifti1Image(voxels, np.diag([1, 1, 1.25, 1])), scan := tmp_path / "ct.nii.gz")
    return Inputs(tmp_path, scan, scan, PUBLISHED)


@pytest.mark.parametrize(
    ("model", "depth", "first", "count"),
    [(FIVE, 1, 173, 153), (SEGRESNET, 1, 192, 115), (NNUNET, 2, 86, 327), (FIVE, 0, 0, 500), (FIVE, 9, 0, 500)],
)
def test_a_shortened_scan_has_the_middle_slices_that_fill_its_patches(inputs, model, depth, first, count):
    (scan,) = inputs.studies(inputs.middle(model, depth)).iterdir()
    assert np.array_equal(nib.load(scan).dataobj[0, 0], np.arange(first, first + count))


def test_the_methods_whose_calls_are_counted_exist():
    assert all(callable(resolve_name(name)) for name in {OUR_PASS, *(job.peer_pass for job in JOBS.values())})


def test_a_failure_loses_no_other_result_and_ours_can_be_run_again_alone(inputs, monkeypatch, capsys):
    def program(run, seconds, labels):
        nib.save(nib.Nifti1Image(np.array([[labels]], np.uint8), np.eye(4)), run.mask)
        return Measurement(1, seconds, False, None)

    def ours(run, settings):
        if not settings:
            raise RuntimeError("It has crashed.")
        return program(run, 10 if "speed" in settings else 50, [0, 1, 2, 2])

    peers = {"Peer": lambda run: program(run, 100, [0, 1, 2, 3])}
    monkeypatch.setitem(JOBS, "five", replace(JOBS["five"], prepare=lambda each: each.folder, peers=peers, ours=ours))
    options, failures = {"depth": 1, "trim": 0, "cap": 1, "json": inputs.folder / "results.jsonl"}, []
    run_job("five", inputs, Namespace(programs=["peers", "default", "fast"], set=[], **options), failures)
    run_job("five", inputs, Namespace(programs=["default"], set=[("precision", "fp32")], **options), failures)
    run_job("five", inputs, Namespace(programs=["fast"], set=[], **options | {"depth": 2}), failures)

    assert failures == ["five: Ours"]
    assert [
        (each["program"], each["against"]) for each in map(json.loads, options["json"].read_text().splitlines())
    ] == [
        ("Peer", {}),
        ("Ours speed=fast", {"Peer": {"ratio": 10, "equal": 0.75, "target": 8}}),
        ("Ours precision=fp32", {"Peer": {"ratio": 2, "equal": 0.75, "target": 2.5}}),
        ("Ours speed=fast", {}),  # The peer has not been run on the longer scan.
    ]
    printed = capsys.readouterr().out
    assert "middle 153 of its 500 slices" in printed
    assert "10.00× as fast as Peer (target 8×: met)" in printed
    assert "2.00× as fast as Peer (target 2.5×: MISSED)" in printed
