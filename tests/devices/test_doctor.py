"""`lowmem doctor` and run.py, on machines that are described to them."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import run
from lowmem import doctor
from lowmem.cli import main
from lowmem.devices import torch_builds
from lowmem.devices.gpu import CONTEXT_BYTES, Gpu

GTX_1080 = "NVIDIA GeForce GTX 1080, 6.1, 580.95.05"
RTX_3060 = "NVIDIA GeForce RTX 3060, 8.6, 591.44"
RTX_5090 = "NVIDIA GeForce RTX 5090, 12.0, 591.44"
ARCHITECTURES = {"13.0": torch_builds.BUILDS[0].architectures, "12.6": torch_builds.BUILDS[1].architectures, None: ()}


@pytest.fixture
def machine(monkeypatch):
    def describe(listing, cuda="13.0", starts=True):
        monkeypatch.setattr(torch_builds.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=f"{listing}\r\n"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda and starts and listing))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ARCHITECTURES[cuda])

    monkeypatch.setattr(doctor, "_LEAST_RAM", 0)
    return describe


def faults(*cache_dirs):
    return [str(finding) for finding in doctor.examine(cache_dirs) if finding.is_fault]


@pytest.mark.parametrize(
    ("listing", "cuda", "starts", "fault", "remedy"),
    [
        (GTX_1080, "13.0", True, "has no code", "whl/cu126"),
        (GTX_1080, None, False, "without CUDA", "whl/cu126"),
        (RTX_3060, None, False, "without CUDA", "whl/cu130"),
        (RTX_5090, "12.6", True, "has no code", "whl/cu130"),
        (RTX_3060.replace("591", "550"), "13.0", False, "driver 550", "whl/cu126"),
        (RTX_5090.replace("591", "570"), "13.0", False, "too old", "580 or later"),
        ("GeForce GTX 1080, 470.256.02", "12.6", False, "too old", "528 or later"),
        ("Tesla K80, 3.7, 470.1", "12.6", False, "No build", "device cpu"),
        ("NVIDIA Future, 15.0, 700.1", "13.0", True, "No build", "device cpu"),
    ],
)
def test_a_build_that_cannot_drive_the_gpu_gets_the_command_for_one_that_can(
    machine, listing, cuda, starts, fault, remedy
):
    machine(listing, cuda, starts)
    (found,) = faults()
    assert fault in found
    assert remedy in found.partition("Mend it with")[2]


@pytest.mark.parametrize(("listing", "cuda"), [("", None), (GTX_1080, "12.6"), ("NVIDIA RTX 4090, 8.9, 591.4", "13.0")])
def test_a_sound_machine_has_no_faults(machine, listing, cuda):
    machine(listing, cuda)
    assert faults() == []


@pytest.mark.parametrize(
    ("listing", "platform", "tag"),
    [
        ("", "win32", None),
        (RTX_3060, "linux", None),
        (RTX_3060, "win32", "cu130"),
        (GTX_1080, "linux", "cu126"),
        ("GeForce GTX 1080, 470.256.02", "linux", "cu126"),
        (f"{RTX_3060}\n{GTX_1080}", "linux", "cu126"),
    ],
)
def test_run_py_installs_the_build_for_the_gpu_first(machine, monkeypatch, tmp_path, listing, platform, tag):
    machine(listing)
    commands = []
    monkeypatch.setattr(torch_builds, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(run, "VENV", tmp_path)
    monkeypatch.setattr(run, "PYTHON", tmp_path)
    monkeypatch.setattr(run, "call", lambda *words: commands.append(" ".join(map(str, words))))
    run.install()
    run.install()  # finds nothing to do
    assert len(commands) == (3 if tag else 2)
    assert "--editable" in commands[-1]
    assert (f"+{tag} --index-url" in commands[1]) == bool(tag)


def test_wrong_packages_a_missing_launcher_and_little_ram_are_each_named(machine, monkeypatch):
    machine("")
    installed = doctor.installed_version
    monkeypatch.setattr(
        doctor, "installed_version", lambda name: {"pydicom": "3.0.1", "isal": None}.get(name, installed(name))
    )
    monkeypatch.setattr(doctor.shutil, "which", lambda *_, **__: None)
    monkeypatch.setattr(doctor, "_LEAST_RAM", 2**50)
    found = faults()
    assert len(found) == 4
    for text, words in zip(found, ["pydicom<3", "missing", "--no-deps monailabel==0.8.5", "RAM"], strict=True):
        assert words in text


def test_a_cache_that_cannot_be_written_or_has_no_room_is_a_fault(machine, monkeypatch, tmp_path, capsys):
    machine("")
    monkeypatch.setattr(doctor.psutil, "disk_partitions", lambda **_: [])
    (tmp_path / "file").touch()
    assert main(["doctor", "--set", "cache_dir=file/cache"]) == 1
    assert "cannot be written" in capsys.readouterr().out
    monkeypatch.setattr(doctor, "_LEAST_DISK", 2**60)
    assert "lowmem cache clear" in faults(tmp_path / "new")[0]
    monkeypatch.setattr(
        doctor.psutil, "disk_partitions", lambda **_: [SimpleNamespace(mountpoint=str(tmp_path), fstype="tmpfs")]
    )
    assert "RAM disk" in faults(tmp_path / "new")[0]
    assert not (tmp_path / "new").exists()


def test_doctor_runs_where_torch_cannot_be_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    command = [sys.executable, "-m", "lowmem", "doctor", "--set", "cache_dir=cache"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "libcudnn.so.9" in ended.stdout
    assert "--force-reinstall" in ended.stdout
    assert "numpy<2" in ended.stdout


def test_choosing_a_build_needs_only_the_standard_library(pytestconfig):
    subprocess.run(
        [sys.executable, "-S", "-c", "import run; run.torch_for_this_gpu()"],
        cwd=pytestconfig.rootpath,
        check=True,
        timeout=120,
    )


@pytest.mark.parametrize(("answer", "free_mib"), [("3000", 3000), ("No devices were found", 8192)])
def test_the_server_learns_the_free_memory_from_the_drivers_tool(machine, answer, free_mib):
    machine(answer)
    gpu = Gpu(torch.device("cuda", 0), "GTX 1080", (6, 1), 2**33, "uuid")
    assert gpu.free_for_a_new_process() == free_mib * 2**20 - CONTEXT_BYTES
