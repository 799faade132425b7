"""Sigmoid models for the three balls, whose liver holds its lesion, and readers for masks that overlap."""

import numpy as np
import SimpleITK as sitk
import torch

from lowmem.models.checkpoint import write_checkpoint
from lowmem.networks.build import build_network
from tests.support import balls

SETTINGS = balls.SETTINGS | {"activation": "sigmoid"}
REGIONS = {"liver": [1, 3], "spleen": [2], "lesion": [3]}
# The side of a brightness on which each label lies.
_THRESHOLDS = {"liver": (1, 50), "spleen": (-1, -50), "lesion": (1, 150)}


def truth(shape, affine):
    values = balls.truth(shape, affine)
    return {name: np.isin(values, own) for name, own in REGIONS.items()}


def publish_knowing_weights(model):
    settings = model.training_settings()
    signs, levels = torch.tensor([_THRESHOLDS[name] for name in settings.labels]).T * torch.tensor([[50.0], [1]])
    network = build_network(settings)
    network.load_state_dict({"conv.weight": signs.view(-1, 1, 1, 1, 1), "conv.bias": -signs * (levels + 100) / 300})
    write_checkpoint(model.published_path, network, settings)


def read_layers(path):
    """Return the (I, J, K) mask of each segment in a .seg.nrrd file, by ITK, and the number of layers."""
    image = sitk.ReadImage(str(path))
    count, header = image.GetNumberOfComponentsPerPixel(), image.GetMetaData
    layers = sitk.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], count).T
    segments = sorted(int(key[7:-5]) for key in image.GetMetaDataKeys() if key.endswith("_Name"))
    return {
        header(f"Segment{n}_Name"): layers[int(header(f"Segment{n}_Layer"))] == int(header(f"Segment{n}_LabelValue"))
        for n in segments
    }, count
