"""Train on a GPU: the real one if there is one, else the simulated one."""

import itertools
import threading

import numpy as np
import pytest
import torch

import lowmem
from benchmarks.counting import counting
from lowmem.data import batches
from lowmem.devices.placement import CPU
from lowmem.errors import OutOfGpuMemoryError
from lowmem.evaluation import baseline
from lowmem.models.checkpoint import read_checkpoint
from lowmem.optimization import gradients, learner
from lowmem.optimization.learner import Learner
from lowmem.reporting.stats import read_stats
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.training.loop import Loop
from lowmem.utils.units import MIB
from tests.support.gpus import Allocations, run_out, spy
from tests.support.helpers import TINY_NETWORK, needs_simulated_gpu, publish_random_weights, quick_model, simulated

# Dropout draws other numbers for another micro-batch or on another device.
NO_DROPOUT = TINY_NETWORK | {"dropout_prob": None}
BATCH_NORM = {"_target_": "UNet", "channels": [4, 8, 8], "strides": [2, 2], "num_res_units": 1, "norm": "batch"}
COARSE = "1.4,1.6,1.6"  # A scan of `studies` then has 12 windows, and not 48.


@pytest.fixture
def train(tmp_path, studies, gpu):
    """Train from new weights for four steps, and return the result."""
    names = (f"m{n}" for n in itertools.count())

    def train(**settings):
        base = {"network": NO_DROPOUT, "device": "cuda", "precision": "fp32", "steps_per_epoch": 2, "batch_size": 2}
        base |= {"val_interval": 2, "spacing": COARSE}
        train.model = quick_model(tmp_path, name=next(names), **base | settings)
        with counting(gpu) as counter:
            result = lowmem.train(train.model, lowmem.find_cases(studies))
        train.peak = counter.peak_bytes
        assert counter.live_bytes == 0
        return result

    return train


def assert_same_weights(first, second):
    """A step moves a weight by about 3e-3. Adam does that to rounding noise too, where the true gradient is zero."""
    first, second = (
        torch.cat([each.flatten() for each in read_checkpoint(r.weights).state.values()]) for r in (first, second)
    )
    assert (first - second).abs().quantile(0.97) < 3e-5


@pytest.mark.slow
@pytest.mark.parametrize("all_in_gpu", [False, True, "auto"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_mode_gives_the_cpus_weights_in_the_planned_memory(train, gpu, all_in_gpu, checkpointing):
    expected, result = train(device="cpu"), train(all_in_gpu=all_in_gpu, checkpointing=checkpointing)
    assert_same_weights(result, expected)
    assert result.dice == pytest.approx(expected.dice, abs=0.002)
    memory = result.memory
    assert train.peak <= memory["planned"]["gpu_bytes"] <= 1.1 * train.peak
    assert memory["stages"]["augmentation"] == (str(gpu.device) if all_in_gpu else "cpu")
    assert (memory["stages"]["patches"], memory["stages"]["validation"]) == ("cpu", str(gpu.device))
    assert (memory["checkpointing"], memory["notes"]) == (checkpointing, [])
    assert read_stats(train.model)["memory"] == memory
    assert {tensor.device.type for tensor in torch.load(result.weights)["model"].values()} == {"cpu"}


@pytest.mark.slow
@needs_simulated_gpu
def test_a_small_budget_keeps_the_batch_by_accumulating_and_a_smaller_one_is_refused(train, tmp_path):
    whole = train(batch_size=5)
    budget = whole.memory["planned"]["gpu_bytes"] // 2
    split = train(batch_size=5, gpu_budget=budget)
    assert (split.memory["batch"] < 3, split.memory["checkpointing"], split.memory["notes"]) == (True, True, [])
    assert train.peak <= split.memory["planned"]["gpu_bytes"] <= min(1.1 * train.peak, budget)
    assert_same_weights(split, whole)

    with pytest.raises(lowmem.LowmemError, match="train with roi_size=32,32,32"):
        train(roi_size=64, gpu_budget="20MiB", cache_dir="unused")
    assert "needs at least" in read_stats(train.model)["error"]
    assert list((tmp_path / "unused").rglob("scan-*")) == []
    assert train(roi_size=32, gpu_budget="20MiB", max_epochs=1).memory["notes"] == []


@pytest.mark.slow
@pytest.mark.parametrize("network", [TINY_NETWORK if simulated else NO_DROPOUT, BATCH_NORM])
def test_any_allocation_may_fail(train, gpu, network):
    def attempt(failing):
        with Allocations(gpu, failing) as allocations:
            return train(network=network, all_in_gpu=True, batch_size=1), allocations.count

    expected, total = attempt([])
    random = np.random.default_rng(0)
    for first in {1, *random.integers(1, total, 5).tolist()}:
        result, _ = attempt(range(first, first + random.choice([1, 2, 10**6])))
        assert "ran out of memory" in result.memory["notes"][0]
        assert result.steps == 4
        assert_same_weights(result, expected)


@pytest.mark.slow
def test_training_steps_down_in_order_and_tries_the_gpu_again_in_the_next_epoch(train, gpu, monkeypatch):
    expected, tried = train(), []

    def full_in_the_second_step(network, head, classes, batch, placement, *_):
        tried.append(placement)
        if 2 <= len(tried) <= 5:
            raise torch.OutOfMemoryError

    spy(monkeypatch, learner, "backpropagate", full_in_the_second_step)
    result = train(all_in_gpu=True)
    assert [note.split("going on with ")[1][:-1].split()[0] for note in result.memory["notes"]] == [
        "checkpointing",
        "1",
        "only",
        "the",
    ]
    assert [placement.network == CPU for placement in tried] == [False] * 5 + [True, False, False]
    assert_same_weights(result, expected)


@pytest.mark.slow
def test_validation_has_a_dry_run_before_the_first_step(train, monkeypatch):
    steps = []
    spy(monkeypatch, Learner, "step", lambda *_: steps.append(None))
    with monkeypatch.context() as patch:
        run_out(
            patch,
            TorchPredictor,
            "__call__",
            lambda runner, _: runner._placement.network.type != "meta",
            error=TypeError,
        )
        with pytest.raises(TypeError):
            train()
    monkeypatch.setattr("lowmem.cache.eviction.usable_disk", lambda _: 0)
    monkeypatch.setattr("lowmem.utils.disk.usable_disk", lambda folder, _: 0 if "cache" in folder.parts else 2**40)
    monkeypatch.setattr("lowmem.inference.planning.SPILL_BYTES", 1000)
    with pytest.raises(lowmem.LowmemError, match="scratch space"):
        train()
    assert steps == []


@pytest.mark.slow
def test_validation_steps_down_by_itself(train, gpu, monkeypatch):
    expected = train()
    run_out(monkeypatch, TorchPredictor, "__call__", lambda runner, _: runner._placement.network == gpu.device)
    result = train()
    assert result.dice == pytest.approx(expected.dice, abs=0.002)
    assert (result.memory["stages"]["network"], result.memory["stages"]["validation"]) == (
        str(gpu.device),
        f"{gpu.device}, then cpu",
    )


@pytest.mark.slow
@needs_simulated_gpu
@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 6), "bf16")])
def test_reduced_precision_learns_as_fp32_does(train, capability, precision):
    train()
    expected = read_stats(train.model)["loss"]
    simulated.DRIVER.facts.major, simulated.DRIVER.facts.minor = capability
    memory = train(precision="auto").memory
    assert (memory["precision"], memory["notes"]) == (precision, [])
    assert train.peak <= memory["planned"]["gpu_bytes"] <= 1.1 * train.peak
    assert read_stats(train.model)["loss"] == pytest.approx(expected, rel=0.02)
    assert read_stats(train.model)["loss"] != expected


@pytest.mark.slow
def test_fp16_lowers_its_loss_scale_instead_of_losing_steps(train, monkeypatch):
    train()
    expected = read_stats(train.model)["loss"]
    monkeypatch.setattr(learner, "_FIRST_LOSS_SCALE", 2.0**24)
    tries = []
    spy(monkeypatch, learner, "backpropagate", lambda *_: tries.append(None))
    assert train(precision="fp16").memory["precision"] == "fp16"
    assert len(tries) > 4
    assert read_stats(train.model)["loss"] == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_in_fp16_is_computed_again_in_fp32(train, monkeypatch):
    expected, sums = train(network=BATCH_NORM), gradients.class_sums

    def overflowing(output, *rest):
        return sums(output * (torch.inf if output.dtype == torch.float16 else 1), *rest)

    monkeypatch.setattr(gradients, "class_sums", overflowing)
    result = train(network=BATCH_NORM, precision="fp16")
    assert result.memory["notes"] == ["fp16 gave NaN or infinity at step 1; going on with fp32."]
    assert_same_weights(result, expected)


@pytest.mark.slow
def test_the_data_path_never_touches_the_gpu(train, gpu, monkeypatch):
    def forbidden(*_, **__):
        raise AssertionError("CUDA was asked")

    places = set()
    spy(
        monkeypatch,
        batches,
        "augment",
        lambda images, _: places.add((images.device.type, threading.current_thread().name[:6])),
    )
    train()
    assert places == {("cpu", "lowmem")}
    for name in ("_lazy_init", "_lazy_call", "manual_seed", "manual_seed_all", "get_rng_state", "mem_get_info"):
        monkeypatch.setattr(torch.cuda, name, forbidden)
    with Allocations(gpu) as allocations:
        train(device="cpu", network=TINY_NETWORK | {"dropout_prob": 0.1})
    assert allocations.count == 0


@pytest.mark.slow
@needs_simulated_gpu
def test_a_run_during_training_shares_the_budget(train, tmp_path, scan, gpu, monkeypatch):
    alone = train(batch_size=1)
    # Enough for plain training, but not with a Run beside it.
    budget = int(1.3 * alone.memory["planned"]["gpu_bytes"])
    served = quick_model(tmp_path, network=TINY_NETWORK, device="cuda", gpu_budget=budget, all_in_gpu="auto")
    publish_random_weights(served)
    runs, peaks = [], []

    def run_now(*_):
        peaks.append(simulated.DRIVER.counter.peak_bytes)
        runs.append(lowmem.segment(scan, served, "mask.nii").memory)

    spy(monkeypatch, Loop, "run_epoch", run_now)
    beside = train(batch_size=1, gpu_budget=budget)
    assert [(run["device"], run["notes"]) for run in runs] == [(gpu.name, [])] * 2
    assert (beside.memory["checkpointing"], beside.memory["notes"]) == (True, [])
    assert max(peaks) + runs[0]["measured"]["gpu_bytes"] <= budget
    assert_same_weights(beside, alone)


@pytest.mark.slow
@needs_simulated_gpu
def test_a_run_fits_beside_training_on_a_tight_gpu_even_if_slicer_has_grown(train, tmp_path, scan, gpu, monkeypatch):
    served = quick_model(tmp_path, network=TINY_NETWORK, device="cuda")
    publish_random_weights(served)
    simulated.DRIVER.taken_by_others = gpu.total_bytes - 1200 * MIB
    devices = []

    def run_now(*_):
        simulated.DRIVER.taken_by_others += 100 * MIB
        devices.append(lowmem.segment(scan, served, "mask.nii").memory["device"])

    spy(monkeypatch, Loop, "run_epoch", run_now)
    assert train().memory["notes"] == []
    assert devices == [gpu.name] * 2


@pytest.mark.slow
@needs_simulated_gpu
def test_splitting_the_batch_of_a_batch_norm_network_is_reported(train):
    budget = train(network=BATCH_NORM).memory["planned"]["gpu_bytes"]
    assert "batch norm sees" in train(network=BATCH_NORM, batch_size=8, gpu_budget=budget).memory["notes"][0]


def test_served_weights_that_there_is_no_room_to_score_are_not_replaced(tmp_path, studies, gpu, monkeypatch):
    model = quick_model(tmp_path, device="cuda")
    publish_random_weights(model)
    served = model.published_path.read_bytes()
    run_out(monkeypatch, baseline, "load_network", lambda _: True, error=OutOfGpuMemoryError)
    with pytest.raises(lowmem.LowmemError):
        lowmem.train(model, lowmem.find_cases(studies))
    assert model.published_path.read_bytes() == served
