"""Compare our masks with TotalSegmentator's, for the model that benchmarks.nnunet has trained, laid out as a task."""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

import lowmem
from benchmarks import nnunet_training
from benchmarks.common import read_voxels, scratch_folder
from benchmarks.totalsegmentator_runs import at_home, results_in, totalsegmentator_mask
from lowmem.models.importers.totalsegmentator_tasks import table

MODEL, TRAINED_AS = "totalsegmentator", "body_mr"


def trained(home: Path, args: argparse.Namespace) -> None:
    """Compare the masks of the last cases of the data set, which the model has not been trained on."""
    task = table().tasks[name := f"{MODEL}_{TRAINED_AS}"]
    folder = results_in(home) / task.networks[0].folder / task.results_folder
    (source,) = (args.results / nnunet_training.DATASET).glob(f"{nnunet_training.TRAINER}__*")
    shutil.copytree(source, folder)
    shares, dices = [], defaultdict(list)
    for scan in nnunet_training.find_scans(args.data)[-args.cases :]:
        with at_home(home):
            model = lowmem.load_model(name, {"device": "cpu", "cache_dir": home / "cache"}, home)
            ours = read_voxels(lowmem.segment(scan, model, home / scan.name).path)
        theirs = totalsegmentator_mask(home, scan, task=TRAINED_AS)
        shares.append(np.mean(ours == theirs))
        for value in np.union1d(ours, theirs)[1:]:
            one, other = ours == value, theirs == value
            dices[value].append(2 * np.sum(one & other) / (one.sum() + other.sum()))
    print(f"trained: {min(shares):.4%} of voxels are equal in the worst of {len(shares)} scans", flush=True)
    for value, each in dices.items():
        print(f"  label {value}: Dice {min(each):.5f} in the worst of the {len(each)} scans that have it", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.totalsegmentator", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the data that benchmarks.nnunet was given")
    parser.add_argument("--results", type=Path, required=True, help="the folder in which it has kept its model")
    parser.add_argument("--cases", type=int, default=20, help="compare on this many scans")
    args = parser.parse_args()
    with scratch_folder() as home:
        trained(home, args)


if __name__ == "__main__":
    main()
