"""Write labelled CT phantoms as a MONAI Label studies folder."""

import argparse
from pathlib import Path

from sample_data.phantom import ORGANS, REFERENCE_SHAPE, REFERENCE_SPACING_MM, write_studies

parser = argparse.ArgumentParser("python -m sample_data", description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--labelled", type=int, default=3, metavar="N", help="how many scans get a label file")
parser.add_argument("--unlabelled", type=int, default=1, metavar="N", help="how many more scans get none")
parser.add_argument("--shape", type=int, nargs=3, default=REFERENCE_SHAPE, metavar=("I", "J", "K"), help="in voxels")
parser.add_argument("--spacing", type=float, nargs=3, default=REFERENCE_SPACING_MM, metavar="MM", help="a voxel's size")
parser.add_argument("--organs", type=int, default=len(ORGANS), choices=range(1, len(ORGANS) + 1), metavar="N")
parser.add_argument("--seed", type=int, default=0, help="the number of the first phantom, which also varies its organs")
args = parser.parse_args()
if min(*args.shape, *args.spacing) <= 0:
    parser.error("--shape and --spacing must be above 0")

names = write_studies(args.folder, args.labelled, args.unlabelled, args.shape, args.spacing, args.organs, args.seed)
print(f"labels: {','.join(names)}")
