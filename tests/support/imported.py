"""An imported model that is made by hand, to test what Run and Train do with any importer's result."""

from dataclasses import dataclass
from pathlib import Path

import torch

import lowmem
from lowmem.models.foreign import ForeignModel, Part, Region
from lowmem.networks.build import build_network
from lowmem.settings.layers import parse_layer, resolve
from tests.support.helpers import CONVOLUTION


@dataclass
class HandMade(ForeignModel):
    name: str
    defaults: dict
    all_parts: tuple
    coarse: Region | None = None

    def parts(self, settings):
        return tuple(part for part in self.all_parts if set(part.trained["labels"]) & set(settings.mask_labels))

    def region(self, settings):
        return self.coarse


def seeded_part(folder, labels, *seeds, previous_stage=None, **settings):
    """Save a state dict for each seed, as another program would, and return them as a part and as networks."""
    stated = {"labels": labels, "spacing": 1.3, "roi_size": 16, "intensity": "-60,90", "network": CONVOLUTION}
    trained = parse_layer(stated | settings, "test", folder)
    networks = [build_network(resolve(trained), seed).eval() for seed in seeds]
    files = tuple(Path(folder) / f"weights {seed}.pth" for seed in seeds)
    for network, file in zip(networks, files, strict=True):
        torch.save(network.state_dict(), file)
    return Part(files, trained, previous_stage), networks


def hand_made(labels, *parts, coarse=None, name="foreign", **defaults):
    return HandMade(name, parse_layer({"labels": labels} | defaults, "test", Path()), parts, coarse)


def load_imported(monkeypatch, folder, imported, **settings):
    monkeypatch.setattr("lowmem.models.loading.find_foreign", lambda source, _: imported)
    return lowmem.load_model(imported.name, {"cache_dir": folder / "cache", "device": "cpu"} | settings, folder)
