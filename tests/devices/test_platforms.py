"""Windows, macOS and faulty CUDA installations, as their makers describe them."""

from types import SimpleNamespace

import numpy as np
import pytest
import requests
import torch

import lowmem
from benchmarks.server import copy_app, serving
from lowmem import doctor
from lowmem.devices import gpu as gpus
from lowmem.devices import ram
from lowmem.sliding_window import predictors
from lowmem.utils.units import GIB, MIB
from tests.support.gpus import run_out
from tests.support.helpers import (
    blobs,
    make_model,
    needs_simulated_gpu,
    publish_random_weights,
    read_with_itk,
    save_nifti,
)

NO_ENGINE = "GET was unable to find an engine to execute this computation"


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "fails_in", "ends_on"), [("fp32", "any", "cpu"), ("fp16", "fp16", "gpu")])
def test_cudnn_without_an_engine_is_not_called_a_full_gpu(
    tmp_path, scan, gpu, monkeypatch, caplog, precision, fails_in, ends_on
):
    def fails(voxels, *_):
        return voxels.device == gpu.device and (fails_in == "any" or is_half["now"])

    is_half = {"now": False}
    autocast = predictors.autocast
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


@pytest.mark.slow
def test_a_server_works_beside_a_gpu_on_which_cuda_cannot_start(tmp_path, monkeypatch, cold_starts):
    """Its model is a bare `.pt` file, as one is passed to a colleague."""
    app = copy_app(tmp_path / "app")
    (app / "main.py").write_text(BROKEN_CUDA + (app / "main.py").read_text())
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


def test_a_containers_limit_counts_as_the_end_of_the_ram(tmp_path, monkeypatch):
    monkeypatch.setattr(ram, "_CONTAINER", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 900000\nshmem 1000\n")
    (tmp_path / "memory.max").write_text("1000000\n")
    assert ram.free_ram() == 996_000
    (tmp_path / "memory.max").write_text("max\n")
    assert ram.free_ram() > 1_000_000
