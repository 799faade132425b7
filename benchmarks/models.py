"""Model files with seeded weights, for both apps to run."""

from pathlib import Path

import torch
import yaml

from lowmem.models.network import build_network
from lowmem.models.settings import Settings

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


def write_model(folder: Path, network: str, classes: int, spacing_mm: float, weights: bool = True) -> Path:
    """Write `bench.yaml`, with the stock app's window, overlap and intensity recipe."""
    spec = NETWORKS[network] | {"spatial_dims": 3, "in_channels": 1, "out_channels": classes}
    model = {"labels": [f"label_{n}" for n in range(1, classes)], "spacing": spacing_mm, "network": spec}
    if weights:
        state = build_network(Settings.model_validate(model)).state_dict()
        if network == "probe":
            # level·x - level²/2 is largest for the level nearest to x, so the masks have real borders.
            levels = torch.linspace(-1, 1, classes)
            state = {"conv.weight": 50 * levels.view(-1, 1, 1, 1, 1), "conv.bias": -25 * levels.square()}
        torch.save(state, folder / "bench.pt")
        model["weights"] = "bench.pt"
    path = folder / "bench.yaml"
    path.write_text(yaml.safe_dump(model))
    return path
