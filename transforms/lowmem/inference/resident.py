"""Keep networks in RAM between Runs: those with `preload`, and one with clicks until another model is run."""

from dataclasses import dataclass
from pathlib import Path

import torch

from lowmem.models.checkpoint import version_of
from lowmem.models.model import Model
from lowmem.models.networks import load_network
from lowmem.models.served import Served
from lowmem.settings.schema import INPUT_MODE, TRAINED


@dataclass(frozen=True)
class _Kept:
    served: Served
    network: torch.nn.Module


_kept: dict[Path, _Kept] = {}


def served_now(model: Model) -> Served:
    """Return `model.served()`, without reading weights that are kept and unchanged."""
    path = model.weights_path()
    for other, kept in list(_kept.items()):
        if other != path and not (kept.served.settings.preload and other.is_file()):
            _kept.pop(other, None)
    if path and (own := _kept.get(path)) and own.served.checkpoint.version == version_of(path):
        return model.served_with(own.served.checkpoint)
    return model.served()


def loaded_network(served: Served) -> torch.nn.Module:
    """Return the network on the CPU. It may be shared, so it must not be altered."""
    checkpoint, settings = served.checkpoint, served.settings
    if (kept := _kept.get(checkpoint.path)) and weights_identity(kept.served) == weights_identity(served):
        return kept.network
    _kept.pop(checkpoint.path, None)
    network = load_network(served)
    if settings.preload or settings.click_channels:
        _kept[checkpoint.path] = _Kept(served, network)
    return network


def weights_identity(served: Served, *also: str) -> str:
    """Return a text that changes with the weights, with what gives them their meaning, and with the settings `also`."""
    settings = served.settings.model_dump_json(include={*TRAINED, *INPUT_MODE, *also})
    members = "".join(f" {path} {version_of(path)}" for path in served.settings.ensemble)
    return f"{served.checkpoint.path} {served.checkpoint.version} {settings}{members}"
