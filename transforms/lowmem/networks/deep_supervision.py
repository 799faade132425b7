"""Have a network with deep supervision return only its main output. Its other heads keep their keys and weights."""

import torch
from monai.networks.nets import DynUNet, SegResNetDS
from monai.networks.nets.dynunet import DynUNetSkipLayer


def keep_main_output(network: torch.nn.Module) -> None:
    if type(network) is SegResNetDS and network.dsdepth > 1:
        network.dsdepth = 1
        for level in network.up_layers[:-1]:
            level.get_submodule("head").requires_grad_(False)
    elif type(network) is DynUNet and network.deep_supervision:
        network.deep_supervision = False
        network.deep_supervision_heads.requires_grad_(False)
        for layer in network.modules():
            if isinstance(layer, DynUNetSkipLayer):
                layer.heads = None
