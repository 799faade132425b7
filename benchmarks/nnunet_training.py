"""Train a small model on MR scans with nnU-Net's own planner and trainer, on one core."""

import argparse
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
_LABELS = {"background": 0, "anterior": 1, "posterior": 2}
_FEATURES = 16  # half of the planner's default, which makes a step four times cheaper
_STEPS_PER_EPOCH = 25


def results_folder(results: Path) -> Path:
    return results / DATASET / f"nnUNetTrainer__nnUNetPlans__{CONFIGURATION}"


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


def train(scans: Sequence[Path], results: Path, epochs: int) -> None:
    """Train fold 0 into `results_folder(results)`."""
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
        trainer = get_trainer_from_args(DATASET, CONFIGURATION, 0, device=torch.device("cpu"))
        trainer.configuration_manager.configuration["batch_size"] = 2
        trainer.num_epochs = epochs
        trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = _STEPS_PER_EPOCH, 2
        trainer.run_training()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.nnunet_training", description=__doc__)
    parser.add_argument("data", type=Path, help="the Decathlon's hippocampus, as images/NAME and labels/NAME")
    parser.add_argument("results", type=Path, help="the folder that nnU-Net calls nnUNet_results")
    parser.add_argument("--cases", type=int, default=40, help="train on this many of the first cases")
    parser.add_argument("--epochs", type=int, default=24, help=f"the number of epochs of {_STEPS_PER_EPOCH} steps")
    args = parser.parse_args()
    train(find_scans(args.data)[: args.cases], args.results.resolve(), args.epochs)


if __name__ == "__main__":
    main()
