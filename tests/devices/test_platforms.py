"""Windows, macOS and faulty CUDA installations, as their makers describe them."""

import locale
import os
import sys
from types import SimpleNamespace

import blosc2
import numpy as np
import pytest
import requests
import torch

import lowmem
from benchmarks.server import copy_app, serving
from lowmem import doctor
from lowmem.devices import gpu as gpus
from lowmem.devices.placement import CPU, Placement
from lowmem.devices.precision import choose_precision
from lowmem.inference import resident
from lowmem.memory.estimate import profile_of
from lowmem.networks.build import build_network
from lowmem.sliding_window import predictors as runner
from lowmem.utils.units import GIB, MIB
from tests.support.gpus import run_out
from tests.support.helpers import (
    TINY_NETWORK,
    blobs,
    make_model,
    needs_simulated_gpu,
    publish_random_weights,
    read_with_itk,
    save_nifti,
)

NO_ENGINE = "GET was unable to find an engine to execute this computation"


def test_blosc2_finds_a_cache_under_a_windows_user_with_accents(tmp_path, scan, monkeypatch):
    """Its C library gets UTF-8, and Windows' `fopen` reads that in the code page of the C locale."""
    state = {"locale": "German_Germany.1252"}

    def setlocale(_, name=None):
        state["locale"] = "German_Germany.utf8" if name == ".UTF8" else name or state["locale"]
        return state["locale"]

    def as_opened(path):
        return path.encode().decode("utf-8" if state["locale"].endswith("utf8") else "cp1252")

    publish_random_weights(make_model(tmp_path))
    expected = lowmem.segment(scan, make_model(tmp_path), "plain.nii").path.read_bytes()
    zeros, opened = blosc2.zeros, blosc2.open
    monkeypatch.setattr(
        blosc2, "zeros", lambda *args, urlpath, **more: zeros(*args, urlpath=as_opened(urlpath), **more)
    )
    monkeypatch.setattr(blosc2, "open", lambda path, **more: opened(as_opened(path), **more))
    monkeypatch.setattr("lowmem.cache.entry.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(locale, "setlocale", setlocale)
    for output in ("written.nii", "read.nii"):
        state["locale"] = "German_Germany.1252"  # as in a new process
        result = lowmem.segment(scan, make_model(tmp_path, cache_dir=tmp_path / "Jürgen"), output)
        assert result.path.read_bytes() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has names that are not Unicode")
def test_a_cache_folder_that_blosc2_cannot_name_is_refused(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, cache_dir=tmp_path / os.fsdecode(b"M\xfcller")))
    with pytest.raises(lowmem.LowmemError, match="Set 'cache_dir'"):
        lowmem.segment(scan, model, "mask.nii")


def test_weights_are_kept_where_stat_and_fstat_disagree_on_ctime(tmp_path, monkeypatch):
    def fstat(descriptor):
        status = os.fstat(descriptor)
        same = {name: getattr(status, name) for name in ("st_size", "st_mtime_ns", "st_ino")}
        return SimpleNamespace(**same, st_ctime_ns=status.st_ctime_ns + 1)

    monkeypatch.setattr("lowmem.models.checkpoint.os", SimpleNamespace(fstat=fstat))
    monkeypatch.setattr(resident, "_kept", {})
    publish_random_weights(model := make_model(tmp_path, preload=True))
    resident.network_of(first := resident.served_now(model))
    assert resident.served_now(model).checkpoint is first.checkpoint
    publish_random_weights(make_model(tmp_path, seed=1))
    assert resident.served_now(model).checkpoint is not first.checkpoint


@needs_simulated_gpu
@pytest.mark.parametrize(
    ("system", "release", "answer", "free"),
    [
        ("win32", "11", "1024\r\n", GIB),
        ("linux", "6.6.87.2-microsoft-standard-WSL2", "1024\n", GIB),
        ("win32", "11", "[N/A]", 8 * GIB),
        ("linux", "6.8.0", "1024\n", 8 * GIB),
    ],
)
def test_under_wddm_what_other_programs_hold_is_not_free(gpu, monkeypatch, system, release, answer, free):
    monkeypatch.setattr(gpus, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(gpus.platform, "release", lambda: release)
    monkeypatch.setattr(gpus, "ask_driver", lambda *_: answer)
    assert gpu.free_bytes() == pytest.approx(free, abs=MIB)


@pytest.mark.parametrize(("precision", "fails_in", "ends_on"), [("fp32", "any", "cpu"), ("fp16", "fp16", "card")])
def test_cudnn_without_an_engine_is_not_called_a_full_gpu(
    tmp_path, scan, gpu, monkeypatch, caplog, precision, fails_in, ends_on
):
    def fails(voxels, *_):
        return voxels.device == gpu.device and (fails_in == "any" or is_half["now"])

    is_half = {"now": False}
    autocast = runner.autocast
    monkeypatch.setattr(
        "lowmem.sliding_window.predictors.autocast",
        lambda on, name: is_half.update(now=name == "fp16") or autocast(on, name),
    )
    publish_random_weights(make_model(tmp_path))
    expected = read_with_itk(lowmem.segment(scan, make_model(tmp_path), "cpu.nii").path)[0]
    run_out(monkeypatch, torch.nn.functional, "conv3d", fails, error=lambda: RuntimeError(NO_ENGINE))
    result = lowmem.segment(scan, make_model(tmp_path, device="cuda", precision=precision, sw_batch_size=1), "m.nii")
    assert np.mean(read_with_itk(result.path)[0] == expected) > 0.999
    assert result.memory["stages"]["network"].endswith("cpu") == (ends_on == "cpu")
    assert NO_ENGINE in result.memory["notes"][-1]
    assert NO_ENGINE in caplog.text
    assert "ran out of memory" not in caplog.text


@pytest.mark.parametrize(
    ("release", "cudnn", "precision"),
    [
        ("2.8.0", 90701, "bf16"),
        ("2.8.0", 90800, "fp32"),
        ("2.9.1", 91400, "fp32"),
        ("2.9.1", 91500, "bf16"),
        ("2.9.0+cu130", 91500, "fp32"),
    ],
)
def test_auto_keeps_to_fp32_where_cudnn_is_faulty_in_half_precision(monkeypatch, release, cudnn, precision):
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    gpu = gpus.Gpu(torch.device("cuda"), "NVIDIA GeForce RTX 4090", (8, 9), 0, "")
    assert choose_precision("auto", gpu, True) == choose_precision("auto", gpu, False, is_fast=True) == precision
    assert choose_precision("auto", gpu, True, is_3d=False) == choose_precision("bf16", gpu, True) == "bf16"


def test_half_precision_that_is_stated_comes_with_a_warning_there(tmp_path, scan, gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    publish_random_weights(model := make_model(tmp_path, device="cuda", precision="fp16"))
    assert "With cuDNN 9.10" in lowmem.segment(scan, model, "mask.nii").memory["notes"][0]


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


BROKEN_CUDA = """
import torch

def _fail(*_):
    raise RuntimeError("CUDA driver initialization failed")

torch.cuda.device_count = lambda: 1
torch.cuda.get_device_name = torch.cuda.get_device_properties = torch.cuda.current_device = _fail
"""


def test_cuda_that_fails_at_its_start_is_a_finding_and_a_refusal(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA unknown error")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("get_device_properties", "current_device"):
        monkeypatch.setattr(torch.cuda, name, fail)
    assert gpus.gpu_names() == []
    assert any(each.is_fault and "CUDA unknown error" in each.text for each in doctor.examine([]))
    with pytest.raises(lowmem.LowmemError, match=r"CUDA unknown error.*set 'device' to cpu"):
        gpus.find_gpu("auto")


def test_a_server_works_beside_a_gpu_on_which_cuda_cannot_start(tmp_path, monkeypatch):
    """Its model is a bare `.pt` file, as one is passed to a colleague."""
    app = copy_app(tmp_path / "app")
    (app / "lib" / "__init__.py").write_text(BROKEN_CUDA)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    scan = save_nifti(tmp_path / "studies" / "one.nii.gz", blobs((20, 20, 20)))
    marks = save_nifti(tmp_path / "marks.nii.gz", np.zeros((20, 20, 20), np.uint8))
    publish_random_weights(shared := make_model(tmp_path, "shared"))
    conf = {"models": shared.published_path, "device": "cpu", "shared.cache_dir": tmp_path / "cache"}
    with serving(app, scan.parent, conf) as server:
        info = server.client.info()["models"]["shared"]
        assert (info["config"]["device"], list(info["labels"])) == (["cpu"], ["a", "b", "c"])
        mask, _ = server.client.infer("shared", "one", {"device": "cpu"})
        expected = lowmem.segment(scan, shared, "expected.nii").path
        assert np.array_equal(read_with_itk(mask)[0], read_with_itk(expected)[0])
        batch = requests.post(f"{server.url}/batch/infer/shared?run_sync=true", json={"images": "all"}, timeout=60)
        assert batch.ok and "error" not in batch.json()["one"], batch.text
        cut = requests.post(
            f"{server.url}/infer/Histogram+GraphCut?image=one",
            data={"params": '{"roi": [7, 12, 7, 12, 7, 12]}'},
            files={"label": (marks.name, marks.read_bytes())},
            timeout=60,
        )
        assert cut.ok, cut.text
