"""Choose training patches and read them from the cache."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from lowmem.data.cached_cases import CachedCase
from lowmem.preprocessing.orientation import Reoriented
from lowmem.preprocessing.resample import read_nearest
from lowmem.volumes.geometry import Box, Size

FOREGROUND_SHARE = 2 / 3


class PatchSampler:
    """A sampler chooses where patches lie. It draws each by itself, so `FOREGROUND_SHARE` holds at batch size 1 too."""

    def __init__(self, cases: Sequence[CachedCase], size: Size) -> None:
        self._cases = cases
        self._size = size
        holders = defaultdict(list)
        for case in cases:
            codes = defaultdict(list)
            for code in case.class_of:
                for class_index in case.classes_of(code):
                    codes[class_index].append(code)
            for class_index, own in codes.items():
                holders[class_index].append((case, own))
        self._holders = [holders[class_index] for class_index in sorted(holders)]

    def choose(self, random: np.random.Generator) -> tuple[CachedCase, Box]:
        """Draw a case and a box on its model grid: around a voxel of a class, all classes alike, or else anywhere."""
        if self._holders and random.random() < FOREGROUND_SHARE:
            case, _, voxel = self.labelled_voxel(random)
            anchor = (voxel - case.image.grid.origin) / case.image.grid.steps
        else:
            case = self.any_case(random)
            anchor = random.uniform(0, case.image.grid.shape)
        return case, patch_around(anchor, case.image.grid.shape, self._size, random)

    def any_case(self, random: np.random.Generator) -> CachedCase:
        return self._cases[random.integers(len(self._cases))]

    def labelled_voxel(self, random: np.random.Generator) -> tuple[CachedCase, int, np.ndarray]:
        """Draw a class, all alike, and one of its voxels on a scan's grid, in the model's order of axes."""
        holders = self._holders[random.integers(len(self._holders))]
        case, codes = holders[random.integers(len(holders))]
        counts = np.array([case.label.voxel_counts[code] for code in codes])
        code = codes[0] if len(codes) == 1 else random.choice(codes, p=counts / counts.sum())
        return case, case.class_of[code], case.image.orientation.points_from_ras(random.choice(case.label.points(code)))


def patch_around(anchor: np.ndarray, shape: Size, size: Size, random: np.random.Generator) -> Box:
    start = np.ceil(anchor - random.uniform(0.25, 0.75, 3) * size).astype(int)
    # The patch lies inside the scan or, along an axis where the scan is the thinner, anywhere around it.
    slack = np.subtract(shape, size)
    start = np.clip(start, np.minimum(slack, 0), np.maximum(slack, 0))
    return tuple(map(range, start, start + size))


def read_patch(case: CachedCase, box: Box) -> tuple[torch.Tensor, torch.Tensor]:
    """Read a float32 (C, R, A, S) image and its (1, R, A, S) training target, on the CPU."""
    classes = case.to_target(read_nearest(Reoriented(case.label, case.image.orientation), case.image.grid, box))
    return case.image.read(box), torch.from_numpy(classes)[None]
