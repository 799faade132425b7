"""A patient made of three balls, scanned on any grid, and weights that tell the balls apart by their brightness."""

import numpy as np
import torch

from lowmem.models.checkpoint import write_checkpoint
from lowmem.networks.build import build_network
from tests.support.helpers import affine_for

# Centre in RAS mm, radius and brightness. The lesion lies within the liver. No mix of two neighbours is as bright as
# a third ball, so a single voxel tells where it lies.
BALLS = {"liver": ((9, 4, 3), 11, 100), "spleen": ((-13, -8, -6), 7, -100), "lesion": ((11, 6, 4), 5, 200)}
SETTINGS = {
    "labels": "liver,spleen,lesion",
    "roi_size": 16,
    "spacing": 1.5,
    "intensity": "-100,200",
    "network": {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 1, "conv_only": True},
}


def centred(codes="LPS", spacing=(1.2, 1.3, 1.5), shape=(44, 40, 36), turn=np.eye(3)):  # noqa: B008
    affine = affine_for(codes, spacing)
    affine[:3, :3] = turn @ affine[:3, :3]
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return shape, affine


def truth(shape, affine):
    """1, 2 and 3, in the order of `BALLS`."""
    positions = np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    values = np.zeros(shape, np.uint8)
    for value, (centre, radius, _) in enumerate(BALLS.values(), start=1):
        values[np.linalg.norm(positions - centre, axis=-1) < radius] = value
    return values


def scanned(shape, affine, seed=0):
    levels = np.array([0, *(brightness for _, _, brightness in BALLS.values())])
    return (levels[truth(shape, affine)] + np.random.default_rng(seed).integers(-5, 6, shape)).astype(np.int16)


def publish_knowing_weights(model):
    """Each voxel gets the label whose brightness is nearest to its own."""
    settings = model.training_settings()
    levels = (torch.tensor([0, *(BALLS[name][2] for name in settings.labels)]) + 100) / 300
    network = build_network(settings)
    network.load_state_dict({"conv.weight": 50 * levels.view(-1, 1, 1, 1, 1), "conv.bias": -25 * levels.square()})
    write_checkpoint(model.published_path, network, settings)
