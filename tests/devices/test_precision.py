"""The precision follows the GPU and cuDNN, and estimates cast as CUDA does."""

import pytest
import torch
from monai.networks.nets import SegResNet
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import functional_call

import lowmem
from lowmem.devices.gpu import Gpu
from lowmem.devices.precision import autocast, choose_precision
from lowmem.networks.copies import META
from tests.support.helpers import (
    make_model,
    publish_random_weights,
)


@pytest.mark.parametrize(
    ("name", "capability", "asked", "for_train", "for_run"),
    [
        ("NVIDIA GeForce GTX 1080", (6, 1), "auto", "fp32", "fp32"),
        ("NVIDIA GeForce GTX 1650 Ti", (7, 5), "auto", "fp32", "fp32"),
        ("Quadro T1000", (7, 5), "auto", "fp32", "fp32"),
        ("Tesla T4", (7, 5), "auto", "fp16", "fp32"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "auto", "fp16", "fp32"),
        ("NVIDIA GeForce RTX 3050 Laptop GPU", (8, 6), "auto", "bf16", "fp32"),
        ("NVIDIA GeForce GTX 1080", (6, 1), "bf16", "fp32", "fp32"),
        ("NVIDIA GeForce RTX 4090", (8, 9), "fp16", "fp16", "fp16"),
    ],
)
def test_precision_follows_the_gpu(monkeypatch, name, capability, asked, for_train, for_run):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: None)
    gpu = Gpu(torch.device("cuda"), name, capability, 0, "")
    assert [choose_precision(asked, gpu, training) for training in (True, False)] == [for_train, for_run]


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (SegResNet, (1, 1, 8, 8, 8)),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Softmax(1)), (5, 8)),
    ],
)
def test_the_estimate_casts_as_cudas_autocast_does(make, shape):
    """Fake CUDA tensors go through the real autocast. They cannot replace the estimate, for want of a backward pass."""
    network, types = make(), []
    for module in network.modules():
        module.register_forward_hook(lambda _, __, output: types.append(output.dtype))

    def types_on(device):
        types.clear()
        weights = {name: torch.empty(each.shape, device=device) for name, each in network.named_parameters()}
        functional_call(network, weights, torch.empty(shape, device=device))
        return list(types)

    with autocast(META, "fp16"):
        ours = types_on(META)
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            assert ours == types_on("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert set(ours) == {torch.float16, torch.float32}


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
    gpu = Gpu(torch.device("cuda"), "NVIDIA GeForce RTX 4090", (8, 9), 0, "")
    assert choose_precision("auto", gpu, True) == choose_precision("auto", gpu, False, is_fast=True) == precision
    assert choose_precision("auto", gpu, True, is_3d=False) == choose_precision("bf16", gpu, True) == "bf16"


def test_half_precision_that_is_stated_comes_with_a_warning_there(tmp_path, scan, gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    publish_random_weights(model := make_model(tmp_path, device="cuda", precision="fp16"))
    assert "With cuDNN 9.10" in lowmem.segment(scan, model, "mask.nii").memory["notes"][0]
