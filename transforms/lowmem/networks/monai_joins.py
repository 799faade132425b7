"""Have a DynUNet or a BasicUNet convolve its joins in slabs, as `skip_connections` explains."""

from typing import Any

import torch
from monai.networks.blocks import Convolution, UnetUpBlock
from monai.networks.nets.basic_unet import UpCat

from lowmem.networks.skip_connections import Join, JoiningLayers, is_local


def join_in_slabs(network: torch.nn.Module) -> None:
    module: Any
    for module in network.modules():
        kind = type(module)
        if kind is UnetUpBlock and is_local(module.transp_conv, module.conv_block.conv1):
            module.__class__, module.conv_block.conv1.__class__ = _UnetUpBlock, _Convolution
        elif kind is UpCat and is_local(module.upsample, module.convs.conv_0):
            module.__class__, module.convs.conv_0.__class__ = _UpCat, _Convolution


class _Convolution(JoiningLayers, Convolution):
    pass


class _UnetUpBlock(UnetUpBlock):
    def forward(self, inp: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        join = Join(inp, skip, lambda coarse, skip: [self.transp_conv(coarse), skip])
        return self.conv_block(join) if join.is_worth_slabs(self.transp_conv[0].stride) else super().forward(inp, skip)


class _UpCat(UpCat):
    upsample: Any
    convs: Any

    def forward(self, x: torch.Tensor, x_e: Any) -> torch.Tensor:
        join = Join(x, x_e, lambda coarse, skip: [skip, self.upsample(coarse)])
        if x_e is None or not join.is_worth_slabs(self.upsample[0].stride):
            return super().forward(x, x_e)
        if torch.is_grad_enabled():
            return self.convs(join)
        features: Any = join
        for layer in (self.convs[0], *self.convs[1]):  # Their container would hold on to its input.
            features = layer(features)
        return features
