"""Two ranks train and segment together, on gloo, in real processes."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.multiprocessing import start_processes

import lowmem
from benchmarks.forking import warm_context
from lowmem.devices.process_group import SINGLE_PROCESS, ProcessGroup
from lowmem.reporting.stats import read_stats
from lowmem.training import trainer
from lowmem.training.launch import launch
from tests.support import ranks
from tests.support import torchrun as launcher
from tests.support.helpers import ORGANS, TINY_NETWORK, publish_random_weights, quick_model

U_NET = {"_target_": "DynUNet", "kernel_size": [3, 3, 3], "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
U_NET |= {"filters": [8, 8, 8]}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@pytest.fixture
def quick_starts(monkeypatch):
    context = warm_context()

    def start(*arguments, **options):
        return start_processes(*arguments, **options | {"start_method": context.get_start_method()})

    monkeypatch.setattr("lowmem.training.launch.start_processes", start)
    return context


def torchrun(*arguments):
    command = [sys.executable, launcher.__file__, "--nproc-per-node=2", "-m", "lowmem", *arguments]
    root = str(Path(__file__).parents[2])
    paths = {"PYTHONPATH": os.pathsep.join([root, os.environ["PYTHONPATH"]])}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | paths | LOOPBACK)


@pytest.mark.slow
def test_two_ranks_have_the_patches_and_gradients_of_one_with_their_whole_batch(
    tmp_path, studies, monkeypatch, quick_starts
):
    cases = lowmem.find_cases(studies)
    halves, whole = (quick_model(tmp_path, network=U_NET, batch_size=count).configured for count in (2, 4))
    first, second = launch(partial(ranks.steps, halves, cases), 2)
    ((images, gradients, _),) = ranks.steps(whole, cases, SINGLE_PROCESS, monkeypatch)
    assert not torch.equal(first[0], second[0])
    assert torch.equal(torch.cat([first[0], second[0]], dim=1), images)
    assert (first[2], second[2]) == (0, 1)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
    largest = max(each.abs().max() for each in gradients[0])
    torch.testing.assert_close(first[1], gradients, rtol=0, atol=1e-4 * largest)


@pytest.mark.slow
def test_ranks_divide_caching_and_validation_and_end_with_one_network(tmp_path, studies, quick_starts):
    network = U_NET | {"norm_name": "batch"}
    model, cases = quick_model(tmp_path, network=network, val_split=0.5, val_interval=9), lowmem.find_cases(studies)
    publish_random_weights(model)
    results, cached, validated, states = zip(*launch(partial(ranks.train_and_report, model, cases), 2), strict=True)
    assert results[0] == results[1]
    assert [len(each) for each in cached] == [4, 4]
    assert [(len(each), len(set(each))) for each in validated] == [(2, 1), (2, 1)]  # the served weights, and the new
    torch.testing.assert_close(*states, rtol=0, atol=0)
    held_out = [case for case in cases if case.name in (*validated[0], *validated[1])]
    assert lowmem.evaluate(model, held_out).mean == pytest.approx(read_stats(model)["best_metric"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "message"), [("dies", "is gone"), ("fails", "Rank 1 failed: its disk"), ("freezes", "")]
)
def test_a_lost_rank_ends_the_run_and_it_can_be_resumed(tmp_path, studies, quick_starts, fate, message):
    """No launcher ends the survivor, as on two hosts."""
    model, cases, store = quick_model(tmp_path), lowmem.find_cases(studies), launcher.store_on_loopback()
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True"} | LOOPBACK
    processes = [
        quick_starts.Process(target=ranks.train_until, args=(fate, model, cases, variables | {"RANK": rank}))
        for rank in "01"
    ]
    for process in processes:
        process.start()
    try:
        processes[0].join(200)
        assert processes[0].exitcode == 1
    finally:
        for process in processes:
            process.kill()
            process.join(30)
    assert read_stats(model)["stage"] == ("failed" if message else "interrupted")
    assert message in read_stats(model).get("error", "")
    assert lowmem.train(model, cases).steps == 6
    assert read_stats(model)["resumed_at"] == 3


@pytest.mark.slow
def test_multi_gpu_starts_a_process_for_each_gpu_and_reports_their_faults(tmp_path, studies, monkeypatch):
    counts = []
    monkeypatch.setattr("lowmem.training.launch.gpu_names", lambda: ["first", "second"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the ranks find none, and use the CPU
    model = quick_model(tmp_path, labels="none:77").with_request({"device": "cuda:0", "multi_gpu": True})
    with pytest.raises(lowmem.LowmemError, match="no usable labelled scan"):
        lowmem.train(model, lowmem.find_cases(studies))
    monkeypatch.setattr(trainer, "launch", lambda _, count: counts.append(count))
    for request in ({"device": "cuda:0", "multi_gpu": True}, {"device": "cpu", "multi_gpu": True}):
        lowmem.train(quick_model(tmp_path).with_request(request), lowmem.find_cases(studies))
    assert counts == [2]


@pytest.mark.slow
def test_a_process_that_multi_gpu_has_started_may_die(quick_starts):
    with pytest.raises(lowmem.LowmemError, match="has died"):
        launch(ranks.die_as_second, 2)


def test_each_rank_of_a_host_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    group = ProcessGroup(rank=3, size=4, local_rank=1, local_size=2)
    assert (group.take_device("cuda"), group.take_device("cpu"), SINGLE_PROCESS.take_device("cuda:3")) == (
        "cuda:1",
        "cpu",
        "cuda:3",
    )
    with pytest.raises(lowmem.LowmemError, match="CUDA_VISIBLE_DEVICES"):
        group.take_device("cuda:0")


@pytest.mark.slow
def test_torchrun_trains_from_the_labels_alone(tmp_path, studies):
    (tmp_path / "m.yaml").write_text(f"labels: [{ORGANS}]\nmax_minutes: 0.05\ncache_dir: cache\ndevice: cpu")
    done = torchrun("train", "studies", "--model", "m.yaml", "--set", "steps_per_epoch=5")
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("published"), done.stderr.count("Chosen from")) == (1, 1)
    assert read_stats(lowmem.load_model("m.yaml"))["ranks"] == 2


@pytest.mark.slow
def test_torchrun_divides_a_folder_skips_what_is_done_and_outlasts_a_bad_scan(tmp_path, studies):
    model = quick_model(tmp_path, network=TINY_NETWORK)
    publish_random_weights(model)
    (studies / "empty.nii.gz").touch()
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks" / "phantom_001.nii.gz").write_text("done before")
    settings = ["--model", "m", "--set", f"labels={ORGANS}", "--set", "cache_dir=cache", "--set", "device=cpu"]
    done = torchrun("segment", "studies", *settings, "-o", "masks")
    assert done.returncode == 1
    assert "1 of 5 scan(s) could not be segmented" in done.stderr
    assert [done.stdout.count(f"phantom_00{n}") for n in range(4)] == [1, 0, 1, 1]
    assert (tmp_path / "masks" / "phantom_001.nii.gz").read_text() == "done before"
    alone = lowmem.segment(studies / "phantom_002.nii.gz", model, "alone.nii.gz").path
    assert (tmp_path / "masks" / "phantom_002.nii.gz").read_bytes() == alone.read_bytes()
