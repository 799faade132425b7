"""The CPU's back end gives what torch gives, for any size and any number of channels."""

import numpy as np
import pytest
import torch
from monai.networks.nets import BasicUNet, DynUNet, SegResNet, UNet
from torch import nn

from lowmem.devices.onednn import prefer_onednn
from lowmem.networks import monai_joins, skip_connections
from lowmem.networks.backend import jit, layers, norms, winograd
from lowmem.networks.backend.choice import gains_from_winograd, suits_winograd
from lowmem.networks.backend.layers import with_winograd
from lowmem.networks.nnunet import PlainConvUNet, ResidualEncoderUNet

GUARD = 12345.0


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    for module in (jit, winograd):
        monkeypatch.setattr(module, "thread_count", lambda: 3)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def between(value, tensor):
    """Return a copy with `value` all around it in memory, and that surrounding."""
    whole = torch.full((3, *tensor.shape), value)
    return whole[1].copy_(tensor), whole[::2]


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_equals_torchs_and_touches_nothing_else(seed, monkeypatch):
    random = np.random.default_rng(seed)
    # These are the widths of AVX2 and of AVX-512. LLVM computes either on any CPU.
    for module in (jit, winograd):
        monkeypatch.setattr(module, "register_floats", lambda: [8, 16][seed % 2])
    kernel = [(3, 3, 3), (1, 3, 3), (3, 3, 3), (3, 1, 3), (3, 3, 1)][seed % 5]
    inputs, outputs = random.integers(1, 40, random.integers(1, 3)).tolist(), int(random.integers(1, 70))
    weight, bias = torch.randn(outputs, sum(inputs), *kernel), torch.randn(outputs) if seed % 3 else None
    for size in [(1, 1, 1), *random.integers(1, 26, (3, 3)).tolist()]:
        parts = [between(torch.nan, torch.randn(*size, count))[0] for count in inputs]
        result, around = between(GUARD, torch.full((*size, outputs), torch.nan))
        winograd.convolve(parts, weight, bias, result)
        joined = torch.cat(parts, 3).movedim(3, 0).double()
        expected = torch.conv3d(joined, weight.double(), bias if bias is None else bias.double(), padding="same")
        assert (result.movedim(3, 0) - expected).abs().max() < 2e-5 * expected.abs().max()
        assert (around == GUARD).all()


@pytest.mark.parametrize(
    ("part", "weight", "result", "error"),
    [
        (torch.zeros(4, 4, 4, 3), torch.zeros(2, 2, 3, 3, 3), torch.zeros(4, 4, 4, 2), ValueError),
        (torch.zeros(4, 4, 4, 2), torch.zeros(2, 2, 3, 3, 3), torch.zeros(4, 4, 3, 2), ValueError),
        (torch.zeros(4, 4, 4, 2), torch.zeros(2, 2, 5, 3, 3), torch.zeros(4, 4, 4, 2), ValueError),
        (torch.zeros(4, 4, 4, 2).half(), torch.zeros(2, 2, 3, 3, 3), torch.zeros(4, 4, 4, 2), TypeError),
        (torch.zeros(4, 4, 4, 4)[..., :2], torch.zeros(2, 2, 3, 3, 3), torch.zeros(4, 4, 4, 2), TypeError),
    ],
)
def test_tensors_that_do_not_fit_never_reach_the_machine_code(part, weight, result, error):
    with pytest.raises(error):
        winograd.convolve([part], weight, None, result)


@pytest.mark.parametrize(("voxels", "channels", "groups"), [(2, 1, 1), (513, 6, 2), (40_000, 37, 37), (3000, 72, 8)])
@pytest.mark.parametrize("slope", [0, 0.01, 1])
def test_a_norm_equals_torchs_also_on_nearly_constant_features(voxels, channels, groups, slope):
    features, around = between(GUARD, 100 + torch.randn(voxels, channels) * torch.rand(channels) / 10)
    affine = torch.randn(2, channels)
    expected = nn.functional.group_norm(features.T[None].double(), groups, *affine.double(), eps=1e-5)
    norms.normalise(features, features, groups, 1e-5, affine, slope)
    torch.testing.assert_close(features.T[None], nn.functional.leaky_relu(expected, slope).float(), atol=2e-3, rtol=0)
    assert (around == GUARD).all()


NETWORKS = {
    "nnunet": lambda: PlainConvUNet(3, 1, 3, features_per_stage=(8, 16), kernel_sizes=[(1, 3, 3), 3]),
    "nnunet-2d": lambda: PlainConvUNet(2, 1, 3, features_per_stage=(8, 16)),
    "nnunet-batch-norm": lambda: PlainConvUNet(3, 1, 3, features_per_stage=(8, 16), norm_op="BatchNorm"),
    "resenc": lambda: ResidualEncoderUNet(3, 1, 3, features_per_stage=(8, 16)),
    "segresnet": lambda: SegResNet(init_filters=8, blocks_down=(1, 1), blocks_up=(1,), out_channels=3),
    "dynunet": lambda: DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], filters=(8, 16, 16)),
    "basic-unet": lambda: BasicUNet(3, 1, 3, (8,) * 6),
    "unet": lambda: UNet(3, 1, 3, (8, 16, 16), (2, 2), num_res_units=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_gives_torchs_logits_and_stays_as_it_was(name, monkeypatch):
    network = NETWORKS[name]().eval()
    for tensor in network.parameters():
        tensor += torch.randn_like(tensor) / 10
    prefer_onednn(network)
    monai_joins.join_in_slabs(network)
    monkeypatch.setattr(skip_connections, "_FEWEST_VALUES", 0)
    windows = torch.randn((2, 1, 32, 48) if name.endswith("2d") else (2, 1, 32, 32, 16))
    given, expected, calls = windows.clone(), network(windows), []
    monkeypatch.setattr(layers, "convolve", lambda *args: (calls.append(len(args[0])), winograd.convolve(*args)))
    torch.testing.assert_close(with_winograd(network)(windows), expected, atol=2e-4, rtol=1e-4)
    assert max(calls) == (1 if name in ("segresnet", "unet") else 2)
    calls.clear()
    assert torch.equal(network(windows), expected) and torch.equal(windows, given) and not calls


@pytest.mark.parametrize(
    "arguments",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}, {"kernel_size": 5}],
)
def test_other_convolutions_are_left_to_torch(arguments):
    plain = {"kernel_size": 3, "padding": 1}
    assert suits_winograd(nn.Conv3d(2, 2, **plain))
    assert not suits_winograd(nn.Conv3d(2, 2, **plain | arguments))


def test_a_layer_with_a_hook_of_its_own_keeps_it():
    network = nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), nn.InstanceNorm3d(2), nn.ReLU())
    network[0].register_forward_hook(lambda _, __, output: output.square())
    network[2].register_forward_hook(lambda _, __, output: output + 1)
    windows = torch.randn(1, 1, 12, 12, 12)
    torch.testing.assert_close(with_winograd(network)(windows), network(windows), atol=1e-4, rtol=1e-4)


def test_only_a_network_that_is_large_enough_gains():
    with torch.device("meta"):
        large, tiny = SegResNet(init_filters=8), NETWORKS["segresnet"]()
    assert gains_from_winograd(large, (96, 96, 96))
    assert not gains_from_winograd(large, (32, 32, 32)) and not gains_from_winograd(tiny, (96, 96, 96))
