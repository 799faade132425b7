"""Train through our server on a folder of labelled scans, then Run on some that it never saw: Dice per label."""

import argparse
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import nibabel as nib
import numpy as np

import lowmem
from benchmarks import apps
from benchmarks.train import train


def voxels(path: str | Path) -> np.ndarray:
    return np.rint(nib.as_closest_canonical(nib.Nifti1Image.from_filename(path)).get_fdata())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="NIfTI scans and labels, in a layout that `lowmem train` takes")
    parser.add_argument("model", type=Path, help="a model file")
    parser.add_argument("--unseen", type=int, default=40, help="cases whose labels the server does not get")
    args = parser.parse_args()

    cases = lowmem.find_cases(args.data)
    if not 0 < args.unseen < len(cases):
        parser.error(f"--unseen must be from 1 to {len(cases) - 1}")
    random.Random(0).shuffle(cases)
    unseen, labelled = cases[: args.unseen], cases[args.unseen :]
    with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-") as folder:
        studies = Path(folder) / "studies"
        (studies / "labels" / "final").mkdir(parents=True)
        for case in cases:
            shutil.copyfile(case.scan, studies / case.scan.name)
        for case in labelled:
            shutil.copyfile(case.label, studies / "labels" / "final" / case.label.name)

        with apps.ours(shutil.copyfile(args.model, Path(folder) / "model.yaml"), studies) as server:
            print(f"Train on {len(labelled)} cases: {apps.measure(server, np.inf, partial(train, {}))}")
            stats = server.client.info()["train_stats"][apps.MODEL]
            print(f"  {stats['epoch']} epochs; {stats['val_cases']} held out, Dice {stats.get('best_metric')}")
            dice: dict[str, list[float]] = {}
            for case in unseen:
                path, reply = server.client.infer(apps.MODEL, case.name, {"restore_label_idx": True})
                mask, truth = voxels(path), voxels(case.label)
                for name, value in reply["label_names"].items():
                    found, true = mask == value, truth == value
                    if true.any():
                        dice.setdefault(name, []).append(2 * (found & true).sum() / (found.sum() + true.sum()))
    per_label = ", ".join(f"{name} {fmean(values):.3f}" for name, values in dice.items())
    print(f"Run on {len(unseen)} unseen cases: Dice {fmean(map(fmean, dice.values())):.3f} ({per_label})")


if __name__ == "__main__":
    main()
