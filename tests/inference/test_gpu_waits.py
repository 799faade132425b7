"""A Run waits for the GPU at most once for each patch: the real GPU if there is one, else the simulated one."""

import numpy as np
import pytest
import torch

import lowmem
from benchmarks.counting import counting
from lowmem.inference import planning
from lowmem.models.checkpoint import write_checkpoint
from lowmem.networks.build import build_network
from lowmem.preprocessing.model_input import ModelInput
from lowmem.sliding_window.blending import Blender
from lowmem.sliding_window.predictors import TorchPredictor
from tests.support.gpus import Allocations, counting_waits, run_out, spy
from tests.support.helpers import TINY_NETWORK, affine_for, blobs, make_model, read_with_itk, save_nifti

NNUNET = {"resampling": "nnunet", "blending": "nnunet", "axes": "kji", "intensity": "zscore,masked"}
MODELS = {
    "stock": {"network": TINY_NETWORK, "labels": [f"l{n}" for n in range(12)]},
    "nnU-Net": NNUNET,
    "2D nnU-Net": NNUNET | {"spacing": "1,2,2", "roi_size": "1,16,16"},
    "TotalSegmentator": NNUNET | {"zoom": 1.7, "axes": "sar", "intensity": "zscore,first"},
    "sigmoid": {"activation": "sigmoid", "painted": True, "restoring": "probabilities"},
    "mirrored ensemble": {"mirror_axes": "1", "mirroring": True, "ensemble": "2.pt"},
    "fast": {"speed": "fast", "intensity": "-1000,200"},
    "half": {"precision": "fp16"},
}


@pytest.fixture
def runner(tmp_path, gpu):
    """Return a function that runs a model on the CPU, and gives one that does so on the GPU and compares the masks."""
    voxels = 4 * blobs((20, 22, 7))
    voxels[:12, :15] = -1000  # One patch is all air.
    scan = save_nifti(tmp_path / "scan.nii", voxels, affine_for("LPS", (1.1, 0.9, 2.6)))

    def runner(**stated):
        stated = {"spacing": 1.7, "roi_size": "8,8,6", "sw_batch_size": 1, "workers": 0} | stated
        on_cpu = make_model(tmp_path, **stated | {"precision": "fp32"})
        for seed, path in enumerate([on_cpu.published_path, tmp_path / "2.pt"]):
            write_checkpoint(path, build_network(on_cpu.configured, seed), on_cpu.configured)
        expected = read_with_itk(lowmem.segment(scan, on_cpu, "cpu.nii").path)[0]
        assert len(np.unique(expected)) > 2

        def run(**more):
            result = lowmem.segment(scan, make_model(tmp_path, **stated | more, device="cuda"), "gpu.nii")
            least = 0.999 if stated.get("precision", "fp32") == "fp32" else 0.99
            assert np.mean(read_with_itk(result.path)[0] == expected) > least
            return result.memory

        return run

    return runner


@pytest.fixture
def spilling(monkeypatch):
    """Have some overlap wait on the GPU, some in RAM and some on disk."""
    monkeypatch.setattr(planning, "_GPU_SPILL_BYTES", 4000)
    monkeypatch.setattr(planning, "SPILL_BYTES", 3000)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_patch_takes_at_most_one_wait(runner, spilling, gpu, monkeypatch, kind):
    run, so_far = runner(**MODELS[kind]), []
    spy(monkeypatch, Blender, "finish", lambda *_: so_far.append(waits()))
    for all_in_gpu in (False, True):
        so_far.clear()
        with counting(gpu) as counter, counting_waits() as waits:
            memory = run(all_in_gpu=all_in_gpu)
        assert memory["notes"] == []
        assert counter.peak_bytes <= memory["planned"]["gpu_bytes"]
        assert len(so_far) >= 6
        assert np.diff(so_far).max() <= 1


@pytest.mark.slow
def test_the_next_patch_is_read_and_queued_before_the_last_is_waited_for(runner, monkeypatch):
    run, steps = runner(), []
    spy(monkeypatch, ModelInput, "read", lambda *_: steps.append("read"))
    spy(monkeypatch, TorchPredictor, "__call__", lambda _, windows: windows.is_meta or steps.append("network"))
    spy(monkeypatch, Blender, "finish", lambda *_: steps.append("done"))
    for all_in_gpu in (False, True):
        steps.clear()
        run(all_in_gpu=all_in_gpu)
        assert steps == ["read", "network", *["read", "network", "done"] * (steps.count("done") - 1), "done"]


@pytest.mark.slow
def test_a_failure_while_overlap_is_on_its_way_to_ram_leaves_the_mask_alone(runner, spilling, gpu):
    run = runner()
    with Allocations(gpu) as allocations:
        run(all_in_gpu=True, sw_batch_size=2)
    for failing in np.random.default_rng(0).integers(1, allocations.count, 3).tolist():
        with Allocations(gpu, [failing]):
            assert "1 at a time instead of 2" in run(all_in_gpu=True, sw_batch_size=2)["notes"][0]


@pytest.mark.slow
def test_without_pinned_ram_a_run_stays_on_the_gpu(runner, monkeypatch):
    run, error = runner(), RuntimeError("CUDA error: out of memory")
    run_out(monkeypatch, torch, "empty", lambda *_, **options: options.get("pin_memory"), error=lambda: error)
    assert run(all_in_gpu=False)["notes"] == run(all_in_gpu=True)["notes"] == []
    assert error.__traceback__


@pytest.mark.slow
def test_a_full_gpu_does_without_the_copy_stream_before_it_is_left(runner, gpu):
    run = runner()
    with counting(gpu) as counter:
        with_stream = run(all_in_gpu=False)["planned"]["gpu_bytes"]
        assert with_stream <= 1.15 * counter.peak_bytes
    assert run(all_in_gpu=False, gpu_budget=int(1.2 * with_stream))["planned"]["gpu_bytes"] < with_stream
    with Allocations(gpu, [10]):
        (note,) = run(all_in_gpu=False)["notes"]
    assert "going on with the GPU waiting for each copy" in note


@pytest.mark.slow
@pytest.mark.parametrize("all_in_gpu", [False, True])
def test_nan_that_lies_only_in_the_overlap_is_found_before_its_patch_is_done(runner, monkeypatch, all_in_gpu):
    run, predict, calls = runner(precision="fp16"), TorchPredictor.__call__, []

    def overflowing(predictor, windows):
        outputs = predict(predictor, windows)
        if outputs.dtype == torch.float16 and not outputs.is_meta:
            calls.append(None)
            if len(calls) == 2:
                outputs[..., -1, -1, -1].fill_(torch.nan)
        return outputs

    monkeypatch.setattr(TorchPredictor, "__call__", overflowing)
    (note,) = run(all_in_gpu=all_in_gpu)["notes"]
    assert "fp16 gave NaN or infinity at patch 2 of" in note
