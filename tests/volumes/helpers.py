"""Read volumes whole, and compare them with what NiBabel and ITK give."""

import nibabel as nib
import numpy as np
import SimpleITK as sitk

from lowmem.cache.store import Cache
from lowmem.volumes.files import open_volume


def read_all(path):
    volume = open_volume(path)
    depth = volume.geometry.shape[2]
    stored = np.concatenate([slab for _, _, slab in volume.read_slabs([1, depth - 1])], axis=2)
    return stored * volume.slope + volume.intercept, volume.geometry.voxel_to_world


def voxels_of(path):
    volume = open_volume(path)
    return np.stack([slab for _, _, slab in volume.read_slabs([volume.geometry.shape[2]])], -1).squeeze(-1)


def cached(path):
    """Return the (C, R, A, S) real values and their affine, by way of the cache."""
    entry = Cache().scan(path)
    box = tuple(map(range, entry.geometry.shape))
    stored = np.stack([entry.read(box, channel) for channel in range(entry.channels)])
    return stored * entry.slope + entry.intercept, entry.geometry.voxel_to_world


def assert_reads_as(path, voxels, affine):
    """Check that `path` is cached as these (I, J, K) or (I, J, K, C) voxels."""
    expected = nib.as_closest_canonical(nib.Nifti1Image(voxels.astype(float).reshape(*voxels.shape[:3], -1), affine))
    found, found_affine = cached(path)
    np.testing.assert_allclose(found, np.moveaxis(expected.get_fdata(), 3, 0), rtol=1e-6)
    np.testing.assert_allclose(found_affine, expected.affine, atol=1e-3)


def itk_image(voxels, affine):
    """Return an ITK image. A fourth axis becomes a vector at each voxel."""
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image = sitk.GetImageFromArray(np.swapaxes(voxels, 0, 2), isVector=voxels.ndim == 4)
    image.SetSpacing(spacing)
    image.SetDirection((lps[:3, :3] / spacing).ravel())
    image.SetOrigin(lps[:3, 3])
    return image
