"""Measure the memory of Train in our app and in the stock one, against the number of scans.

Both start with a cold cache, train the same network on one 96³ patch a step, and validate once at the end.
The request names no `dataset`, so the stock app keeps no scans in RAM, which is its leanest set-up.
"""

import math
import shutil
from functools import partial

from monai.data import partition_dataset

from benchmarks import apps
from benchmarks.common import make_parser, make_studies, workspace
from benchmarks.measurement import measure_server
from benchmarks.models import NETWORKS, write_model

# This is appended to the stock trainer, which would otherwise validate after every epoch.
_VALIDATE_ONCE = """
import functools
Segmentation.__init__ = functools.partialmethod(Segmentation.__init__, val_interval={epochs})
"""


def stock_schedule(steps: int, scans: int, val_split: float) -> tuple[int, int]:
    """Return the fewest epochs that give the stock app `steps`, and its steps an epoch: one for each training scan."""
    steps_per_epoch = len(partition_dataset(range(scans), ratios=[1 - val_split, val_split])[0])
    return math.ceil(steps / steps_per_epoch), steps_per_epoch


def main() -> None:
    parser = make_parser("benchmarks.train", __doc__, spacing_mm=1.5)
    parser.add_argument("--network", choices=NETWORKS, default="small")
    parser.add_argument("--scans", type=int, nargs="*", default=[3, 100], help="numbers of scans for our app")
    parser.add_argument("--stock-scans", type=int, nargs="*", default=[3, 100], help="the same for the stock app")
    parser.add_argument("--steps", type=int, default=30, help="the stock app rounds them up to whole epochs")
    parser.add_argument("--val-split", type=float, default=0.2)
    args = parser.parse_args()

    our_schedule = {"max_epochs": 1, "steps_per_epoch": args.steps}
    runs: list[tuple] = [("ours", count, args.steps, apps.ours, our_schedule) for count in args.scans]
    for count in args.stock_scans:
        epochs, steps_per_epoch = stock_schedule(args.steps, count, args.val_split)
        stock = partial(apps.stock, additions={"lib/trainers/segmentation.py": _VALIDATE_ONCE.format(epochs=epochs)})
        # Current MLflow refuses the store that the stock trainer asks for by default.
        runs.append(("stock", count, epochs * steps_per_epoch, stock, {"max_epochs": epochs, "tracking": "None"}))
    with workspace(args) as (folder, scan):
        model = write_model(folder, args.network, args.classes, args.spacing, weights=False)
        print(f"{scan.name}, {args.network} network, {args.spacing} mm, {args.classes} classes")
        for name, count, steps, app, options in runs:
            request = options | {"val_split": args.val_split, "multi_gpu": False}
            studies = make_studies(folder / "studies", scan, count, labelled=True)
            with app(model, studies) as server:
                measured = measure_server(server, args.cap, partial(apps.train, options=request))
            print(f"  {name}, {count} scans, {steps} steps: {measured}", flush=True)
            shutil.rmtree(studies)


if __name__ == "__main__":
    main()
