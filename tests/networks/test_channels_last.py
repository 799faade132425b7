"""A network with its channels last gives the logits of the plain one."""

import pytest
import torch
from monai.networks.nets import SegResNet

from lowmem.networks.channels_last import with_channels_last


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
