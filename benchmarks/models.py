"""Model files with seeded weights, for both apps to run."""

from pathlib import Path
from typing import Any

import torch
import yaml

from lowmem.networks.build import build_network
from lowmem.settings.schema import Settings

NETWORKS: dict[str, dict] = {
    # Costs next to nothing, so that a run measures the pipeline. Its activation leaves no shortcut:
    # every class has to be blended.
    "probe": {
        "_target_": "monai.networks.blocks.Convolution",
        "kernel_size": 1,
        "adn_ordering": "A",
        "act": ["leakyrelu", {"inplace": True}],
    },
    "small": {"_target_": "SegResNet", "init_filters": 8},
    "stock": {"_target_": "SegResNet", "init_filters": 32, "dropout_prob": 0.2},
    "swin": {"_target_": "SwinUNETR", "feature_size": 48},
}


def probe_state(settings: Settings) -> dict[str, torch.Tensor]:
    """level·x - level²/2 is largest for the level nearest to x, so the masks have real borders."""
    levels = torch.linspace(-1, 1, settings.classes)
    weight = torch.zeros((settings.classes, settings.inputs, *[1] * settings.network.get("spatial_dims", 3)))
    weight.flatten(1)[:, 0] = 50 * levels
    return {"conv.weight": weight, "conv.bias": -25 * levels.square()}


def write_model(folder: Path, network: str, classes: int, spacing_mm: float, weights: bool = True, **more: Any) -> Path:
    """Write `bench.yaml`, with the stock app's window, overlap and intensity recipe, and `more` settings."""
    spec = NETWORKS[network] | {"spatial_dims": 3, "in_channels": 1, "out_channels": classes}
    model = {"labels": [f"label_{n}" for n in range(1, classes)], "spacing": spacing_mm, "network": spec} | more
    if weights:
        settings = Settings.model_validate(model)
        state = probe_state(settings) if network == "probe" else build_network(settings, settings.seed).state_dict()
        torch.save(state, folder / "bench.pt")
        model["weights"] = "bench.pt"
    path = folder / "bench.yaml"
    path.write_text(yaml.safe_dump(model))
    return path
