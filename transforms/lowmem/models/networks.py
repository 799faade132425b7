"""Build the network, or the ensemble, that a model serves."""

import torch

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, meta_checkpoint, read_checkpoint
from lowmem.models.served import Served
from lowmem.networks.build import build_network, meta_network
from lowmem.networks.nnunet import NNUNET_NETWORKS
from lowmem.settings.layers import as_text
from lowmem.settings.schema import INPUT_MODE, TRAINED, Settings


def load_network(served: Served) -> torch.nn.Module:
    """Build one of `Served.networks` on the CPU, with its weights. An ensemble is a `ModuleList` of its members."""
    settings, checkpoint = served.settings, served.checkpoint
    first = _load(read_checkpoint(checkpoint.path) if checkpoint.is_foreign else checkpoint, settings)
    others = [_load(_alike(read_checkpoint(path), served), settings) for path in settings.ensemble]
    return torch.nn.ModuleList([first, *others]) if others else first


def check_network(served: Served) -> None:
    """Raise what `load_network` would for weights that do not suit the network, without reading their values."""
    network = meta_network(served.settings)
    served.checkpoint.require_fit(network)
    for path in served.settings.ensemble:
        _alike(meta_checkpoint(path), served).require_fit(network)


def _load(checkpoint: Checkpoint, settings: Settings) -> torch.nn.Module:
    network = meta_network(settings)
    checkpoint.require_fit(network)  # A mistyped size must not get to take the memory.
    if type(network) in NNUNET_NETWORKS.values():  # All its tensors are weights, so none needs initial values.
        state = {name: checkpoint.state[name].to(own.dtype).contiguous() for name, own in network.state_dict().items()}
        network.load_state_dict(state, assign=True)
        checkpoint.state.update(network.state_dict())
        return network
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
