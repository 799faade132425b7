"""A network with its channels last gives the logits of the plain one."""

import pytest
import torch
from monai.networks.blocks import Convolution
from monai.networks.nets import SegResNet

from lowmem.networks.channels_last import with_channels_last, with_head_as_product


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 1, 64, 64, 48), (3, 1, 16, 8, 24)])
def test_channels_last_gives_the_logits_of_a_segresnet_also_on_flat_air(shape):
    generator, network = torch.Generator().manual_seed(0), SegResNet(init_filters=16, out_channels=4).eval()
    for norm in (each for each in network.modules() if isinstance(each, torch.nn.GroupNorm)):
        norm.weight.uniform_(0.5, 2, generator=generator)
        norm.bias.normal_(generator=generator)
    windows = torch.randn(shape, generator=generator)
    windows[:, :, 4:] = -1
    layouts = []
    network.conv_final[-1].register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].stride(1) == 1))
    torch.testing.assert_close(with_channels_last(network)(windows), network(windows), atol=1e-4, rtol=1e-4)
    assert layouts == [True, False]


@torch.no_grad()
@pytest.mark.parametrize("kernel_size", [1, 3])
def test_a_pointwise_last_layer_before_an_activation_becomes_a_product(kernel_size):
    network = Convolution(3, 2, 5, kernel_size=kernel_size, adn_ordering="A", act="leakyrelu")
    altered, windows = with_head_as_product(network, None), torch.randn(2, 2, 3, 4, 5)
    torch.testing.assert_close(altered(windows), network(windows))
    assert ("forward" in vars(altered.conv), "forward" in vars(network.conv)) == (kernel_size == 1, False)
