"""Time nnU-Net's patch loader on one core, with its own augmentation except mirroring and deep supervision."""

import math
import time

import numpy as np
import torch
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.peers.job import Job, serve
from benchmarks.peers.nnunet_plans import plans_for

_PATCHES = 100


def patches_per_second(job: Job, _: torch.nn.Module) -> float:
    plans, configuration, dataset_json = plans_for(job)
    configuration.configuration["resampling_fn_seg_kwargs"] |= {"memefficient_seg_resampling": True}
    configuration.preprocessor_class(False).run_case_save(
        "scan", [job.scan], job.label, plans, configuration, dataset_json
    )
    torch.set_num_threads(1)
    np.random.seed(0)
    size, angles = (job.patch_side,) * 3, (-math.radians(15), math.radians(15))  # we rotate as far
    loader = nnUNetDataLoader(
        nnUNetDatasetBlosc2(".", ["scan"]),
        1,
        get_patch_size(size, angles, angles, angles, (0.85, 1.25)),
        size,
        plans.get_label_manager(dataset_json),
        0.33,
        probabilistic_oversampling=True,
        transforms=nnUNetTrainer.get_training_transforms(size, angles, None, (), False),
    )
    next(loader)
    start = time.perf_counter()
    for _number in range(_PATCHES):
        next(loader)
    return _PATCHES / (time.perf_counter() - start)


if __name__ == "__main__":
    serve(patches_per_second)
