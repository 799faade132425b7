"""Train a small model on MR scans with nnU-Net's own planner and trainer, on one core."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import scratch_folder

DATASET_ID = 4
DATASET = f"Dataset{DATASET_ID:03}_Hippocampus"
CONFIGURATION = "3d_fullres"
TRAINER = "nnUNetTrainerAdam"  # The default trainer needs thousands of steps to tell the two labels apart.
CASES = 40
_LABELS = {"background": 0, "anterior": 1, "posterior": 2}
_FEATURES = 16  # half of the planner's default, which makes a step four times cheaper
_EPOCHS, _STEPS_PER_EPOCH = 10, 25
_MIRROR_AXES = (0, 2)  # Front and back stay as they are, since they are the quickest clue to the label.


def find_scans(data: Path) -> list[Path]:
    return sorted((data / "images").glob("[!.]*.nii.gz"))


def write_raw_dataset(scans: Sequence[Path], folder: Path) -> None:
    for name in ("imagesTr", "labelsTr"):
        (folder / name).mkdir(parents=True)
    for scan in scans:
        shutil.copyfile(scan, folder / "imagesTr" / scan.name.replace(".nii.gz", "_0000.nii.gz"))
        shutil.copyfile(scan.parents[1] / "labels" / scan.name, folder / "labelsTr" / scan.name)
    dataset = {"channel_names": {"0": "MRI"}, "labels": _LABELS, "numTraining": len(scans), "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(dataset), encoding="utf-8")


def train(scans: Sequence[Path], results: Path) -> None:
    """Train fold 0 into `results`, which nnU-Net calls nnUNet_results."""
    with scratch_folder() as scratch:
        write_raw_dataset(scans, scratch / "raw" / DATASET)
        os.environ.update(
            nnUNet_raw=str(scratch / "raw"),
            nnUNet_preprocessed=str(scratch / "preprocessed"),
            nnUNet_results=str(results),
            nnUNet_n_proc_DA="1",  # the planner takes this for its number of threads
            nnUNet_compile="false",
        )
        from nnunetv2.experiment_planning import plan_and_preprocess_api as api
        from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
        from nnunetv2.run.run_training import get_trainer_from_args

        api.extract_fingerprint_dataset(DATASET_ID, num_processes=1, verbose=False)
        planner = ExperimentPlanner(DATASET_ID)
        planner.UNet_base_num_features = _FEATURES
        planner.plan_experiment()
        api.preprocess_dataset(DATASET_ID, configurations=[CONFIGURATION], num_processes=[1])

        os.environ.update(nnUNet_n_proc_DA="0")  # the trainer takes it for its number of worker processes
        torch.set_num_threads(1)
        torch.manual_seed(0)
        np.random.seed(0)
        trainer = get_trainer_from_args(DATASET, CONFIGURATION, 0, TRAINER, device=torch.device("cpu"))
        trainer.configuration_manager.configuration["batch_size"] = 2
        trainer.num_epochs, trainer.initial_lr = _EPOCHS, 0.003
        *augmentation, _ = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size = lambda: (*augmentation, _MIRROR_AXES)
        trainer.inference_allowed_mirroring_axes = _MIRROR_AXES
        trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = _STEPS_PER_EPOCH, 2
        trainer.run_training()
