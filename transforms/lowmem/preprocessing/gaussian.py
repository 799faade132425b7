"""Make the Gaussian kernel with which MONAI smooths scans and clicks."""

import torch


def gaussian_kernel(sigma: float) -> torch.Tensor:
    """Return the weights along one axis, for a `sigma` in voxels."""
    from monai.networks.layers import gaussian_1d  # MONAI takes seconds to import, and nnU-Net's models need none of it

    return gaussian_1d(torch.tensor(float(sigma)))
