"""Describe nnU-Net's two networks by plain data, and run them with little memory.

Their layers are those of dynamic-network-architectures, so nnU-Net's weights fit under their own keys. Their
arguments are named as in its plans.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from lowmem.networks.skip_connections import accept_join, upsample_and_join

# These are the layers of torch.nn that may be named, each with the arguments that it may be given.
_NORMS = dict.fromkeys(
    ("InstanceNorm2d", "InstanceNorm3d", "BatchNorm2d", "BatchNorm3d"),
    ("eps", "affine", "momentum", "track_running_stats"),
)
_DROPOUTS = dict.fromkeys(("Dropout", "Dropout2d", "Dropout3d"), ("p", "inplace"))
_ACTIVATIONS = {
    "LeakyReLU": ("negative_slope", "inplace"),
    "ELU": ("alpha", "inplace"),
    "GELU": ("approximate",),
    "PReLU": ("init",),
    **dict.fromkeys(("ReLU", "SiLU", "Mish"), ("inplace",)),
}
_BLOCKS = ("BasicBlockD", "BottleneckD")

Counts = int | Sequence[int]  # There is one for all stages, or one for each.
Sizes = int | Sequence[int | Sequence[int]]  # So it is with these, and a stage may have one for each axis.
Arguments = Mapping[str, Any] | None


class NnUNet(torch.nn.Module):
    """This U-Net frees each tensor after its last use, and returns only the logits at full size."""

    def __init__(
        self,
        architecture: str,
        own_arguments: Mapping[str, Any],
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features_per_stage: Sequence[int] = (32, 64, 128, 256, 320, 320),
        kernel_sizes: Sizes = 3,
        strides: Sizes | None = None,
        n_conv_per_stage_decoder: Counts = 2,
        conv_bias: bool = True,
        norm_op: str | None = "InstanceNorm",
        norm_op_kwargs: Arguments = None,
        dropout_op: str | None = None,
        dropout_op_kwargs: Arguments = None,
        nonlin: str | None = "LeakyReLU",
        nonlin_kwargs: Arguments = None,
    ) -> None:
        from dynamic_network_architectures.architectures import unet

        super().__init__()
        if spatial_dims not in (2, 3) or len(features_per_stage) < 2:
            raise ValueError("it needs spatial_dims 2 or 3, and features_per_stage for two stages or more")
        norm_op_kwargs = {"affine": True} if norm_op_kwargs is None else norm_op_kwargs
        network = getattr(unet, architecture)(
            input_channels=in_channels,
            num_classes=out_channels,
            n_stages=len(features_per_stage),
            features_per_stage=features_per_stage,
            conv_op=torch.nn.Conv2d if spatial_dims == 2 else torch.nn.Conv3d,
            kernel_sizes=kernel_sizes,
            strides=[1] + [2] * (len(features_per_stage) - 1) if strides is None else strides,
            n_conv_per_stage_decoder=n_conv_per_stage_decoder,
            conv_bias=conv_bias,
            **_layer("norm_op", norm_op, norm_op_kwargs, _NORMS, spatial_dims),
            **_layer("dropout_op", dropout_op, dropout_op_kwargs, _DROPOUTS, spatial_dims),
            **_layer("nonlin", nonlin, nonlin_kwargs, _ACTIVATIONS, spatial_dims),
            **own_arguments,
        )
        self.encoder: Any = network.encoder
        self.decoder: Any = network.decoder
        self.decoder.seg_layers[:-1].requires_grad_(False)  # The heads of deep supervision only keep their keys.
        for stage in self.decoder.stages:
            accept_join(stage.convs[0].all_modules)

    def chains(self) -> list[tuple[torch.nn.Module, ...]]:
        """List the runs of blocks that activation checkpointing recomputes at once.

        Memory peaks where the backward pass begins. So the encoder keeps little more than its skip connections, and
        the decoder recomputes one convolution at a time.
        """
        encoder, is_residual = self.encoder, hasattr(self.encoder, "stem")
        stages = [tuple(stage.blocks if is_residual else stage[0].convs) for stage in encoder.stages]
        if is_residual:
            stages[0] = (encoder.stem, *stages[0])
        return [*stages, *((block,) for stage in self.decoder.stages for block in stage.convs)]

    def forward(self, features: Any) -> torch.Tensor:
        encoder, decoder, skips = self.encoder, self.decoder, []
        if hasattr(encoder, "stem"):
            features = encoder.stem(features)
        for stage in encoder.stages:
            skips.append(features := stage(features))
        del skips[-1]
        for upsample, stage in zip(decoder.transpconvs, decoder.stages, strict=True):
            features = upsample_and_join(features, upsample, skips.pop(), stage.convs[0].conv)
            for block in stage.convs:  # Their container would hold on to its input.
                features = block(features)
        return decoder.seg_layers[-1](features)


class PlainConvUNet(NnUNet):
    """This is nnU-Net's default network."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        n_conv_per_stage: Counts = 2,
        nonlin_first: bool = False,
        **others: Any,
    ) -> None:
        own = {"n_conv_per_stage": n_conv_per_stage, "nonlin_first": nonlin_first}
        super().__init__("PlainConvUNet", own, spatial_dims, in_channels, out_channels, **others)


class ResidualEncoderUNet(NnUNet):
    """This is the network of nnU-Net's ResEnc presets."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        n_blocks_per_stage: Counts = 2,
        block: str = "BasicBlockD",
        bottleneck_channels: Counts | None = None,
        stem_channels: int | None = None,
        **others: Any,
    ) -> None:
        from dynamic_network_architectures.building_blocks import residual

        own = {
            "n_blocks_per_stage": n_blocks_per_stage,
            "block": getattr(residual, _listed("block", block, _BLOCKS)),
            "bottleneck_channels": bottleneck_channels,
            "stem_channels": stem_channels,
        }
        super().__init__("ResidualEncoderUNet", own, spatial_dims, in_channels, out_channels, **others)


NNUNET_NETWORKS = {cls.__name__: cls for cls in (PlainConvUNet, ResidualEncoderUNet)}


def is_nnunet_block(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("dynamic_network_architectures.")


def _listed(argument: str, name: str, choices: Collection[str]) -> str:
    if name not in choices:
        raise ValueError(f"{argument} cannot be {name!r}; choose from {', '.join(choices)}")
    return name


def _layer(
    role: str, name: str | None, arguments: Arguments, choices: Mapping[str, Sequence[str]], spatial_dims: int
) -> dict[str, Any]:
    """Return the class and the arguments of a layer. A norm's name may leave out its number of dimensions."""
    if name is None:
        return {role: None}
    full_name = f"{name}{spatial_dims}d"
    name = full_name if name not in choices and full_name in choices else _listed(role, name, choices)
    given = {_listed(f"a key of {role}_kwargs", key, choices[name]): value for key, value in (arguments or {}).items()}
    in_place = {"inplace": True} if role == "nonlin" and "inplace" in choices[name] else {}
    return {role: getattr(torch.nn, name), f"{role}_kwargs": in_place | given}
