"""The checkpoints of other programs are read without running their code, and without their optimiser's state."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import meta_checkpoint, read_checkpoint

STATE = {"conv.weight": torch.arange(6000.0).view(2, -1), "conv.bias": torch.ones(2)}


def rezip(file, change=lambda data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    with zipfile.ZipFile(file, "w", compression) as zipped:
        for name, data in members.items():
            zipped.writestr(name, change(data) if name.endswith(".pkl") else data)


@pytest.mark.parametrize("key", ["network_weights", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_the_wrappers_of_training_are_taken_off(key, prefix):
    torch.save({key: {prefix + name: tensor for name, tensor in STATE.items()}, "epoch": 3}, "w.pth")
    torch.testing.assert_close(read_checkpoint(Path("w.pth")).state, STATE)


@pytest.mark.parametrize("core", [b"numpy.core.", b"numpy._core."])
def test_the_values_of_either_numpy_are_read_as_pythons_own(core):
    config = {"dice": np.float32(0.5), "name": np.str_("läsion"), "is_ct": np.bool_(True), "none": np.zeros((0, 3))}
    config["table"] = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    torch.save({"state_dict": STATE, "config": config}, "w.pt")
    rezip("w.pt", lambda data: data.replace(b"numpy._core.", b"numpy.core.").replace(b"numpy.core.", core))
    expected = {"dice": 0.5, "name": "läsion", "is_ct": True, "none": [], "table": [[0, 1, 2], [3, 4, 5]]}
    assert meta_checkpoint(Path("w.pt").absolute()).entries == {"config": expected}


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("entry", [Trap(), np.array([Trap()]), np.array([None]), np.zeros(1, "i4,i4")], ids=range(4))
def test_anything_but_numbers_and_texts_is_refused(entry):
    torch.save({"network_weights": STATE, "logging": entry}, "w.pth")
    with pytest.raises(LowmemError, match=r"w\.pth cannot be read as weights"):
        read_checkpoint(Path("w.pth"))
    assert not Path("sprung").exists()


def test_the_optimisers_state_takes_no_memory_and_the_weights_outlast_the_file():
    state, file = STATE | {"again": STATE["conv.weight"]}, Path("w.pth")
    torch.save({"network_weights": state, "optimizer_state": torch.ones(2**20)}, file)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        checkpoint = read_checkpoint(file)
    # The mapping of the whole file is reported too, although none of it is read by that.
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 0 < sum(size for size in sizes if 0 < size != file.stat().st_size) < 2 * STATE["conv.weight"].nbytes
    file.write_bytes(bytes(file.stat().st_size))
    torch.testing.assert_close(checkpoint.state, state)


def test_files_that_cannot_be_mapped_are_read_whole():
    torch.save({"network_weights": STATE}, "old.pth", _use_new_zipfile_serialization=False)
    torch.save({"network_weights": STATE}, "packed.pth")
    rezip("packed.pth", compression=zipfile.ZIP_DEFLATED)
    for name in ("old.pth", "packed.pth"):
        torch.testing.assert_close(read_checkpoint(Path(name)).state, STATE)
