"""Compare an imported nnU-Net model with nnUNetv2_predict, and measure the memory of its folds and of fine-tuning."""

import argparse
import importlib
import logging
import os
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lowmem
from benchmarks import gpu, nnunet_training
from benchmarks.accuracy import dice_score
from benchmarks.common import equal_share, label_path, load_nifti, read_voxels, scratch_folder
from benchmarks.measurement import measure_python
from benchmarks.nnunet_results import REAL, write_results
from lowmem.data.cases import Case
from lowmem.devices.gpu import find_gpu
from lowmem.memory.estimate import profile_of
from lowmem.utils.units import GIB
from sample_data.phantom import ORGANS, write_phantom

_LABELS = (1, 2)
_SPACING_MM = (1.5, 1.5, 1.5)
_STRUCTURES = [*(organ.name for organ in ORGANS), *(f"structure_{number}" for number in range(24 - len(ORGANS)))]


def forms_of(scan: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name, the (I, J, K) voxels and the affine of each awkward form of a scan."""
    affine, voxels = load_nifti(scan).affine, read_voxels(scan).astype(np.float32)

    def zoomed(*factors: float) -> tuple[np.ndarray, np.ndarray]:
        return ndimage.zoom(voxels, factors, order=1), affine @ np.diag([*np.reciprocal(factors), 1])

    turn, (finer, finer_affine) = np.eye(4), zoomed(1.2, 0.9, 1.1)
    turn[:3, :3] = Rotation.from_rotvec([0.3, -0.2, 0.25]).as_matrix()
    yield "as it is", voxels, affine
    yield "oblique", finer, turn @ finer_affine
    yield "anisotropic", *zoomed(1.4, 1.4, 0.35)
    yield "zero-bordered", np.pad(finer, [(9, 2), (0, 11), (5, 7)]), finer_affine
    yield "transposed", finer.transpose(2, 1, 0), finer_affine[:, [2, 1, 0, 3]]
    yield "smaller than a patch", finer[6:-6, 5:-5, 5:-5], finer_affine
    yield "several patches", np.tile(finer, (2, 1, 2)), finer_affine


def nnunet_predict(results: Path, scans: Path, masks: Path) -> None:
    """Run the command with its defaults, but for the one fold that there is, and without worker processes."""
    command: list[object] = [Path(sysconfig.get_path("scripts"), "nnUNetv2_predict"), "-i", scans, "-o", masks]
    command += ["-d", nnunet_training.DATASET, "-c", nnunet_training.CONFIGURATION, "-f", "0", "-device", "cpu"]
    command += ["-tr", nnunet_training.TRAINER, "-npp", "0", "-nps", "0"]
    environment = os.environ | {"nnUNet_results": str(results)}
    subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, check=True)


def agreement(unseen: Sequence[Path], results: Path, folder: Path) -> None:
    """Print, for each form, the worst agreement of any case."""
    by_form: dict[str, list[str]] = {}
    (scans := folder / "scans").mkdir()
    for case, scan in enumerate(unseen):
        for number, (form, voxels, affine) in enumerate(forms_of(scan)):
            by_form.setdefault(form, []).append(name := f"case{case}form{number}")
            nib.save(nib.Nifti1Image(voxels, affine), scans / f"{name}_0000.nii.gz")
    nnunet_predict(results, scans, folder / "theirs")
    model = lowmem.load_model(results / nnunet_training.DATASET, {"device": "cpu", "cache_dir": folder}, folder)
    print(f"The worst of {len(unseen)} unseen cases, against nnUNetv2_predict with mirroring:")
    for form, names in by_form.items():
        pairs = [(folder / f"{name}.nii.gz", folder / "theirs" / f"{name}.nii.gz") for name in names]
        for name, (ours, _) in zip(names, pairs, strict=True):
            lowmem.segment(scans / f"{name}_0000.nii.gz", model, ours)
        worst = ", ".join(f"{min(scores):.4f}" for scores in dice_by_label(pairs))
        fewest = min(np.sum(read_voxels(theirs) == label) for _, theirs in pairs for label in _LABELS)
        equal = min(equal_share(*pair) for pair in pairs)
        print(f"  {form:<22}{equal:.4%} of voxels; Dice {worst}; the smallest label has {fewest} voxels", flush=True)
    masks = [folder / f"{name}.nii.gz" for name in by_form["as it is"]]
    pairs = [(mask, scan.parents[1] / "labels" / scan.name) for mask, scan in zip(masks, unseen, strict=True)]
    print(f"Our mean Dice against the data set's labels: {', '.join(f'{fmean(s):.3f}' for s in dice_by_label(pairs))}")


def dice_by_label(pairs: Sequence[tuple[Path, Path]]) -> list[list[float]]:
    """Return each label's Dice in each pair of masks. It is 1 where neither has the label."""
    masks = [(read_voxels(first), read_voxels(second)) for first, second in pairs]
    return [
        [dice_score(a == label, b == label) if label in a or label in b else 1.0 for a, b in masks] for label in _LABELS
    ]


def real_shape(folder: Path, side: int, folds: int) -> tuple[Path, Path]:
    """Write a model of TotalSegmentator's shape, and a labelled phantom that is one patch large."""
    write_phantom(scan := folder / "phantom" / "scan.nii.gz", label_path(scan), 0, (side,) * 3, _SPACING_MM)
    return write_results(
        folder, labels=_STRUCTURES, features=REAL, patch=(side,) * 3, spacing=_SPACING_MM, folds=range(folds)
    ), scan


def folds_memory(folder: Path, side: int) -> None:
    model, scan = real_shape(folder, side, 5)
    weights = profile_of(lowmem.load_model(model, app_dir=folder).run_settings()).weight_bytes / GIB
    print(f"The whole process's peak, with patches of {side}³ and {weights:.2f} GiB of weights in each fold:")
    runs = {"one fold": "folds=0 mirroring=false", "five folds, mirrored": "mirroring=true"}
    for name, stated in runs.items():
        flags = [
            word for setting in (*stated.split(), "device=cpu", f"cache_dir={folder}") for word in ("--set", setting)
        ]
        mask = folder / f"{name}.nii"
        gib, seconds = measure_python("-m", "lowmem", "segment", scan, "--model", model, "-o", mask, *flags)
        print(f"  {name:<22}{gib:.2f} GiB, {seconds:.0f} s", flush=True)


def fine_tuning(folder: Path, side: int) -> None:
    model, scan = real_shape(folder, side, 1)
    stated = {"device": "cuda", "precision": "fp32", "gpu_budget": "4GiB", "cache_dir": folder, "mirroring": False}
    stated |= {"max_epochs": 1, "steps_per_epoch": 1}
    with importlib.import_module("benchmarks.simulated").plugged_in():
        loaded, cases = lowmem.load_model(model, stated, folder), [Case("scan", scan, label_path(scan))]
        simulated: Any = find_gpu("cuda")
        cost = gpu.measure(lambda: lowmem.train(loaded, cases).memory, simulated, is_real=False)
    print(f"Fine-tuning at {side}³ within 4 GiB of a simulated GPU: {cost}")


def main() -> None:
    jobs = ("agreement", "folds", "fine-tuning")
    parser = argparse.ArgumentParser("python -m benchmarks.nnunet", description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", help="the Decathlon's hippocampus, as images/NAME and labels/NAME"
    )
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--results", type=Path, help="take the trained model from this folder, or keep it there")
    parser.add_argument("--unseen", type=int, default=3, help="compare on this many of the last cases")
    parser.add_argument("--patch", type=int, default=128, help="the side of the patch, for the memory")
    args = parser.parse_args()
    if "agreement" in args.jobs and not (args.data and nnunet_training.find_scans(args.data)):
        parser.error("the agreement needs a folder with images/NAME.nii.gz and labels/NAME.nii.gz")
    logging.getLogger("lowmem").setLevel(logging.ERROR)

    # The simulated GPU must be registered before the first backward pass, which nnU-Net's training would make.
    for job, work in {"fine-tuning": fine_tuning, "folds": folds_memory}.items():
        if job in args.jobs:
            with scratch_folder() as folder:
                work(folder, args.patch)
    if "agreement" in args.jobs:
        with scratch_folder() as folder:
            scans, results = nnunet_training.find_scans(args.data), (args.results or folder / "results").resolve()
            if not (results / nnunet_training.DATASET).is_dir():
                nnunet_training.train(scans[: -args.unseen][: nnunet_training.CASES], results)
            agreement(scans[-args.unseen :], results, folder)


if __name__ == "__main__":
    main()
