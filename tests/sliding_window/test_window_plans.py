"""Window plans cover their region, and their cells hold what MONAI's sliding window gives."""

from functools import partial

import numpy as np
import pytest
import torch
from monai.data.utils import compute_importance_map
from monai.inferers import sliding_window_inference

from lowmem.memory.spill import SpillBuffer
from lowmem.sliding_window.blending import BlendedWindows
from lowmem.sliding_window.reader import SlidingReader
from lowmem.sliding_window.tiling import TiledWindows
from lowmem.sliding_window.window_plans import starts_around
from lowmem.volumes.geometry import slices


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_cells_hold_monais_blended_logits(tmp_path, seed):
    random = np.random.default_rng(seed)
    window, overlap = tuple(random.integers(3, 10, 3).tolist()), random.choice([0, 0.25, 0.4, 0.5, 0.8])
    shape = tuple(random.integers(np.array(window), 18).tolist())
    image, pattern = (
        torch.from_numpy(random.normal(size=shape)).float(),
        torch.from_numpy(random.normal(size=(3, *window))),
    )

    def network(voxels):  # depends on the place in the window, so that the weights matter
        return voxels * pattern.float()

    expected = sliding_window_inference(image[None, None], window, 1, network, overlap, "gaussian")[0]
    plan, covered = (
        BlendedWindows.over(shape, window, overlap, partial(compute_importance_map, mode="gaussian")),
        torch.zeros(shape, dtype=torch.bool),
    )
    with SpillBuffer(int(random.choice([0, 5000, 2**30])), tmp_path) as spill:
        blender = plan.aggregator(torch.device("cpu"), spill)
        for index in plan:
            cell = blender.add(index, network(image[slices(plan.box(index))]))
            torch.testing.assert_close(cell.values, expected[(slice(None), *slices(cell.box))], atol=1e-4, rtol=1e-4)
            covered[slices(cell.box)] = True
            blender.finish(index)
    assert covered.all()


@pytest.mark.parametrize("seed", range(20))
def test_windows_around_a_region_cover_it_and_keep_to_the_grid(seed):
    random = np.random.default_rng(seed)
    shape, window = random.integers(1, 60, 3), random.integers(4, 20, 3)
    starts = random.integers(0, shape)
    region = tuple(map(range, starts, random.integers(starts + 1, shape + 1)))
    for span, length, size in zip(region, shape, window, strict=True):
        own = starts_around(span, length, size, 0.125)
        covered = {place for start in own for place in range(start, start + size)}
        assert own == sorted(set(own))
        assert set(span) <= covered
        assert covered <= set(range(length)) or len(covered) == size


def test_the_cells_of_a_tiling_lie_in_their_windows_and_cover_the_grid():
    random = np.random.default_rng(0)
    for _ in range(300):
        length, window = int(random.integers(1, 90)), int(random.integers(2, 30))
        plan = TiledWindows.over((length, 1, 1), (window, 2, 2), random.choice([0, 0.1, 0.4, 0.9]))
        cells = [plan.cell_box(index)[0] for index in plan]
        assert all(set(plan.cell_box(index)[0]) <= set(plan.box(index)[0]) for index in plan)
        assert [cell[0] for cell in cells] + [length - 1] == [0] + [cell[-1] for cell in cells]


@pytest.mark.parametrize("seed", range(10))
def test_sliding_gives_each_window_and_reads_each_row_of_windows_once(seed):
    random = np.random.default_rng(seed)
    shape, window = tuple(random.integers(9, 24, 3).tolist()), tuple(random.integers(3, 9, 3).tolist())
    image, read = torch.from_numpy(random.random((2, *shape))), []
    plan = BlendedWindows.over(shape, window, random.uniform(0.1, 0.7))

    def part(box):
        read.append(image[(slice(None), *slices(box))])
        return read[-1]

    reader = SlidingReader(part)
    for box in map(plan.box, plan):
        assert torch.equal(reader.read(box), image[(slice(None), *slices(box))])
    slowest, middle, fastest = plan.axes
    across = shape[middle] if len(plan.starts[fastest]) <= 4 else len(plan.starts[middle]) * window[middle]
    assert (
        sum(each[0].numel() for each in read) <= len(plan.starts[slowest]) * window[slowest] * across * shape[fastest]
    )
