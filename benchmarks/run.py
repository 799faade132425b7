"""Measure the memory and time of a Run in both apps with a cold cache, and compare their masks."""

from pathlib import Path

import nrrd
import numpy as np

from benchmarks import apps
from benchmarks.common import make_parser, make_studies, workspace, write_reoriented
from benchmarks.measurement import measure_server
from benchmarks.models import NETWORKS, write_model


def compare(model: Path, studies: Path, cap_gib: float, with_stock: bool) -> None:
    with apps.ours(model, studies) as server:
        ours = measure_server(server, cap_gib, apps.run)
        our_mask = None if ours.capped else nrrd.read(str(ours.result))[0]
    print(f"  ours:  {ours}", flush=True)
    if not with_stock:
        return
    with apps.stock(model, studies) as server:
        stock = measure_server(server, cap_gib, apps.run)
        print(f"  stock: {stock}", flush=True)
        if not (ours.capped or stock.capped):
            equal = np.mean(our_mask == nrrd.read(str(stock.result))[0])
            ratios = f"{stock.seconds / ours.seconds:.1f}× faster in {stock.gib / ours.gib:.1f}× less memory"
            print(f"  {ratios}; {equal:.5%} of voxels equal", flush=True)


def main() -> None:
    parser = make_parser("benchmarks.run", __doc__, spacing_mm=1.0)
    parser.add_argument("--network", choices=NETWORKS, default="probe")
    parser.add_argument("--orientations", nargs="+", metavar="RAS", help="store the NIfTI scan in each of these")
    parser.add_argument("--no-stock", action="store_true", help="measure our app only")
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        model = write_model(folder, args.network, args.classes, args.spacing)
        for codes in args.orientations or ["as stored"]:
            print(f"{scan.name} ({codes}), {args.network} network, {args.spacing} mm, {args.classes} classes")
            stored = write_reoriented(scan, codes, folder / f"{codes}.nii.gz") if args.orientations else scan
            compare(model, make_studies(folder / codes, stored), args.cap, not args.no_stock)


if __name__ == "__main__":
    main()
