"""The largest components that are found slab by slab are those of the whole mask."""

import numpy as np
import pytest
from scipy import ndimage

from lowmem.postprocessing import components


@pytest.mark.parametrize("seed", range(40))
def test_streamed_components_are_the_largest_of_the_whole_mask(tmp_path, seed, monkeypatch):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 24, 3)
    monkeypatch.setattr(components, "_VOXELS_AT_ONCE", int(random.integers(1, 2000)))
    mask = (random.choice([1, 2, 255], shape) * (random.random(shape) < random.choice([0, 0.1, 0.3, 1]))).astype("u1")
    mask[..., random.random(shape[2]) < 0.1] = 0
    parts = np.split(mask, np.unique(random.integers(1, shape[2] + 1, 4))[:-1], axis=2)
    kept = np.concatenate(list(components.largest_components(parts, tmp_path)), axis=2)
    assert ((kept == mask) | (kept == 0)).all()
    for value in (1, 2, 255):
        numbers, count = ndimage.label(mask == value, np.ones((3, 3, 3)))
        assert len(np.unique(numbers[kept == value])) == min(count, 1)
        assert np.sum(kept == value) == np.bincount(numbers.ravel())[1:].max(initial=0)
