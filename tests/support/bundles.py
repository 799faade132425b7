"""Tiny bundles, and scans that are stored in awkward ways."""

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks import bundle_configs
from benchmarks.bundle_configs import balanced_state, seeded_network, write_bundle
from tests.support.helpers import affine_for, blobs

UNET = {
    "_target_": "UNet",
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 3,
    "channels": [4, 8],
    "strides": [2],
    "num_res_units": 1,
    "norm": "batch",
}
NAMES = ("background", "liver", "spleen")


def tiny_config():
    return bundle_configs.spleen(dict(UNET), [16, 16, 16])


def tiny_bundle(folder, config=None, names=NAMES):
    return write_bundle(folder, config or tiny_config(), seeded_network(UNET).state_dict(), names)


def balanced_bundle(folder, config, scan, names=NAMES):
    return write_bundle(folder, config, balanced_state(config, scan), names)


def awkward_scans(scale=1.0, seed=0):
    """Voxels and affines: flipped, anisotropic with permuted axes, oblique, and thinner than a patch.

    At 1.5 mm, many voxels of the first lie halfway between two of the network's, where rounding errors decide.
    """
    oblique = affine_for("LAS", np.multiply(scale, (1.21, 1.31, 2.33)))
    oblique[:3, :3] = Rotation.from_rotvec([0.2, -0.1, 0.15]).as_matrix() @ oblique[:3, :3]
    grids = [
        ((42, 30, 25), affine_for("LPI", np.multiply(scale, (0.75, 0.93, 1.25)))),
        ((40, 9, 35), affine_for("PSR", np.multiply(scale, (0.83, 4.9, 0.83)))),
        ((31, 29, 19), oblique),
        ((33, 27, 6), affine_for("RAS", np.multiply(scale, (1.5, 1.37, 2.1)))),
    ]
    return [(blobs(shape, seed + number) * 2 + 21, affine) for number, (shape, affine) in enumerate(grids)]


def assert_same_mask(found, expected, values):
    """The expected mask must have all of `values` in amounts that a shifted or flipped one could not match."""
    assert found.shape == expected.shape
    assert min(np.mean(expected == value) for value in values) > 0.004
    assert np.mean(expected == np.roll(expected, 1, axis=0)) < 0.98
    assert (share := np.mean(found == expected)) >= 0.999, f"Only {share:.3%} of {found.shape} voxels are equal."
