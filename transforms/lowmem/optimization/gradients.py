"""Compute the gradients of a batch in micro-batches. Only batch norm and dropout can tell how it was split."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from lowmem.data.batch import Batch
from lowmem.devices.placement import Placement
from lowmem.devices.precision import autocast
from lowmem.networks.activation_checkpointing import recomputed_chains, recomputing, undoing_batch_norm_updates
from lowmem.networks.build import output_of
from lowmem.networks.head import Head, headless
from lowmem.optimization.loss import class_sums, label_sums, loss_of, sigmoid_loss_of
from lowmem.settings.schema import TrainSettings


def backpropagate(
    network: torch.nn.Module,
    head: str | None,
    settings: TrainSettings,
    batch: Batch,
    placement: Placement,
    scale: float = 1.0,
    exchange: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """Add the gradients of `scale * loss` to the network's, `placement.batch` patches at a time. Return the loss.

    Dice pools the whole batch, so a micro-batch's gradient depends on the sums of the others. Those come
    from a forward pass of their own, which the first micro-batch does not need. The same goes for the batches
    of other ranks: `exchange` trades this batch's sums for theirs. The ranks' gradients then add up to the true ones.
    """
    casts = partial(autocast, placement.network, placement.precision)
    membership = None if batch.membership is None else batch.membership.to(placement.network)
    loss_from = loss_of if membership is None else sigmoid_loss_of

    def sums_of(start: int) -> torch.Tensor:
        images, truth = batch.part(slice(start, start + placement.batch), placement, settings)
        last = None if head is None else Head.from_network(network, head)
        recomputes = placement.checkpointing and torch.is_grad_enabled()
        checkpointing = recomputing(recomputed_chains(network), casts) if recomputes else nullcontext()
        with checkpointing, _seeded(batch.seed + start, placement.network), headless(network, head), casts():
            output = output_of(network, images, last.weight.shape[1] if last else settings.outputs)
        return class_sums(output, truth, last) if membership is None else label_sums(output, truth, last, membership)

    starts = range(0, len(batch.images), placement.batch)
    with torch.no_grad(), undoing_batch_norm_updates(network):
        sums = {start: sums_of(start) for start in starts[1:]}
    for start in starts:
        sums[start] = sums_of(start)
        total = torch.stack(list(sums.values())).sum(dim=0)
        loss = loss_from(total + exchange(total.detach()) if exchange else total)
        (scale * loss).backward()
        sums[start] = sums[start].detach()
    return loss.detach()


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make dropout the same each time that a micro-batch is tried, and leave the caller's random state alone."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
