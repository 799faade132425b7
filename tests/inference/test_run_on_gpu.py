"""Run on a GPU: the real one if there is one, else the simulated one."""

import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lowmem
from benchmarks.counting import counting
from lowmem.cache.store import Cache
from lowmem.devices.gpu import find_gpu
from lowmem.devices.placement import CPU
from lowmem.inference import grids
from lowmem.memory import claims
from lowmem.memory.spill import SpillBuffer
from lowmem.models.checkpoint import write_checkpoint
from lowmem.preprocessing.model_input import ModelInput
from lowmem.sliding_window import blending
from lowmem.sliding_window.predictors import TorchPredictor
from tests.support.gpus import Allocations, run_out, spy
from tests.support.helpers import (
    TINY_NETWORK,
    make_model,
    needs_simulated_gpu,
    publish_random_weights,
    read_with_itk,
    simulated,
    whole_volume_mask,
    write_scan,
)

BASE = {"network": TINY_NETWORK, "spacing": 1.3, "device": "cuda", "labels": [f"l{n}" for n in range(12)]}
WINDOWS = 18  # of the fixture `scan` at this spacing


@pytest.fixture(scope="module")
def cpu_mask(tmp_path_factory):
    """Segment on the CPU, and check the mask against the whole-volume one."""
    folder = tmp_path_factory.mktemp("cpu")
    scan, model = write_scan(folder), make_model(folder, **BASE | {"device": "cpu"})
    expected = whole_volume_mask(scan, publish_random_weights(model), model.configured)
    mask = read_with_itk(lowmem.segment(scan, model, folder / "cpu.nii").path)[0]
    assert len(np.unique(expected)) > 3
    assert np.mean(mask == expected) >= 0.9995
    return mask


@pytest.fixture
def run(tmp_path, scan, cpu_mask, gpu):
    """Segment on the GPU, check the mask against the CPU's, and return the result."""
    publish_random_weights(make_model(tmp_path, **BASE))

    def run(**settings):
        with counting(gpu) as counter:
            result = lowmem.segment(scan, make_model(tmp_path, **BASE | settings), tmp_path / "mask.nii")
        run.peak = counter.peak_bytes
        assert counter.live_bytes == 0
        if settings.get("precision", "fp32") == "fp32":
            assert np.mean(read_with_itk(result.path)[0] == cpu_mask) >= 0.9999
        return result

    return run


@pytest.mark.slow
def test_a_run_can_stay_on_the_cpu_beside_a_gpu(run):
    assert run(device="cpu").memory["device"] == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("all_in_gpu", [False, True, "auto"])
@pytest.mark.parametrize("sw_batch_size", [0, 1, 5])
def test_every_mode_gives_the_same_mask_in_the_planned_memory(run, gpu, all_in_gpu, sw_batch_size):
    memory = run(all_in_gpu=all_in_gpu, sw_batch_size=sw_batch_size).memory
    work = str(gpu.device) if all_in_gpu else "cpu"
    assert memory["stages"] == {"network": str(gpu.device), "preprocessing": work, "blending": work, "restoring": work}
    assert (memory["batch"], memory["precision"], memory["notes"]) == (sw_batch_size or 8, "fp32", [])
    assert run.peak <= memory["planned"]["gpu_bytes"] <= 1.1 * run.peak
    assert memory["measured"]["gpu_bytes"] >= run.peak


@pytest.mark.slow
@needs_simulated_gpu
def test_a_shrinking_budget_shrinks_the_plan_and_at_last_is_refused_with_one_that_works(run):
    budget, seen = run(all_in_gpu="auto").memory["planned"]["gpu_bytes"], []
    lean = run(all_in_gpu=False, sw_batch_size=1).memory["planned"]["gpu_bytes"]
    with pytest.raises(lowmem.LowmemError, match=r"What would work: set gpu_budget=(\w+)") as refusal:
        while True:
            memory = run(all_in_gpu="auto", gpu_budget=budget).memory
            assert memory["notes"] == []
            assert run.peak <= memory["planned"]["gpu_bytes"] <= budget
            seen.append((memory["batch"], memory["stages"]["blending"] != "cpu"))
            planned = memory["planned"]["gpu_bytes"]
            share = 0.85 if planned > lean else 0.96  # the last two plans lie close together
            budget = int(share * min(budget, 1.25 * planned))
    assert seen == sorted(seen, reverse=True)
    assert {(4, True), (1, True), (1, False)} <= set(seen)
    advised = str(refusal.value).split("gpu_budget=")[1].split(";")[0]
    result = run(all_in_gpu=True, gpu_budget=advised)
    assert [note for note in result.notes if "all_in_gpu does not fit" in note] == result.notes != []


@pytest.mark.slow
@pytest.mark.parametrize("all_in_gpu", [False, True])
def test_any_allocation_may_fail(run, gpu, all_in_gpu, tmp_path):
    def attempt(failing):  # with a cold cache, so that intensities are measured too
        with Allocations(gpu, failing) as allocations:
            result = run(all_in_gpu=all_in_gpu, sw_batch_size=2, cache_dir=tmp_path / f"cache{min(failing, default=0)}")
        return allocations.count, result.notes

    total, _ = attempt([])
    random = np.random.default_rng(0)
    for first in {1, total, *random.integers(1, total, 10).tolist()}:
        # Sometimes once, and sometimes from then on.
        _, notes = attempt(range(first, first + random.choice([1, 2, 10**6])))
        assert "ran out of memory" in notes[0]


STAGES = {
    "preprocessing": (ModelInput, "read", lambda _, box, device=CPU: device != CPU),
    "blending": (blending, "_add_overlap", lambda sums, *_: not sums.is_cpu),
    "spilling": (SpillBuffer, "filling", lambda _, key, shape, dtype, device: device != CPU),
    "restoring": (grids, "restore", lambda cell, *_: not cell.values.is_cpu),
    "network": (TorchPredictor, "__call__", lambda predictor, _: predictor._placement.network != CPU),
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_runs_out_steps_down_in_order_and_goes_on_from_its_window(run, gpu, monkeypatch, stage):
    run()  # measures the intensities
    finished = []
    spy(monkeypatch, blending.Blender, "finish", lambda _, index: finished.append(index))
    run_out(monkeypatch, *STAGES[stage], from_call=5)
    result = run(all_in_gpu=True, sw_batch_size=2)
    assert len(finished) == len(set(finished)) == WINDOWS
    steps = ["1 at a time instead of 2", "only the network on the GPU", "the network on the CPU, which is slower"]
    assert [note.split("going on with ")[1][:-1] for note in result.notes] == steps[: 3 if stage == "network" else 2]
    assert "patch 1 of" not in result.notes[0]
    assert result.memory["stages"]["blending"] == f"{gpu.device}, then cpu"


@pytest.mark.slow
@needs_simulated_gpu
def test_another_program_fills_the_gpu_during_a_run(run, gpu, monkeypatch):
    def fill(_, index):
        simulated.DRIVER.taken_by_others = gpu.total_bytes

    spy(monkeypatch, blending.Blender, "finish", fill)
    assert run(all_in_gpu=True).memory["stages"]["network"] == f"{gpu.device}, then cpu"
    for settings in ({}, {"gpu_budget": "8GiB"}):
        assert "free on the simulated GPU, so the network is on the CPU" in run(**settings).notes[0]


@pytest.mark.slow
@needs_simulated_gpu
def test_a_gpu_that_is_too_small_is_refused_unless_the_device_is_auto(run):
    simulated.DRIVER.facts.total_memory = 2**29
    assert run(device="auto").memory["device"] == "cpu"
    with pytest.raises(lowmem.LowmemError, match=r"What would work: set device=cpu\.$"):
        run()


@pytest.mark.slow
@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory",
    ],
)
def test_the_libraries_own_allocation_failures_count(run, monkeypatch, message):
    on_gpu = (torch.nn.Conv3d, "forward", lambda _, voxels: voxels.device.type not in ("cpu", "meta"))
    run_out(monkeypatch, *on_gpu, error=lambda: RuntimeError(message))
    assert "on the CPU" in run(sw_batch_size=1).notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["restoring", "network"])
@pytest.mark.parametrize("error", [RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), KeyboardInterrupt()])
def test_other_errors_end_the_run_and_leave_nothing_on_the_gpu(tmp_path, scan, gpu, monkeypatch, stage, error):
    model = make_model(tmp_path, network=TINY_NETWORK, device="cuda", all_in_gpu=True, sw_batch_size=1)
    publish_random_weights(model)
    run_out(monkeypatch, *STAGES[stage], from_call=3, error=lambda: error)
    with counting(gpu) as counter, pytest.raises(type(error)) as kept:
        lowmem.segment(scan, model, tmp_path / "mask.nii")
    assert kept.value is error
    assert counter.live_bytes == 0 < counter.peak_bytes
    assert not (tmp_path / "mask.nii").exists()


@pytest.mark.slow
def test_an_overflow_in_fp16_falls_back_to_fp32(tmp_path, scan, gpu):
    model = make_model(tmp_path, device="cuda", precision="fp16", intensity="none")
    network = publish_random_weights(model)
    assert lowmem.segment(scan, model, "half.nii").memory["precision"] == "fp16"
    network.conv.weight.data *= 1e4
    write_checkpoint(model.published_path, network, model.configured)
    result = lowmem.segment(scan, model, "mask.nii")
    assert result.memory["precision"] == "fp32"
    assert "fp16 gave NaN or infinity" in result.notes[0]
    assert np.mean(read_with_itk(result.path)[0] == whole_volume_mask(scan, network, model.configured)) >= 0.9995


HOLD = """
import sys, filelock
with filelock.FileLock(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_a_trainers_claim_sends_run_to_the_cpu_until_its_process_is_killed(run, gpu, tmp_path):
    claim = Cache(tmp_path / "cache").root / "claims" / gpu.identity / f"1_{2**30}_{7 * 2**27}_trainer.claim"
    claim.parent.mkdir(parents=True)
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, claim], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as trainer:
        trainer.stdout.readline()
        assert "that training or another job leaves" in run().notes[0]
        assert run(gpu_budget="1GiB").memory["device"] == "cpu"
        assert run(gpu_budget="1.5GiB").memory["device"] == gpu.name
        trainer.kill()
    assert run().memory["device"] == gpu.name
    assert not claim.exists()


@needs_simulated_gpu
def test_a_gpu_that_torch_has_no_code_for_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(simulated.DRIVER, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    with pytest.raises(lowmem.LowmemError, match="lowmem doctor"):
        find_gpu("auto")


@needs_simulated_gpu
def test_the_simulated_gpu_refuses_what_a_real_one_would(gpu):
    ones = torch.ones(3, device=gpu.device)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with gpu.capped(4096), pytest.raises(torch.OutOfMemoryError):
        torch.ones(1025, device=gpu.device)
    assert torch.ones(1025, device=gpu.device).sum().item() == 1025


def test_a_job_waits_for_a_run_but_not_for_ever(tmp_path, gpu, monkeypatch):
    folder, run = claims.Claims(tmp_path, gpu), claims.Claim(False, 1, 2)
    held = ExitStack()
    held.enter_context(folder.hold(run))
    with monkeypatch.context() as patch:
        patch.setattr(claims, "_PATIENCE_SECONDS", 0.2)
        with folder.locked() as others:
            assert others == [run]
    monkeypatch.setattr(claims, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: held.close()))
    with folder.locked() as others:
        assert others == []
