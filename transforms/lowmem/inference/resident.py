"""Keep networks in RAM between Runs: those with `preload`, and one with clicks until another model is run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import version_of
from lowmem.models.model import Model
from lowmem.models.networks import load_network
from lowmem.models.sam import SamModel
from lowmem.models.sam_weights import read_network
from lowmem.models.served import Served
from lowmem.settings.schema import INPUT_MODE, TRAINED

if TYPE_CHECKING:
    from lowmem.networks.sam import Sam


@dataclass(frozen=True)
class _Kept:
    served: Served
    network: torch.nn.Module


_kept: dict[Path, _Kept] = {}
_kept_sam: dict[tuple[Path, str], "Sam"] = {}  # It has at most one network, under its file and that file's version.


def _drop_all_but(path: Path | None) -> None:
    for other, kept in list(_kept.items()):
        if other != path and not (kept.served.settings.preload and other.is_file()):
            _kept.pop(other, None)


def loaded_sam(model: SamModel) -> "Sam":
    """Return SAM 2 on the CPU, after downloading it if need be. It is shared, so it must not be altered."""
    _drop_all_but(path := model.served_path())
    if (network := _kept_sam.get(key := (path, version_of(path)))) is None:
        _kept_sam.clear()
        network = _kept_sam[key] = read_network(path)
    if model.is_3d and not network.has_memory:
        raise LowmemError(f"{path} is SAM 2 for single images, without its memory. Use it with sam_2d.")
    return network


def served_now(model: Model) -> Served:
    """Return `model.served()`, without reading weights that are kept and unchanged."""
    _drop_all_but(path := model.weights_path())
    _kept_sam.clear()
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
