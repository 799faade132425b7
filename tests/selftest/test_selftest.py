"""`lowmem selftest` passes on a sound machine, fails on each fault, and names nobody."""

import argparse
import getpass
import logging
import re
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.gpu import print_targets
from lowmem.cli import main
from lowmem.doctor import Finding
from lowmem.inference import planning as run_planning
from lowmem.memory import plan
from lowmem.optimization import planning as train_planning
from lowmem.optimization.learner import Learner
from lowmem.selftest import checks, runner, targets
from lowmem.selftest.jobs import Jobs
from lowmem.selftest.outcomes import FailedError
from lowmem.selftest.redaction import redact
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.utils.units import GIB, MIB
from tests.support.helpers import needs_simulated_gpu, save_nifti, simulated

pytestmark = pytest.mark.usefixtures("tiny")


@pytest.fixture(scope="module")
def check(tmp_path_factory, tiny):
    """The checks by name. They have the CPU's mask already, which a fault therefore does not reach."""
    by_name = checks.Checks(Jobs(tmp_path_factory.mktemp("selftest")), "auto", []).by_name()
    by_name["Run on the CPU in plain torch"]()
    return by_name


@pytest.mark.slow
@needs_simulated_gpu
def test_a_sound_machine_passes_and_is_left_as_it_was(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The network was used."))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    simulated.DRIVER.facts.major, simulated.DRIVER.facts.total_memory = 8, 24 * GIB
    monkeypatch.setattr("lowmem.memory.plan.choose_precision", lambda *_: "fp32")  # A CPU is slow in bf16.
    status, report = main(["selftest"]), capsys.readouterr().out

    assert status == 0, report
    assert "20 passed, 0 failed and 0 skipped" in report
    assert "The scan has 36x24x19 voxels" in report
    assert re.findall("the target, (.*), is", report) == [*["at most 1.1x"] * 2, "at most 1.3x", *["within 15%"] * 3]
    assert report.count("within 15%, is met") == 3
    assert list(tmp_path.iterdir()) == []
    assert (simulated.DRIVER.fraction, torch.backends.cudnn.allow_tf32) == (1.0, True)


def test_faults_name_nobody_stop_nothing_and_set_the_status(tmp_path, monkeypatch, capsys):
    home = tmp_path / "Mary O'Neill"
    (home / "Smith, John").mkdir(parents=True)
    monkeypatch.chdir(home / "Smith, John")
    monkeypatch.setattr(Path, "home", lambda: home)
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.setattr(getpass, "getuser", lambda: "moneill")
    monkeypatch.setattr(socket, "gethostname", lambda: "rad-ws7.clinic.example")
    secret = f"moneill@RAD-WS7 in {Path.cwd()}, at rad-ws7.clinic.example, with {home / 'ward' / 'libcudnn.so'}"

    def fail(self, *_):
        logging.getLogger("lowmem.cache").warning("Logged by %s", secret)
        warnings.warn(f"Warned by {secret}", stacklevel=1)
        raise OSError(f"Raised by {secret} in {self._folder}")

    monkeypatch.setattr(Jobs, "phantom", fail)
    monkeypatch.setattr(runner, "check_torch", lambda **_: [Finding(secret, f"{sys.executable} -m pip")])
    monkeypatch.setattr("platform.platform", lambda: "Linux-6.1-rad-ws7")
    monkeypatch.setattr("lowmem.selftest.machine.ask_driver", lambda _: "GeForce GTX 1080, 8192, 7900, 560.35.03\n")
    status = main(["selftest", "--device", "cpu"])
    report, errors = capsys.readouterr()

    assert (status, errors) == (1, "")
    assert "1 passed, 6 failed and 13 skipped" in report
    assert "skip  Fallback of Train: The device is the CPU." in report
    assert "GPU: GeForce GTX 1080, 7900 MiB free of 8192 MiB, driver 560.35.03" in report
    for source in ("Logged", "Warned", "Raised"):
        assert f"{source} by <user>@<host> in …, at <host>, with …/libcudnn.so" in report
    assert re.findall("(?i)mary|neill|smith|rad-ws7|clinic|ward|" + re.escape(sys.prefix), report) == []
    assert [path.name for path in home.iterdir()] == ["Smith, John"]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (r"Error loading C:\Users\Ann Lee\env\c10.dll.", "Error loading …/c10.dll."),
        (r"No such file: 'D:\\ward 5\\ann\\x.pt'", "No such file: '…/x.pt'"),
        (r"on \\server\ann\x.pt", "on …/x.pt"),
        ("in /srv/ann/x.so: and ~/ann/y.so", "in …/x.so: and …/y.so"),
        ("PATH=/a/b:/mnt/c/Users/jdoe/bin", "PATH=…/b:…/bin"),
        ("file:///mnt/c/Users/jdoe/a.txt", "file:…/a.txt"),
        ("/mnt/c/Users/O'Brien/x/lib.so", "…/lib.so"),
        ("cannot write '/mnt/c/Users/Jane Doe'", "cannot write '…/user'"),
        (r"C:\Users\Jane Doe\OneDrive - St Mary Hospital NHS Trust\py\x.dll", "…/x.dll"),
        (r"D:\Patients\Doe, Jane\tmp\x.nii", "…/x.nii"),
        ("CUDA/cuDNN 1/2 from https://download.pytorch.org/whl/cu126", None),
    ],
)
def test_a_path_of_any_system_is_cut_to_its_file(text, redacted):
    assert redact(text) == (redacted or text)


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "lowmem.selftest.jobs")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert main(["selftest"]) == 1
    assert re.search("FAIL  Imports: ModuleNotFoundError: .*nibabel", capsys.readouterr().out)


def test_a_mistyped_device_is_refused_at_once(capsys):
    assert main(["selftest", "--device", "gup"]) == 1
    assert capsys.readouterr().out == ""


def spoil_outputs(monkeypatch, spoil):
    plain = TorchPredictor.__call__
    monkeypatch.setattr(TorchPredictor, "__call__", lambda self, patches: spoil(plain(self, patches)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Run on the CPU with its fast back end",
        "Run on the GPU with all_in_gpu=false",
        "Run on the GPU with all_in_gpu=true",
        "Run on the GPU in TF32",
        "Fallback of Run with all_in_gpu=true",
    ],
)
def test_outputs_that_are_off_by_a_voxel_fail(check, gpu, monkeypatch, name):
    monkeypatch.setattr(checks, "_uses_tf32", lambda _: True)
    spoil_outputs(monkeypatch, lambda outputs: outputs.roll(1, 2))
    with pytest.raises(FailedError, match="of the voxels equal the reference"):
        check[name]()


@pytest.mark.slow
def test_modes_that_differ_at_full_size_fail(check, gpu, monkeypatch):
    plain = Jobs.run

    def run(self, scan, settings):
        return plain(self, scan, settings | {"intensity": "zscore"} if settings["all_in_gpu"] else settings)

    monkeypatch.setattr(Jobs, "run", run)
    with pytest.raises(FailedError, match="are the same in both modes"):
        check["Run on the GPU at full size"]()


def test_one_wrong_block_fails_although_nearly_all_voxels_agree(tmp_path):
    mask = np.ones((200, 200, 200), np.uint8)
    right = save_nifti(tmp_path / "right.nii", mask)
    mask[46:65, 46:65, 46:65] = 0
    with pytest.raises(FailedError, match=r"near \[48, 48, 48\]"):
        checks._agreement(save_nifti(tmp_path / "wrong.nii", mask), right)


def test_a_back_end_that_gives_way_to_torch_fails_although_its_mask_is_right(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "lowmem.networks.backend.layers", None)
    with pytest.raises(FailedError, match="plain torch instead"):
        check["Run on the CPU with its fast back end"]()


def test_a_blank_reference_fails(tmp_path, monkeypatch):
    spoil_outputs(monkeypatch, torch.zeros_like)
    with pytest.raises(FailedError, match=r"Only 1 label"):
        checks.Checks(Jobs(tmp_path), "cpu", []).plain_run()


@pytest.mark.slow
def test_a_train_that_learns_nothing_fails(check, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: 1.0)
    with pytest.raises(FailedError, match="should have fallen"):
        check["Train on the CPU"]()


@pytest.mark.slow
def test_a_run_that_takes_more_ram_than_planned_fails(tmp_path, monkeypatch):
    held = []
    spoil_outputs(monkeypatch, lambda outputs: held.append(b"x" * 64 * MIB) or outputs)
    with pytest.raises(FailedError, match="of RAM, which is more than"):
        checks.Checks(Jobs(tmp_path), "cpu", []).by_name()["RAM of Run"]()


@pytest.mark.slow
@needs_simulated_gpu
def test_a_cap_that_does_not_hold_fails(check, gpu, monkeypatch):
    monkeypatch.setattr(simulated.DRIVER, "set_per_process_memory_fraction", lambda *_: None)
    with pytest.raises(FailedError, match="no fallback was reported"):
        check["Fallback of Run with all_in_gpu=false"]()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPU memory of Run with all_in_gpu=false", "GPU memory of Train"])
def test_a_plan_that_is_too_small_fails(check, gpu, monkeypatch, name):
    for planning in (run_planning, train_planning):
        monkeypatch.setattr(planning, "split_gpu_peak", lambda peak, **stages: plan.split_gpu_peak(peak / 2, **stages))
    with pytest.raises(FailedError, match="ran out of memory"):
        check[name]()


@needs_simulated_gpu
def test_a_run_that_leaves_the_gpu_fails_although_its_mask_is_right(check, gpu):
    simulated.DRIVER.taken_by_others = gpu.total_bytes
    with pytest.raises(FailedError, match="network on cpu"):
        check["Run on the GPU with all_in_gpu=false"]()


@needs_simulated_gpu
def test_a_large_gpu_is_held_to_8_gib_and_a_small_one_to_its_size(gpu):
    for size, free in [(2 * GIB, 2 * GIB - targets.CONTEXT_BYTES), (16 * GIB, gpu.total_bytes)]:
        with targets.limited(gpu, size):
            assert gpu.free_bytes() == pytest.approx(free, abs=16 * MIB)


def test_each_figure_says_whether_it_meets_its_target():
    def run(seconds, planned):
        memory = {"planned": {"gpu_bytes": planned}, "measured": {"gpu_bytes": 100, "gpu_reserved_bytes": 120}}
        return targets.Run(Path(), memory, seconds)

    runs = dict(zip(targets.MODES, [run(14, 84), run(10.5, 114)], strict=True))
    timings = targets.Timings(argparse.Namespace(shape=(1, 2, 3)), 4, runs, dict.fromkeys(runs, 10))
    assert re.findall(r": (\S+) .* is (\w+)", "\n".join(timings.figures())) == [
        ("1.40x", "MISSED"),
        ("1.05x", "met"),
        ("1.33x", "MISSED"),
        ("-16.0%", "MISSED"),
        ("+14.0%", "met"),
    ]


@pytest.mark.slow
def test_the_benchmark_prints_every_target(gpu, scan, tmp_path, capsys):
    print_targets(Jobs(tmp_path), scan, gpu, argparse.Namespace(simulated=True, spacing=3, precision="fp32"))
    assert capsys.readouterr().out.count("the target") == 6
