"""Keep small 3D convolutions on the CPU's fast path.

At batch size 1, torch hands a convolution to oneDNN only if its first four sizes multiply to more
than 20480, a rule made for 2D images. The fallback makes a SegResNet on a 48³ patch four times slower.
"""

import torch

_SMALL = 20480


def has_onednn(dtype: torch.dtype = torch.float32) -> bool:
    """Return whether oneDNN computes this CPU's convolutions in `dtype`. Torch for macOS comes without it."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.float32:
        return True
    is_bf16 = dtype == torch.bfloat16
    return (torch.ops.mkldnn._is_mkldnn_bf16_supported if is_bf16 else torch.ops.mkldnn._is_mkldnn_fp16_supported)()


def prefer_onednn(network: torch.nn.Module) -> None:
    """Add hooks that send small convolutions to oneDNN. They change neither the state dict nor anything on a GPU."""
    if not has_onednn():
        return
    for module in network.modules():
        if (
            type(module) is torch.nn.Conv3d
            and min(module.kernel_size) > 1
            and module.padding_mode == "zeros"
            and not isinstance(module.padding, str)
        ):
            module.register_forward_pre_hook(_to_onednn)
            module.register_forward_hook(_from_onednn)


def has_foreign_hooks(module: torch.nn.Module) -> bool:
    """Return whether a layer does more than its class says, by any means but those of `prefer_onednn`."""
    hooks = {*module._forward_pre_hooks.values(), *module._forward_hooks.values()}
    return bool(hooks - {_to_onednn, _from_onednn}) or "forward" in vars(module)


def remove_hooks(module: torch.nn.Module) -> None:
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()


def _to_onednn(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    voxels = inputs[0]
    is_small = voxels.ndim == 5 and len(voxels) == 1 and voxels.shape[:4].numel() <= _SMALL
    wanted = is_small and voxels.is_cpu and voxels.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return (voxels.to_mkldnn(),) if wanted else inputs


def _from_onednn(_: torch.nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
    return output.to_dense() if output.is_mkldnn else output
