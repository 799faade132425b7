"""Activation checkpointing: keep only each block's input, and compute its inside again for the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from monai.networks import blocks
from monai.networks.blocks import segresnet_block
from monai.networks.nets import SegResNet, basic_unet, swin_unetr
from torch.utils.checkpoint import checkpoint

from lowmem.networks.head import forwarding

Chain = tuple[torch.nn.Module, ...]  # modules of which each feeds the next and nothing else
Casts = Callable[[], AbstractContextManager[Any]]

# The blocks of SegResNet, DynUNet, UNet, BasicUNet, UNETR and SwinUNETR. None of them changes its input in place.
_BLOCKS = (
    segresnet_block.ResBlock,
    blocks.UnetBasicBlock,
    blocks.UnetResBlock,
    blocks.ResidualUnit,
    basic_unet.TwoConv,
    blocks.TransformerBlock,
    swin_unetr.BasicLayer,
    swin_unetr.SwinTransformerBlock,
)


def chains_of(module: Any) -> list[Chain]:
    """The outermost stretches of `module` that are checkpointed, each once."""
    if isinstance(module, _BLOCKS) or (isinstance(module, blocks.Convolution) and len(module) > 1):
        return [(module,)]
    if type(module) is SegResNet:
        # With the stem, the first layer keeps one channel at full size instead of `init_filters`.
        first, *others = module.down_layers
        stem = (module.convInit,) if module.dropout_prob is None else (module.convInit, module.dropout)
        return [(*stem, first), *((layer,) for layer in others), *chains_of(module.up_layers)]
    return list(dict.fromkeys(chain for child in module.children() for chain in chains_of(child)))


def _inner_chains(module: Any) -> list[Chain]:
    """Stretches that are checkpointed once more, since their block alone is too large while it is computed again."""
    if isinstance(module, swin_unetr.BasicLayer):
        return chains_of(module.blocks)
    if isinstance(module, basic_unet.TwoConv):
        return [(module[0],)]
    if isinstance(module, blocks.UnetResBlock) and module.downsample:
        return [(module.conv3, module.norm3)]
    return []


def _ending_out_of_place(block: Any) -> AbstractContextManager[None]:
    """An instance norm returns a view, and the backward pass of a change to a view takes two copies of it."""
    if isinstance(block, basic_unet.TwoConv) and type(last := list(block.modules())[-1]) is torch.nn.LeakyReLU:
        return forwarding(last, partial(torch.nn.functional.leaky_relu, negative_slope=last.negative_slope))
    return nullcontext()


@contextmanager
def recomputing(chains: list[Chain], casts: Casts) -> Iterator[None]:
    """Checkpoint `chains` in a forward pass that runs under `casts()`."""
    with ExitStack() as stack:
        for chain in chains:
            stack.enter_context(forwarding(chain[-1], _checkpointed(chain, casts)))
            for module in chain[:-1]:
                stack.enter_context(forwarding(module, lambda passed_on: passed_on))
        yield


def _checkpointed(chain: Chain, casts: Casts) -> Callable[..., Any]:
    first, *rest = (module.forward for module in chain)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with recomputing(_inner_chains(chain[-1]), casts), _ending_out_of_place(chain[-1]):
            result = first(*args, **kwargs)
            for step in rest:
                result = step(result)
            return result

    @contextmanager
    def second_time() -> Iterator[None]:
        with casts(), trial_statistics(torch.nn.ModuleList(chain)):
            yield

    return partial(checkpoint, forward, use_reentrant=False, context_fn=lambda: (nullcontext(), second_time()))


@contextmanager
def trial_statistics(network: torch.nn.Module) -> Iterator[Callable[[], None]]:
    """Undo changes to the running statistics of batch norms, unless the function that this yields is called."""
    earlier = [
        (module, name, buffer)
        for module in network.modules()
        if getattr(module, "track_running_stats", False)
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        for module, name, buffer in earlier:
            setattr(module, name, buffer.clone())
        yield earlier.clear
    finally:
        for module, name, buffer in earlier:
            setattr(module, name, buffer)
