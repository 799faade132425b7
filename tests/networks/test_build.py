"""Networks are built from their descriptions, and their heads are found."""

import pytest
import torch
from monai.networks.nets import DynUNet, SegResNet

from lowmem.memory.estimate import profile_of
from lowmem.networks.build import build_network
from lowmem.networks.copies import META, copy_to, is_on
from lowmem.settings.schema import Settings
from tests.networks.user_network import OWN
from tests.support.helpers import (
    CONVOLUTION,
    TINY_NETWORK,
    make_model,
)


def test_the_onednn_hooks_change_neither_logits_nor_gradients(tmp_path):
    ours = build_network(make_model(tmp_path, network=TINY_NETWORK | {"dropout_prob": None}).configured)
    plain = SegResNet(3, 8, 1, 4, blocks_down=(1, 1), blocks_up=(1,))
    plain.load_state_dict(ours.state_dict())
    window = torch.randn(1, 1, 12, 8, 10, generator=torch.Generator().manual_seed(0))
    for network in (ours, plain):
        network(window).square().mean().backward()
    torch.testing.assert_close(ours(window), plain(window), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *([p.grad for p in network.parameters()] for network in (ours, plain)), atol=1e-4, rtol=1e-3
    )


def test_a_users_own_network_keeps_the_texts_that_it_may_want(tmp_path):
    assert make_model(tmp_path, network=OWN).configured.network == OWN | {"width": 1, "bias": False}


@pytest.mark.parametrize(
    ("network", "head"),
    [
        (TINY_NETWORK, "conv_final.2.conv"),
        (CONVOLUTION | {"kernel_size": 1}, "conv"),
        (CONVOLUTION, None),
        (CONVOLUTION | {"kernel_size": 1, "conv_only": False, "adn_ordering": "A", "act": "relu"}, None),
        (
            CONVOLUTION
            | {"kernel_size": 1, "conv_only": False, "adn_ordering": "A", "act": ["relu", {"inplace": True}]},
            None,
        ),
    ],
)
def test_only_a_last_linear_pointwise_layer_is_a_head(network, head):
    assert profile_of(Settings(labels="a,b", roi_size=8, network=network)).head == head


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_networks_and_those_that_keep_outputs_can_be_copied_to_another_device():
    supervised = DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[2, 2, 2], deep_supervision=True)
    supervised(torch.ones(1, 1, 8, 8, 8))
    for network in (torch.jit.script(torch.nn.Conv3d(1, 4, 3)), supervised):
        assert is_on(copy_to(network, META), META)
        assert is_on(network, torch.device("cpu"))
