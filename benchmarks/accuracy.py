"""Train through a server from the labels alone, then Run on cases whose labels it never had: Dice per label."""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import nibabel as nib
import numpy as np
import yaml
from scipy import ndimage

import lowmem
from benchmarks import apps
from benchmarks.models import NETWORKS
from benchmarks.server import Server
from benchmarks.train import train
from lowmem.data.cases import Case
from lowmem.utils.units import size_text

_POLL_SECONDS = 5  # as Slicer
_CLICKS = (0, 1, 3, 5)


def decathlon_labels(folder: Path) -> dict[str, int]:
    described = json.loads((folder / "dataset.json").read_bytes())["labels"]
    return {name: int(value) for value, name in described.items() if int(value)}


def voxels(path: str | Path) -> np.ndarray:
    return np.rint(nib.as_closest_canonical(nib.Nifti1Image.from_filename(path)).get_fdata(dtype=np.float32))


def dice_on(unseen: Sequence[Case], labels: dict[str, int], server: Server, **options: str) -> str:
    """From the masks that the server sends, with none of the product's own scoring."""
    dice: dict[str, list[float]] = {}
    seconds = []
    for case in unseen:
        start = time.monotonic()
        path, _ = server.client.infer(apps.MODEL, case.name, {"result_extension": ".nii.gz"} | options)
        seconds.append(time.monotonic() - start)
        mask, truth = voxels(path), voxels(case.label)
        for number, (name, value) in enumerate(labels.items(), start=1):
            found, true = mask == number, truth == value
            if true.any():
                dice.setdefault(name, []).append(2 * (found & true).sum() / (found.sum() + true.sum()))
    per_label = ", ".join(f"{name} {fmean(values):.3f}" for name, values in dice.items())
    mean = fmean(map(fmean, dice.values()))
    return f"  {len(unseen)} unseen cases: Dice {mean:.4f} ({per_label}), {fmean(seconds):.2f} s a Run"


def clicked_dice_on(unseen: Sequence[Case], labels: dict[str, int], server: Server) -> str:
    """Each click goes to the voxel that lies deepest in what the last mask has wrong."""
    names, dice = ["background", *labels], np.zeros((len(unseen), max(_CLICKS) + 1))
    for row, case in zip(dice, unseen, strict=True):
        values = np.rint(nib.Nifti1Image.from_filename(case.label).get_fdata())
        truth = sum((values == value) * number for number, value in enumerate(labels.values(), start=1))
        clicks: dict[str, list[list[int]]] = {name: [] for name in names}
        for count in range(len(row)):
            path, _ = server.client.infer(apps.MODEL, case.name, {"result_extension": ".nii.gz"} | clicks)
            mask = np.asanyarray(nib.Nifti1Image.from_filename(path).dataobj)
            pairs = [(mask == number, truth == number) for number in np.unique(truth)[1:]]
            row[count] = fmean(2 * (found & true).sum() / (found.sum() + true.sum()) for found, true in pairs)
            # Of equally deep ones, that with the most errors around it.
            depth = (
                ndimage.distance_transform_edt(mask != truth) + ndimage.gaussian_filter(1.0 * (mask != truth), 2) / 4
            )
            voxel = np.unravel_index(depth.argmax(), depth.shape)
            clicks[names[np.asarray(truth)[voxel]]].append(list(map(int, voxel)))
    means = ", ".join(f"{count}: {dice[:, count].mean():.4f}" for count in _CLICKS)
    return f"  Dice by clicks, {means}; {np.sum(dice[:, -1] > dice[:, 0])} of {len(dice)} cases gain"


def train_ours(server: Server, keep: Path | None) -> None:
    """As Slicer does: every option of the table goes back."""
    table = server.client.info()["trainers"][apps.MODEL]["config"]
    options = {name: value[0] if isinstance(value, list) else value for name, value in table.items()}
    train(options, server, _POLL_SECONDS)  # without the memory sampler, whose third of a core the network would miss
    stats = server.client.info()["train_stats"][apps.MODEL]
    print(f"Ours: {stats['total_time']}, {size_text(stats['memory']['measured']['ram_bytes'])} above the idle trainer")
    print(
        *(f"  {name}: {stats['settings'][name]}" for name in stats["automatic"] if name in stats["settings"]), sep="\n"
    )
    print(f"  {stats['epoch']} epochs, {stats['data_wait_share']:.1%} waiting for data")
    print(f"  {stats['val_cases']} held out: Dice {stats.get('best_metric')}", flush=True)
    if keep:
        shutil.copytree(server.log.parent / "model", keep, dirs_exist_ok=True)


def train_stock(server: Server, minutes: float) -> bool:
    """It has no time limit, so it is stopped. Return whether it has published anything by then."""
    server.client.train_start(apps.MODEL, {"max_epochs": 10**6, "multi_gpu": False, "tracking": "None"})
    with suppress(TimeoutError):
        raise RuntimeError(
            f"The stock trainer has ended early: {server.wait_for_training(60 * minutes, _POLL_SECONDS)}"
        )
    server.client.train_stop()
    stats = server.client.info()["train_stats"].get(apps.MODEL, {})
    print(f"  {stats.get('epoch', 0)} epochs, its own Dice {stats.get('best_metric')}", flush=True)
    return (server.log.parent / "model" / f"{apps.MODEL}.pt").is_file()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="a Decathlon folder, or NIfTI files in any layout of `lowmem train`")
    parser.add_argument("model", type=Path, nargs="?", help="a model file, instead of the labels alone")
    parser.add_argument("--labels", help="as the setting; default: those of the folder's dataset.json")
    parser.add_argument("--minutes", type=float, help="max_minutes")
    parser.add_argument("--unseen", type=int, default=40, help="cases whose labels the server does not get")
    parser.add_argument("--labelled", type=int, help="cases whose labels it gets; default: all the others")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a further setting of ours")
    parser.add_argument("--fast", action="store_true", help="then Run with each `speed`, from a warm cache")
    parser.add_argument("--clicks", action="store_true", help="train with clicks=labels, and score simulated clicks")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for a copy of the weights and the report")
    parser.add_argument(
        "--stock",
        nargs=3,
        action="append",
        default=[],
        metavar=("NETWORK", "SPACING", "WINDOW"),
        help="also train the stock app for --minutes; it comes as `stock 1.5 96`, and `small` is a narrow network",
    )
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if not (args.model or args.labels or (args.data / "dataset.json").is_file()):
        parser.error(f"{args.data} has no dataset.json. Give --labels.")
    if args.stock and not args.minutes:
        parser.error("--stock needs --minutes")
    cases = lowmem.find_cases(args.data)
    if not 0 < args.unseen < len(cases):
        parser.error(f"--unseen must be from 1 to {len(cases) - 1}")
    random.Random(0).shuffle(cases)
    unseen, labelled = cases[: args.unseen], cases[args.unseen :][: args.labelled]

    content: dict[str, Any] = yaml.safe_load(args.model.read_bytes()) if args.model else {}
    content["labels"] = args.labels or content.get("labels") or decathlon_labels(args.data)
    content |= dict(setting.split("=", 1) for setting in args.set) | (
        {"max_minutes": args.minutes} if args.minutes else {}
    )
    content |= {"clicks": "labels"} if args.clicks else {}
    with tempfile.TemporaryDirectory(prefix="lowmem-benchmark-") as name:
        studies, file = Path(name) / "studies", Path(name) / "model.yaml"
        (studies / "labels" / "final").mkdir(parents=True)
        for case in (*unseen, *labelled):
            shutil.copyfile(case.scan, studies / case.scan.name)
        for case in labelled:
            shutil.copyfile(case.label, studies / "labels" / "final" / case.label.name)
        file.write_text(yaml.safe_dump(content, sort_keys=False))
        labels = lowmem.load_model(file, app_dir=name).configured.labels

        print(f"{len(labelled)} labelled cases", flush=True)
        with apps.ours(file, studies) as server:
            train_ours(server, args.keep)
            print(dice_on(unseen, labels, server), flush=True)
            if args.clicks:
                print(clicked_dice_on(unseen, labels, server), flush=True)
            for speed in ("normal", "fast") if args.fast else ():
                print(f"speed={speed}:\n{dice_on(unseen, labels, server, speed=speed)}", flush=True)
        for network, spacing, window in args.stock:
            print(f"Stock, with the {network} network at {spacing} mm and a window of {window}:")
            spec = NETWORKS[network] | {"spatial_dims": 3, "in_channels": 1, "out_channels": len(labels) + 1}
            file.write_text(yaml.safe_dump({"labels": list(labels), "spacing": float(spacing), "network": spec}))
            with apps.stock(file, studies, window=int(window)) as server:
                print(
                    dice_on(unseen, labels, server) if train_stock(server, args.minutes) else "  no weights yet",
                    flush=True,
                )


if __name__ == "__main__":
    main()
