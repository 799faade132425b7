"""Run KonfAI through its Python interface. That offers no Gaussian weights, so it blends in its default way.

It scales intensities to the range from -1 to 1, as the stock app does, but does not smooth them.
"""

import os
from pathlib import Path

import konfai
import torch
from konfai.data.transform import Argmax, Normalize, Resample, TensorCast

from benchmarks.peers.job import Job, serve


def run(job: Job, network: torch.nn.Module) -> None:
    Path("scans/scan").mkdir(parents=True)
    os.link(job.scan, "scans/scan/CT.nii.gz")
    steps = [TensorCast("float32", inverse=False), Resample(spacing=[job.spacing_mm] * 3), Normalize(inverse=False)]
    konfai.predict_model(
        network,
        "./scans:nii.gz",
        inputs="CT",
        patch=[job.patch_side] * 3,
        overlap=job.patch_side - int(job.patch_side * (1 - job.overlap)),
        transforms={"CT": steps},
        final_transforms=[Argmax(), TensorCast("uint8")],
        output="./masks:nii.gz",
        quiet=True,
    )
    next(Path().rglob("PRED.nii.gz")).rename(job.mask)


if __name__ == "__main__":
    serve(run)
