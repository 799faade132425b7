"""However a blender lays out, splits and keeps its sums, its cells hold the weighted mean of all windows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lowmem.memory.spill import SpillBuffer
from lowmem.sliding_window import blending
from lowmem.sliding_window.blending import BlendedWindows, nnunet_gaussian
from lowmem.sliding_window.window_plans import spread_starts
from lowmem.volumes.geometry import slices, whole

LAYOUTS = [
    lambda logits: logits.clone(),
    lambda logits: logits.movedim(0, -1).contiguous().movedim(-1, 0),
    lambda logits: logits if logits.stride(1) == 0 else logits.clone(),
]


@pytest.mark.parametrize("seed", range(40))
def test_cells_hold_the_weighted_mean(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(blending, "_WHOLE_BYTES", 10**9 * (seed % 3 == 0))
    monkeypatch.setattr(blending, "_SLAB_BYTES", int(random.integers(1500)))
    window, overlap = tuple(random.integers(2, 9, 3).tolist()), random.choice([0, 0.2, 0.5, 0.7])
    shape = tuple(random.integers(np.array(window), np.array(window) * 2 + 1).tolist())
    plan = replace(BlendedWindows.over(shape, window, overlap, nnunet_gaussian, spread_starts), shares_planes=seed < 20)

    logits, sums, weights = {}, torch.zeros((3, *shape), dtype=torch.float64), torch.zeros(shape)
    for index in plan:
        size = (1, 1, 1) if random.random() < 0.2 else window  # A skipped window has one value for each class.
        logits[plan.box(index)] = output = torch.from_numpy(random.normal(size=(3, *size))).float().expand(3, *window)
        sums[(slice(None), *slices(plan.box(index)))] += output * nnunet_gaussian(window)
        weights[slices(plan.box(index))] += nnunet_gaussian(window)
    expected, covered = (sums / weights).float(), torch.zeros(shape, dtype=torch.int32)

    starts = random.integers(0, shape)
    region = tuple(map(range, starts, random.integers(starts + 1, np.add(shape, 1)))) if seed % 2 else whole(shape)
    plan = plan.within(region)
    with SpillBuffer(int(random.choice([0, 3000, 2**24])), tmp_path) as spill:
        for index in plan:
            for _ in range(random.integers(1, 3)):  # A fallback adds a window again, with a new blender and layout.
                blender = plan.aggregator(torch.device("cpu"), spill)
                cell = blender.add(index, random.choice(LAYOUTS)(logits[plan.box(index)]))
            torch.testing.assert_close(cell.values, expected[(slice(None), *slices(cell.box))])
            covered[slices(cell.box)] += 1
            blender.finish(index)
        assert not spill._slots
    assert covered[slices(region)].all()
    assert plan.shares_planes or covered.sum() == covered[slices(region)].numel()
