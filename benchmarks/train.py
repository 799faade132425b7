"""Train through both servers, with a cold cache and validation: memory against the number of scans."""

import shutil
from functools import partial
from typing import Any

from benchmarks import apps
from benchmarks.common import make_parser, make_studies, workspace
from benchmarks.models import NETWORKS, write_model
from benchmarks.server import Server


def train(options: dict[str, Any], server: Server, poll_seconds: float = 1) -> None:
    server.client.train_start(apps.MODEL, options)
    status = server.wait_for_training(24 * 3600, poll_seconds)
    if status["status"] != "DONE":
        raise RuntimeError(f"Training ended as {status['status']}.")


def main() -> None:
    parser = make_parser("train", __doc__, spacing_mm=1.5)
    parser.add_argument("--network", choices=NETWORKS, default="small")
    parser.add_argument("--scans", type=int, nargs="*", default=[3, 100], help="numbers of scans for our app")
    parser.add_argument("--stock-scans", type=int, nargs="*", default=[3, 100], help="and for the stock one")
    parser.add_argument("--steps", type=int, default=30, help="of our app; the stock one takes a step per scan")
    parser.add_argument("--val-split", type=float, default=0.2)
    args = parser.parse_args()

    options = {"max_epochs": 1, "val_split": args.val_split, "multi_gpu": False}
    runs = [("ours", apps.ours, count, options | {"steps_per_epoch": args.steps}) for count in args.scans]
    # Current MLflow refuses the store that the stock trainer asks for by default.
    runs += [("stock", apps.stock, count, options | {"tracking": "None"}) for count in args.stock_scans]
    with workspace(args) as (folder, scan):
        model = write_model(folder, args.network, args.classes, args.spacing, weights=False)
        print(f"{scan.name}, {args.network} network, {args.spacing} mm, {args.classes} classes")
        peaks = []
        for name, app, count, request in runs:
            studies = make_studies(folder / "studies", scan, count, labelled=True)
            with app(model, studies) as server:
                measured = apps.measure(server, args.cap, partial(train, request))
            peaks.append(measured.gib)
            print(f"  {name}, {count} scans: {measured} ({measured.gib / peaks[0]:.2f}× the first row)", flush=True)
            shutil.rmtree(studies)


if __name__ == "__main__":
    main()
