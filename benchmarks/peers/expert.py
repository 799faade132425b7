"""Run MONAI as an expert would for little memory: with `buffer_steps`, and the argmax before resampling."""

from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer

from benchmarks.peers.job import Job, serve


@torch.inference_mode()
def run(job: Job, network: torch.nn.Module) -> None:
    spacing = transforms.Spacing((job.spacing_mm,) * 3, dtype=np.float32)
    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Orientation("RAS", labels=None),
        spacing,
        transforms.NormalizeIntensity(nonzero=True),
        transforms.GaussianSmooth(0.4),
        transforms.ScaleIntensity(-1, 1),
    ]
    image: Any = transforms.Compose(steps)(job.scan)
    inferer = SlidingWindowInferer(
        (job.patch_side,) * 3, 1, job.overlap, "gaussian", padding_mode="replicate", buffer_steps=1, buffer_dim=-1
    )
    logits: Any = inferer(image.as_tensor()[None], network)
    classes = logits[0].max(dim=0, keepdim=True).indices.byte()  # on a CPU this is faster than `argmax`
    del logits
    scan = nib.Nifti1Image.from_filename(job.scan)
    back = transforms.SpatialResample("nearest", dtype=np.float32)  # resampling labels makes borders coarser
    mask = back(MetaTensor(classes, image.affine), torch.tensor(scan.affine), scan.shape)
    nib.save(nib.Nifti1Image(mask[0].byte().numpy(), scan.affine), job.mask)


if __name__ == "__main__":
    serve(run)
