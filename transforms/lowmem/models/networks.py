"""Build the network, or the ensemble, that a model serves."""

import torch

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, read_checkpoint
from lowmem.models.served import Served
from lowmem.networks.build import build_network, meta_network
from lowmem.settings.layers import as_text
from lowmem.settings.schema import INPUT_MODE, TRAINED, Settings


def load_network(served: Served) -> torch.nn.Module:
    """Build one of `Served.networks` on the CPU, with its weights. An ensemble is a `ModuleList` of its members."""
    settings, checkpoint = served.settings, served.checkpoint
    first = _load(read_checkpoint(checkpoint.path) if checkpoint.is_foreign else checkpoint, settings)
    others = [_load(_alike(read_checkpoint(path), served), settings) for path in settings.ensemble]
    return torch.nn.ModuleList([first, *others]) if others else first


def _load(checkpoint: Checkpoint, settings: Settings) -> torch.nn.Module:
    checkpoint.require_fit(meta_network(settings))  # A mistyped size must not get to take the memory.
    network = build_network(settings, settings.seed)  # It may draw tensors that are no weights.
    checkpoint.load_into(network)
    return network


def _alike(member: Checkpoint, served: Served) -> Checkpoint:
    """Refuse a member of an ensemble whose outputs would mean something else than the others'."""
    for name in (*TRAINED, *INPUT_MODE) if member.trained else ():
        theirs, ours = member.trained[name], getattr(served.settings, name)
        if (list(theirs) != list(ours)) if name == "labels" else (theirs != ours):
            raise LowmemError(
                f"{member.path} was trained with {name} {as_text(theirs)}, and {served.checkpoint.path} with "
                f"{as_text(ours)}. The weights in 'ensemble' must have been trained with the same settings."
            )
    return member
