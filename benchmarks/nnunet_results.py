"""Write results folders in nnU-Net's own format, with seeded weights that give smooth masks of several labels."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures import unet

TINY = (6, 8, 12)
REAL = (32, 64, 128, 256, 320, 320)  # the features of TotalSegmentator's networks
LABELS = {"background": 0, "liver": 1, "spleen": 2, "kidney": 3}
# These suit the tests' scans, of which they clip some at both ends.
INTENSITIES = {"mean": 20.0, "std": 35.0, "percentile_00_5": -45.0, "percentile_99_5": 90.0}


def write_results(
    parent: Path,
    *,
    dataset: str = "Dataset001_Organs",
    trainer: str = "nnUNetTrainer",
    plans_name: str = "nnUNetPlans",
    configuration: str = "3d_fullres",
    labels: Any = LABELS,
    regions_class_order: Sequence[int] | None = None,
    channels: Sequence[str] = ("CT",),
    normalization: Sequence[str] | None = None,
    masked: bool = False,
    intensities: Mapping[str, float] = INTENSITIES,
    spacing: Sequence[float] = (1.5, 1.5, 1.5),
    patch: Sequence[int] = (16, 16, 16),
    transpose: Sequence[int] = (0, 1, 2),
    reader: str = "SimpleITKIO",
    features: Sequence[int] = TINY,
    kernel: int = 3,
    strides: list[list[int]] | None = None,
    convolutions: int = 2,
    residual: bool = False,
    old_plans: bool = False,
    previous_stage: str | None = None,
    folds: Sequence[int | str] = (0,),
    mirror_axes: Sequence[int] | None = (0, 1, 2),
    checkpoint: str = "checkpoint_final.pth",
    seed: int = 0,
    logit_size: float = 30,
    weights: Mapping[str, torch.Tensor] | None = None,
) -> Path:
    """Write `parent/DATASET/TRAINER__PLANS__CONFIGURATION`, and return it.

    `labels` is as in dataset.json, or a list of names. `spacing` and `patch` are along nnU-Net's axes, and have two
    values for a 2D network. `normalization` names a class for each channel. The trainer nnUNetTrainerBN gets batch
    norms, with which the mask also depends on the scale of the intensities. `logit_size` is the logits' deviation.
    nnU-Net sums them in fp16, which rounds them to whole numbers near the corners of a scan.
    `weights` take the place of the seeded ones, and are stored with as much momentum, as a real training's are.
    """
    if not isinstance(labels, dict):
        labels = {name: value for value, name in enumerate(["background", *labels])}
    dims = len(patch)
    strides = strides or [[1] * dims] + [[2] * dims] * (len(features) - 1)
    architecture = _architecture(features, [[kernel] * dims] * len(features), strides, convolutions, residual)
    stated: dict[str, Any] = {
        "data_identifier": f"{plans_name}_{configuration}",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": list(patch),
        "spacing": list(spacing),
        "normalization_schemes": list(
            normalization or ["CTNormalization" if name == "CT" else "ZScoreNormalization" for name in channels]
        ),
        "use_mask_for_norm": [masked] * len(channels),
        "batch_dice": False,
        **(_old_architecture(architecture) if old_plans else {"architecture": architecture}),
    }
    for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        arguments = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        stated |= {f"resampling_fn_{kind}": "resample_data_or_seg_to_shape", f"resampling_fn_{kind}_kwargs": arguments}
    configurations = {configuration: stated}
    if previous_stage:  # nnU-Net's planner states its cascade like this
        configurations = {"base": stated, configuration: {"inherits_from": "base", "previous_stage": previous_stage}}
    plans = {
        "dataset_name": dataset,
        "plans_name": plans_name,
        "original_median_spacing_after_transp": [3.0, *spacing][-3:],
        "image_reader_writer": reader,
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "configurations": configurations,
        "experiment_planner_used": "ExperimentPlanner",
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(number): intensities for number in range(len(channels))},
    }
    described: dict[str, Any] = {
        "channel_names": {str(number): name for number, name in enumerate(channels)},
        "labels": labels,
    }
    described |= {"numTraining": 5, "file_ending": ".nii.gz"}
    if regions_class_order:
        described["regions_class_order"] = list(regions_class_order)
    folder = Path(parent) / dataset / f"{trainer}__{plans_name}__{configuration}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {"plans.json": plans, "dataset.json": described}.items():
        (folder / name).write_text(json.dumps(content, indent=4), encoding="utf-8")

    values = np.unique(np.hstack([value for name, value in labels.items() if name != "ignore"]))
    inputs = len(channels) + (len(values) - 1 if previous_stage else 0)
    outputs = len(regions_class_order or values)
    network = _network(architecture, inputs, outputs, "Batch" if trainer == "nnUNetTrainerBN" else "Instance")
    for number, fold in enumerate(folds):
        if weights is None:
            seed_weights(network, seed, number, logit_size)
        else:
            network.load_state_dict(weights)
        momentum = [each.detach().clone() for each in network.parameters()] if weights else [torch.zeros(8)]
        optimizer = {place: {"momentum_buffer": each} for place, each in enumerate(momentum)}
        content = {
            "network_weights": network.state_dict(),
            "optimizer_state": {"state": optimizer, "param_groups": []},
            "logging": {"train_losses": [np.float32(0.5)], "ema_fg_dice": [np.float64(0.9)]},
            "_best_ema": np.float64(0.9),
            "init_args": {"plans": plans, "configuration": configuration, "fold": fold, "device": torch.device("cpu")},
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror_axes and tuple(axis for axis in mirror_axes if axis < dims),
        }
        (folder / f"fold_{fold}").mkdir(exist_ok=True)
        torch.save(content, folder / f"fold_{fold}" / checkpoint)
    return folder


def plain_unet(features: Sequence[int], outputs: int) -> Any:
    """Build the 3D network that `write_results` describes by default."""
    strides = [[1] * 3] + [[2] * 3] * (len(features) - 1)
    return _network(_architecture(features, [[3] * 3] * len(features), strides, 2, False), 1, outputs, "Instance")


def _architecture(
    features: Sequence[int], kernels: list[list[int]], strides: list[list[int]], convolutions: int, residual: bool
) -> dict[str, Any]:
    dims, name = len(kernels[0]), "ResidualEncoderUNet" if residual else "PlainConvUNet"
    arguments = {
        "n_stages": len(features),
        "features_per_stage": list(features),
        "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
        "kernel_sizes": kernels,
        "strides": strides,
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [convolutions] * len(features),
        "n_conv_per_stage_decoder": [1 if residual else convolutions] * (len(features) - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
        "norm_op_kwargs": {"eps": 1e-05, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def _old_architecture(architecture: dict[str, Any]) -> dict[str, Any]:
    """Old plans double the features up to a limit, so `architecture` is changed to do the same."""
    arguments = architecture["arch_kwargs"]
    first, most = arguments["features_per_stage"][0], max(arguments["features_per_stage"])
    arguments["features_per_stage"] = [min(first * 2**stage, most) for stage in range(arguments["n_stages"])]
    return {
        "UNet_class_name": architecture["network_class_name"].rpartition(".")[2],
        "UNet_base_num_features": first,
        "unet_max_num_features": most,
        "n_conv_per_stage_encoder": arguments.get("n_conv_per_stage") or arguments["n_blocks_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "num_pool_per_axis": (np.array(arguments["strides"]) > 1).sum(0).tolist(),
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }


def _network(architecture: dict[str, Any], inputs: int, outputs: int, norm: str) -> torch.nn.Module:
    arguments = copy.deepcopy(architecture["arch_kwargs"])
    dims = len(arguments["strides"][0])
    arguments |= {"conv_op": getattr(torch.nn, f"Conv{dims}d"), "norm_op": getattr(torch.nn, f"{norm}Norm{dims}d")}
    cls = getattr(unet, architecture["network_class_name"].rpartition(".")[2])
    return cls(input_channels=inputs, num_classes=outputs, **arguments | {"nonlin": torch.nn.LeakyReLU}).eval()


@torch.no_grad()
def seed_weights(network: Any, seed: int, variant: int = 0, logit_size: float = 30) -> None:
    """Make each kernel a lopsided blur, so that masks are smooth but change with a flip. Variants are alike."""
    shared, own = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(1000 * (seed + 1) + variant)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=shared) + 0.2 * torch.randn(shape, generator=own)

    for module in network.modules():
        if isinstance(module, torch.nn.modules.conv._ConvNd):
            mix = normal(*module.weight.shape[:2], *[1] * len(module.kernel_size))
            if module.transposed:
                module.weight.copy_(mix / (2 * module.in_channels**0.5))
            else:
                blur = normal(module.out_channels, 1, *module.kernel_size).exp()
                blur /= blur.sum(tuple(range(2, blur.ndim)), keepdim=True)
                module.weight.copy_(1.4 * mix / mix.norm(dim=1, keepdim=True) * blur)
            if module.bias is not None:
                module.bias.zero_()
        elif isinstance(module, torch.nn.modules.batchnorm._NormBase):
            module.bias.copy_(0.3 * normal(module.num_features))
    _balance_head(network, shared, logit_size)


def _balance_head(network: Any, generator: torch.Generator, logit_size: float) -> None:
    """Give every logit the same mean and deviation on smooth noise, so that no class covers the others."""
    head, strides = network.decoder.seg_layers[-1], np.prod(network.encoder.strides, axis=0)
    size = [int(max(16, 2 * stride)) for stride in strides]
    noise = torch.randn(1, next(network.parameters()).shape[1], *[n // 4 for n in size], generator=generator)
    logits = network(
        torch.nn.functional.interpolate(1.5 * noise, size, mode="trilinear" if len(size) == 3 else "bilinear")
    )
    deviation, mean = torch.std_mean(logits[0].flatten(1), dim=1)
    head.weight *= (logit_size / deviation).view(-1, *[1] * (head.weight.ndim - 1))
    head.bias.copy_(-logit_size * mean / deviation)
