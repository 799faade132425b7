"""Apply activation checkpointing: keep only each block's input, and recompute the rest for the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from monai.networks import blocks
from monai.networks.blocks import segresnet_block
from monai.networks.nets import SegResNet, basic_unet, segresnet_ds, swin_unetr
from torch.utils.checkpoint import checkpoint

from lowmem.networks.head import replaced_forward
from lowmem.networks.nnunet import NnUNet, is_nnunet_block

Chain = tuple[torch.nn.Module, ...]  # In a chain, each module feeds the next one and nothing else.
Casts = Callable[[], AbstractContextManager[Any]]  # It enters the autocast of the forward pass.

# These make up the SegResNets, DynUNet, UNet, BasicUNet, UNETR and SwinUNETR. None changes its input in place.
_BLOCKS = (
    segresnet_block.ResBlock,
    segresnet_ds.SegResBlock,
    blocks.UnetBasicBlock,
    blocks.UnetResBlock,
    blocks.ResidualUnit,
    basic_unet.TwoConv,
    blocks.TransformerBlock,
    swin_unetr.BasicLayer,
    swin_unetr.SwinTransformerBlock,
)


def recomputed_chains(module: Any) -> list[Chain]:
    """List, once each, the outermost chains in `module` whose activations can be recomputed."""
    if isinstance(module, _BLOCKS) or (isinstance(module, blocks.Convolution) and len(module) > 1):
        return [(module,)]
    if isinstance(module, NnUNet):
        return module.chains()
    if type(module) is SegResNet:
        # With the stem, the first layer keeps one channel at full size instead of `init_filters`.
        first, *others = module.down_layers
        stem = (module.convInit,) if module.dropout_prob is None else (module.convInit, module.dropout)
        return [(*stem, first), *((layer,) for layer in others), *recomputed_chains(module.up_layers)]
    return list(dict.fromkeys(chain for child in module.children() for chain in recomputed_chains(child)))


def _inner_chains(module: Any) -> list[Chain]:
    """List the chains within a block that are recomputed in turn, since the block's own activations are too large."""
    if isinstance(module, swin_unetr.BasicLayer):
        return recomputed_chains(module.blocks)
    if isinstance(module, basic_unet.TwoConv):
        return [(module[0],)]
    if isinstance(module, blocks.UnetResBlock) and module.downsample:
        return [(module.conv3, module.norm3)]
    return []


def _ending_out_of_place(block: Any) -> AbstractContextManager[None]:
    """End a block out of place. An instance norm returns a view, and changing one costs two copies going backward."""
    is_known = isinstance(block, basic_unet.TwoConv) or is_nnunet_block(block)
    if (
        is_known
        and type(last := [each for each in block.modules() if not any(each.children())][-1]) is torch.nn.LeakyReLU
    ):
        return replaced_forward(last, partial(torch.nn.functional.leaky_relu, negative_slope=last.negative_slope))
    return nullcontext()


@contextmanager
def recomputing(chains: list[Chain], casts: Casts) -> Iterator[None]:
    """Apply activation checkpointing to `chains`, in a forward pass that runs under `casts()`."""
    with ExitStack() as stack:
        for chain in chains:
            stack.enter_context(replaced_forward(chain[-1], _checkpointed(chain, casts)))
            for module in chain[:-1]:
                stack.enter_context(replaced_forward(module, lambda passed_on: passed_on))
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
        with casts(), undoing_batch_norm_updates(torch.nn.ModuleList(chain)):
            yield

    return partial(checkpoint, forward, use_reentrant=False, context_fn=lambda: (nullcontext(), second_time()))


@contextmanager
def undoing_batch_norm_updates(network: torch.nn.Module) -> Iterator[Callable[[], None]]:
    """Undo changes to the running statistics of batch norms, unless the function that this yields is called."""
    originals = [
        (module, name, buffer)
        for module in network.modules()
        if getattr(module, "track_running_stats", False)
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        for module, name, buffer in originals:
            setattr(module, name, buffer.clone())
        yield originals.clear
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)
