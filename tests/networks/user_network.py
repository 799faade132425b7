"""Define a network as a user would, outside MONAI."""

import torch


class Own(torch.nn.Conv3d):
    def __init__(self, in_channels, out_channels, width: int, version: str, tag, bias=True):
        super().__init__(in_channels, out_channels, width, bias=bool(bias))


OWN = {"_target_": "tests.networks.user_network.Own", "width": "1", "version": "2", "tag": "3", "bias": "false"}


class WithRandomFeatures(torch.nn.Conv3d):
    """Its random numbers are in no state dict, so only the seed brings them back."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 1)
        self.register_buffer("features", torch.randn(4), persistent=False)
