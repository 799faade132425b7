"""Measure `totalsegmentator` on seeded weights in its own format, and compare it with TotalSegmentator's own code.

real: five networks of the published shape. probe: five 1×1×1 networks, which leave all costs but the networks'.
trained: the model that benchmarks.nnunet has trained, laid out as the task body_mr.
"""

import argparse
import io
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

import lowmem
from benchmarks import nnunet_training
from benchmarks.common import equal_share, make_parser, read_voxels, scratch_folder, workspace
from benchmarks.measurement import Measurement
from benchmarks.nnunet_results import REAL
from benchmarks.peers.launch import measure_program
from benchmarks.totalsegmentator_runs import at_home, results_in, totalsegmentator_mask
from benchmarks.totalsegmentator_weights import INTENSITIES, edited_checkpoint, write_probes, write_task
from lowmem import cli
from lowmem.models.importers.totalsegmentator_tasks import table
from lowmem.utils.units import GIB

MODEL, TRAINED_AS = "totalsegmentator", "body_mr"
_PEERS = ("stock", "one-process")
# Each network has three labels, which begin at these HU. Air stays background.
_BORDERS_HU = {
    **{"lung_upper_lobe_left": -900, "esophagus": -500, "colon": -200},
    **{"sacrum": -50, "vertebrae_L1": 20, "vertebrae_C1": 80},
    **{"heart": 150, "aorta": 250, "iliac_vena_right": 350},
    **{"humerus_left": 450, "hip_right": 550, "skull": 650},
    **{"rib_left_1": 750, "rib_right_1": 900, "sternum": 1100},
}


def write_real(home: Path, patch_side: int) -> None:
    """Write five networks of the published shape, whose checkpoints hold as much momentum as weights."""
    for folder in write_task(home, MODEL, features=REAL, patch=(patch_side,) * 3, intensities=INTENSITIES):
        with edited_checkpoint(folder) as content:
            tensors = {tensor.data_ptr(): tensor for tensor in content["network_weights"].values()}
            content["optimizer_state"]["state"] = [{"momentum_buffer": each.clone()} for each in tensors.values()]


def measure(program: str, home: Path, scan: Path, cap_gib: float, options: Mapping[str, Any]) -> Measurement:
    """Measure a Run in a fresh process, which writes PROGRAM.nii.gz into `home`."""
    arguments = [program, home, scan, home / f"{program}.nii.gz", json.dumps(options)]
    return measure_program([sys.executable, "-m", "benchmarks.totalsegmentator_runs", *arguments], home, cap_gib)


def measure_ours(home: Path, scan: Path, cap_gib: float, **options: Any) -> Measurement:
    return measure(MODEL, home, scan, cap_gib, {"device": "cpu", "cache_dir": tempfile.mkdtemp(dir=home), **options})


def gpu_plan(home: Path, scan: Path, setting: str) -> str:
    """Describe the plan of a Run on an imagined GPU. Whether a Train would fit as well does not matter here."""
    with at_home(home), redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as error:
        cli.main(["plan", str(scan), "--model", MODEL, "--json", "--set", setting])
    if not printed.getvalue():
        raise RuntimeError(error.getvalue())
    plan = json.loads(printed.getvalue())["run"]
    sizes = f"{plan['gpu_bytes'] / GIB:.2f} GiB on the GPU and {plan['ram_bytes'] / GIB:.2f} GiB of RAM"
    return f"{sizes}, in {plan['precision']}" + ("" if plan["fits"] else ": DOES NOT FIT")


def real(home: Path, scan: Path, args: argparse.Namespace) -> None:
    write_real(home, args.patch)
    for setting in ("device=cuda", "gpu_budget=2GiB"):
        print(f"real, planned with {setting}: {gpu_plan(home, scan, setting)}", flush=True)
    if not args.plan_only:
        print(f"real, ours on the CPU: {measure_ours(home, scan, args.cap)}", flush=True)


def probe(home: Path, scan: Path, args: argparse.Namespace) -> None:
    write_probes(home, MODEL, _BORDERS_HU, args.patch)
    plain = measure_ours(home, scan, args.cap)
    print(f"probe, ours: {plain}", flush=True)
    # We blend the probe's one feature. The published networks have more features than labels, and gain nothing by that.
    ours = measure_ours(home, scan, args.cap, blends_logits=True)
    print(f"probe, ours if it blends the logits: {ours}", flush=True)
    for peer in args.peers:
        theirs = measure("theirs", home, scan, args.cap, {"workers": peer == "stock"})
        print(f"probe, TotalSegmentator ({peer}): {theirs}", flush=True)
        if not (ours.capped or theirs.capped):
            equal, mask = equal_share(home / f"{MODEL}.nii.gz", path := home / "theirs.nii.gz"), read_voxels(path)
            print(
                f"  ours is {theirs.seconds / plain.seconds:.1f}× faster, or {theirs.seconds / ours.seconds:.1f}×; "
                f"{equal:.4%} of voxels equal; {np.mean(mask > 0):.1%} have one of {len(np.unique(mask)) - 1} labels",
                flush=True,
            )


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
    parser = make_parser("benchmarks.totalsegmentator", __doc__)
    parser.add_argument("--parts", nargs="+", choices=["real", "probe", "trained"], default=["real", "probe"])
    parser.add_argument("--patch", type=int, default=128, help="the side of the seeded networks' patch")
    parser.add_argument("--plan-only", action="store_true", help="do not run the real networks, which is slow")
    text = "run the probes in TotalSegmentator as it is, and without the processes that it starts for each network"
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS, help=text)
    parser.add_argument("--data", type=Path, help="the data that benchmarks.nnunet was given")
    parser.add_argument("--results", type=Path, help="the folder in which benchmarks.nnunet has kept its model")
    parser.add_argument("--cases", type=int, default=20, help="compare the trained model on this many scans")
    args = parser.parse_args()
    if "trained" in args.parts:
        if not (args.data and args.results):
            parser.error("the part 'trained' needs --data and --results")
        with scratch_folder(args.work_dir) as home:
            trained(home, args)
    if on_one_scan := [part for part in (probe, real) if part.__name__ in args.parts]:
        with workspace(args) as (folder, scan):
            for part in on_one_scan:
                with scratch_folder(folder) as home:
                    part(home, scan, args)


if __name__ == "__main__":
    main()
