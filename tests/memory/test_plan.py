"""Memory is planned without a GPU."""

import json
import re

import numpy as np
import pytest
import torch

import lowmem
from lowmem.cli import main
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.estimate import profile_of
from lowmem.networks.build import build_network
from lowmem.utils.units import GIB
from tests.support.helpers import (
    TINY_NETWORK,
    make_model,
    publish_random_weights,
    quick_model,
)


@pytest.fixture
def plan(capsys):
    def plan(*scans, status=0, model="m", **settings):
        flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        assert main(["plan", *map(str, scans), "--model", model, "--json", *flags]) == status
        return json.loads(capsys.readouterr().out)

    return plan


def labels(classes):
    return ",".join(f"l{n}" for n in range(1, classes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "settings"),
    [
        (2, {"labels": labels(13)}),
        (2, {"labels": labels(105)}),
        (4, {"labels": labels(13), "roi_size": 128}),
        (4, {"labels": labels(13), "network": "{_target_: SwinUNETR, feature_size: 48}"}),
    ],
)
def test_the_large_networks_fit_small_gpus_with_their_patch_unchanged(plan, budget, settings):
    plans = plan(device="cuda", gpu_budget=f"{budget}GiB", precision="fp32", all_in_gpu="auto", **settings)
    for job in plans.values():
        assert 0 < job["gpu_bytes"] == sum(job["gpu"].values()) < job["gpu_bytes_with_margin"] <= budget * GIB
        assert job["roi_size"] == [settings.get("roi_size", 96)] * 3
        assert job["stages"]["network"].startswith("cuda")
    assert plans["train"]["checkpointing"]


@pytest.mark.slow
def test_run_and_train_fit_side_by_side_in_8_gib_without_checkpointing(plan):
    run, train = plan(model="segmentation", device="cuda", gpu_budget="8GiB").values()
    assert run["gpu_bytes_with_margin"] + train["gpu_bytes_with_margin"] < 8 * GIB
    assert not train["checkpointing"]


@pytest.mark.slow
def test_the_number_of_classes_does_not_change_the_plan_beyond_the_heads_own_weights(plan):
    few, many = (plan(labels=labels(n), device="cuda", gpu_budget="2GiB", all_in_gpu=True) for n in (40, 256))
    for job in ("run", "train"):
        assert many[job]["gpu_bytes"] == pytest.approx(few[job]["gpu_bytes"], rel=0.001)
        assert many[job]["ram_bytes"] == pytest.approx(few[job]["ram_bytes"], rel=0.01)


@pytest.mark.slow
def test_on_the_cpu_the_ram_budget_decides(plan):
    roomy = plan(model="segmentation", device="cpu", ram_budget="20GiB")
    tight = plan(model="segmentation", device="cpu", ram_budget=roomy["train"]["ram_bytes"] * 4 // 5)
    assert (roomy["run"]["gpu_bytes"], roomy["train"]["gpu_bytes"]) == (0, 0)
    assert (roomy["train"]["checkpointing"], tight["train"]["checkpointing"]) == (False, True)
    assert tight["train"]["ram_bytes"] <= tight["train"]["ram_budget"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "device"), [("gpu_budget", "cuda"), ("ram_budget", "cpu")])
def test_what_a_refusal_advises_works(plan, name, device):
    given = {"model": "segmentation", "device": device}
    for job, refused in plan(status=1, **given, **{name: "300MiB"}).items():
        advised = re.search(rf"set {name}=([\d.]+\w+)", refused["refusal"])[1]
        assert plan(status=int(job == "run"), **given, **{name: advised})[job]["fits"]


@pytest.mark.slow
def test_a_refusal_names_checkpointing_and_a_smaller_patch(plan):
    refusal = plan(status=1, model="segmentation", device="cuda", gpu_budget="2GiB", checkpointing=False)["train"][
        "refusal"
    ]
    assert "set checkpointing=auto; or train with roi_size=64,64,64" in refusal


@pytest.mark.slow
def test_a_network_too_large_to_build_is_refused_all_the_same(plan):
    assert (
        plan(status=1, labels="a", device="cpu", **{"network.init_filters": 4096})["run"]["ram"]["weights"] > 1000 * GIB
    )


def test_run_is_planned_with_the_patch_of_its_weights_and_the_header_of_its_scan(plan, tmp_path, scan, capsys):
    model = make_model(tmp_path)
    publish_random_weights(model)
    plans = plan(scan, roi_size=32, device="cpu")
    assert (plans["run"]["roi_size"], plans["train"]["roi_size"]) == ([16] * 3, [32] * 3)
    assert plans["run"]["ram_bytes"] == lowmem.segment(scan, model, "mask.nii").memory["planned"]["ram_bytes"]
    assert main(["plan", "--model", "m", "--set", "gpu_budget=1GB"]) == 0
    assert re.search(r"Train +GPU +RAM\n +weights .*\n +optimizer", capsys.readouterr().out)


def test_a_ram_budget_sends_the_overlap_to_disk_and_leaves_the_mask_alone(tmp_path, scan, monkeypatch):
    monkeypatch.setattr("lowmem.inference.planning.read_bytes", lambda *_, **__: 0)  # or caching would be the peak
    publish_random_weights(make_model(tmp_path))
    roomy = lowmem.segment(scan, make_model(tmp_path), "roomy.nii")
    budget = roomy.memory["planned"]["ram_bytes"] - 100_000
    tight = lowmem.segment(scan, make_model(tmp_path, ram_budget=budget), "tight.nii")
    assert tight.memory["planned"]["ram_bytes"] <= budget
    assert tight.path.read_bytes() == roomy.path.read_bytes()


class Choosy(torch.nn.Conv3d):
    """This network reads values, so it cannot run on the meta device."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)

    def forward(self, voxels):
        return super().forward(voxels if voxels.max() < 1e9 else -voxels)


@pytest.mark.slow
def test_a_network_that_needs_values_is_planned_and_trained(tmp_path, studies):
    model = quick_model(tmp_path, network={"_target_": "tests.memory.test_plan.Choosy"}, batch_size=2)
    assert lowmem.train(model, lowmem.find_cases(studies)).memory["planned"]["ram_bytes"] > 0


@pytest.mark.parametrize("trains", [False, True])
def test_without_onednn_the_plan_holds_what_torch_allocates(tmp_path, monkeypatch, trains):
    def work(network, placement):
        with torch.set_grad_enabled(trains):
            output = network(torch.zeros((1, 1, 24, 24, 24), device=placement.network))
            if trains:
                output.sum().backward()

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    settings = make_model(tmp_path, network=TINY_NETWORK, roi_size=24).configured
    network, on_cpu = build_network(settings), Placement(CPU, CPU)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work(network, on_cpu)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    assert 0.95 * measured < profile_of(settings).peak(f"test {trains}", work, on_cpu).on_cpu < 1.2 * measured
