"""A GPU, which interpolates every voxel, gives the labels of a CPU, which interpolates only the borders."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.counting import counting
from lowmem.networks.head import Head
from lowmem.postprocessing.decoders import ACTIVATIONS, argmax, overlapping
from lowmem.postprocessing.restore import cut_into_cells, restore
from lowmem.preprocessing.grid import ModelGrid
from lowmem.sliding_window.cells import Cell
from lowmem.volumes.geometry import Geometry, slices

WINDOW, FEATURES, CLASSES = (12, 12, 12), 5, 11


@pytest.mark.parametrize("seed", range(4))
def test_a_gpu_restores_the_same_labels_within_a_windows_memory(gpu, seed):
    random = np.random.default_rng(seed)
    shape = (*random.integers(9, 22, 2).tolist(), 1 if seed == 3 else 13)
    grid = ModelGrid.over(Geometry(shape, np.eye(4)), random.uniform(0.7, 3, 3))
    features = torch.from_numpy(ndimage.gaussian_filter(random.normal(size=(FEATURES, *grid.shape)), (0, 1, 1, 1)))
    head = Head(torch.from_numpy(random.normal(size=(CLASSES, FEATURES))).float(), torch.zeros(CLASSES, 1))
    how = [(argmax, None), (argmax, ACTIVATIONS["softmax"]), (overlapping, ACTIVATIONS["sigmoid"])][seed % 3]
    labels = set()
    for box in cut_into_cells(grid.shape, WINDOW):
        cell = Cell(box, features[(slice(None), *slices(box))].float(), head)
        expected = restore(cell, grid, WINDOW, *how)
        on_gpu = Cell(box, cell.values.to(gpu.device), head.to(gpu.device))
        with counting(gpu) as counter:
            before = counter.live_bytes
            block = restore(on_gpu, grid, WINDOW, *how)
        assert counter.peak_bytes - before <= 4 * (FEATURES + 1) * math.prod(WINDOW)
        assert block.box == expected.box
        assert block.classes.tobytes() == expected.classes.tobytes()
        labels |= set(expected.classes.flatten().tolist())
    assert len(labels) > 3
