"""Deep supervision: a second head, on a DynUNet's features at half the resolution, that exists only in training.

MONAI's own stretches each head's logits to the whole patch, which would make memory follow the classes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from monai.networks.nets import DynUNet

from lowmem.models.copies import twin_of

SIDE_HEAD = "side_head"
SIDE_WEIGHT = 1 / 3


def with_side_head(network: torch.nn.Module, classes: int) -> torch.nn.Module:
    """It starts at zero, so it does not disturb weights that have been trained already."""
    if type(network) is DynUNet:
        device = next(network.parameters()).device
        head = torch.nn.utils.skip_init(torch.nn.Conv3d, network.filters[1], classes, 1, device=device)
        for parameter in head.parameters():
            torch.nn.init.zeros_(parameter)
        network.add_module(SIDE_HEAD, head)
    return network


def without_side_head(network: torch.nn.Module) -> torch.nn.Module:
    """Over the same tensors."""
    if hasattr(network, SIDE_HEAD):
        delattr(network := twin_of(network), SIDE_HEAD)
    return network


@contextmanager
def side_features(network: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """The list gets the side head's input from a forward pass, if there is such a head."""
    seen: list[torch.Tensor] = []
    with ExitStack() as stack:
        if isinstance(network, DynUNet) and hasattr(network, SIDE_HEAD):
            stack.enter_context(network.upsamples[-2].register_forward_hook(lambda *call: seen.append(call[2])))
        yield seen


def thinned(truth: torch.Tensor, features: torch.Tensor, step: int) -> torch.Tensor:
    """One of the voxels that each of `features` stands for. It varies with `step`, so that no side is favoured."""
    strides = [whole // part for whole, part in zip(truth.shape[2:], features.shape[2:], strict=True)]
    r, a, s = (slice((step >> axis) % stride, None, stride) for axis, stride in enumerate(strides))
    return truth[..., r, a, s]
