"""Write model files with seeded weights, for both apps to run."""

from pathlib import Path
from typing import Any

import torch
import yaml

from lowmem.networks.build import build_network
from lowmem.settings.schema import ModelSettings, Settings

NETWORKS: dict[str, dict] = {
    # The probe costs next to nothing, so a Run with it measures all but the network. It ends in an activation, which
    # rules out our shortcut of blending the last layer's input: every class has to be blended.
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


def network_spec(name: str, classes: int) -> dict[str, Any]:
    return NETWORKS[name] | {"spatial_dims": 3, "in_channels": 1, "out_channels": classes}


def probe_state(settings: ModelSettings) -> dict[str, torch.Tensor]:
    """Return weights that give a voxel the class of the nearest intensity level, so that masks have real borders."""
    levels = torch.linspace(-1, 1, settings.classes)  # level·x - level²/2 is largest for the level nearest to x
    weight = torch.zeros((settings.classes, settings.inputs, *[1] * settings.network.get("spatial_dims", 3)))
    weight.flatten(1)[:, 0] = 50 * levels
    return {"conv.weight": weight, "conv.bias": -25 * levels.square()}


def write_model(
    folder: Path,
    network: str,
    classes: int,
    spacing_mm: float,
    weights: bool = True,
    state: dict[str, torch.Tensor] | None = None,
    **more: Any,
) -> Path:
    """Write `bench.yaml`, with the stock app's patch size, overlap and intensity recipe, and `more` settings."""
    spec = network_spec(network, classes)
    model = {"labels": [f"label_{n}" for n in range(1, classes)], "spacing": spacing_mm, "network": spec} | more
    if weights:
        settings = Settings.model_validate(model)
        if state is None:
            state = probe_state(settings) if network == "probe" else build_network(settings, settings.seed).state_dict()
        torch.save(state, folder / "bench.pt")
        model["weights"] = "bench.pt"
    path = folder / "bench.yaml"
    path.write_text(yaml.safe_dump(model))
    return path
