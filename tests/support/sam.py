"""SAM 2's real weights, and a network in its place whose masks are known exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional

import lowmem
from lowmem.models.sam_weights import fetch_weights
from lowmem.networks.sam import ABSENT, Features, Frame
from lowmem.settings.sam import DEFAULT_WEIGHTS


def real_weights():
    try:
        return fetch_weights(DEFAULT_WEIGHTS)
    except lowmem.LowmemError:
        pytest.skip(f"needs {DEFAULT_WEIGHTS} from the Hugging Face hub")


def ellipsoid(shape, centre, radii):
    places = np.ogrid[tuple(slice(size) for size in shape)]
    return sum(((at - middle) / radius) ** 2 for at, middle, radius in zip(places, centre, radii, strict=True)) <= 1


class BrightRegions(torch.nn.Module):
    """This takes the bright regions that a prompt or the nearest remembered mask touches, and records its calls."""

    width, has_memory, device = 96, True, torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.images, self.banks = [], []

    def set_size(self, size):
        self.size = size

    def encode(self, image):
        self.images.append(image)
        features = Features.of(torch.zeros(4 * self.size**2, dtype=torch.half), self.size)
        features.fine[0, 0] = functional.avg_pool2d(image[None].float(), 4)[0]
        return features

    def decode(self, features, points, bank=None, earlier=None, choose=None):
        logits = (features.fine[0, 0].float() - 127.5) / 16
        regions, wanted = ndimage.label(logits > 0)[0], set()
        if bank:
            self.banks.append((len(bank.prompted), len(bank.recent)))
            frames = {**bank.prompted, **bank.recent}
            wanted |= set(regions[frames[min(frames, key=lambda number: abs(number - bank.number))].memory > 0])
        places = (points[:, [1, 0]] / 4).long().clamp(0, len(logits) - 1).tolist()
        kinds = points[:, 2].tolist()
        if kinds[:1] == [2]:
            (top, left), (bottom, right) = places[:2]
            wanted |= set(regions[top:bottom, left:right].ravel())
        wanted |= {regions[row, column] for (row, column), kind in zip(places, kinds, strict=True) if kind == 1}
        wanted -= {0, *(regions[row, column] for (row, column), kind in zip(places, kinds, strict=True) if kind == 0)}
        logits[torch.from_numpy((regions > 0) & ~np.isin(regions, list(wanted)))] = -8
        return Frame(logits if wanted else torch.full_like(logits, ABSENT), 0.9, torch.zeros(1, 256))

    def remember(self, features, frame, is_prompted):
        return replace(frame, memory=frame.logits)
