"""Each mode of Run gives the mask that each release gave, voxel for voxel. `speed=fast` has other weights now."""

import numpy as np
import pytest

from tests.compatibility import RELEASES, examples


@pytest.mark.slow
@pytest.mark.parametrize("mode", examples.MODES)
def test_the_mask_equals_that_of_each_release(mode, tmp_path):
    mask, compared = examples.mask_of(mode, tmp_path), 0
    assert 100 < np.count_nonzero(mask) < mask.size / 2
    for release in RELEASES:
        with np.load(release / "masks.npz") as masks:
            if mode in masks:
                assert (mask.shape, mask.dtype) == (masks[mode].shape, masks[mode].dtype), release.name
                assert np.count_nonzero(mask != masks[mode]) <= (mode == "fast"), release.name
                compared += 1
    assert compared, "No release has recorded this mode."
