"""Run through both servers, with a cold cache: memory, time, and how many voxels of the masks are equal."""

from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np

from benchmarks import apps
from benchmarks.common import make_parser, make_studies, workspace
from benchmarks.models import NETWORKS, write_model
from benchmarks.server import Server


def run(server: Server) -> str:
    """As Slicer asks for it."""
    mask, _ = server.client.infer(apps.MODEL, "scan0", {"result_extension": ".nrrd", "result_dtype": "uint8"})
    return mask


def compare(model: Path, studies: Path, cap_gib: float, with_stock: bool) -> None:
    with apps.ours(model, studies) as server:
        ours = apps.measure(server, cap_gib, run)
        our_mask = None if ours.capped else nrrd.read(ours.result)[0]
    print(f"  ours:  {ours}", flush=True)
    if not with_stock:
        return
    with apps.stock(model, studies) as server:
        stock = apps.measure(server, cap_gib, run)
        print(f"  stock: {stock}", flush=True)
        if not (ours.capped or stock.capped):
            equal = np.mean(our_mask == nrrd.read(stock.result)[0])
            ratios = f"{stock.seconds / ours.seconds:.1f}× faster in {stock.gib / ours.gib:.1f}× less memory"
            print(f"  {ratios}; {equal:.5%} of voxels equal", flush=True)


def reoriented(scan: Path, codes: str, folder: Path) -> Path:
    image = nib.Nifti1Image.from_filename(scan)
    turn = nib.orientations.ornt_transform(nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(codes))
    nib.save(image.as_reoriented(turn), folder / f"{codes}.nii.gz")
    return folder / f"{codes}.nii.gz"


def main() -> None:
    parser = make_parser("run", __doc__, spacing_mm=1.0)
    parser.add_argument("--network", choices=NETWORKS, default="probe")
    parser.add_argument("--orientations", nargs="+", metavar="RAS", help="store the NIfTI scan in each of these")
    parser.add_argument("--no-stock", action="store_true", help="measure our app only")
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        model = write_model(folder, args.network, args.classes, args.spacing)
        for codes in args.orientations or ["as stored"]:
            print(f"{scan.name} ({codes}), {args.network} network, {args.spacing} mm, {args.classes} classes")
            studies = make_studies(folder / codes, reoriented(scan, codes, folder) if args.orientations else scan)
            compare(model, studies, args.cap, not args.no_stock)


if __name__ == "__main__":
    main()
