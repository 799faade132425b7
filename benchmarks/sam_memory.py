"""Measure the RAM of SAM 2 in our server, on a scan and on a longer one that repeats its slices."""

import math
from functools import partial
from typing import Any

from benchmarks.common import cpu_name, label_path, make_parser, make_studies, read_voxels, workspace
from benchmarks.comparison import with_slices
from benchmarks.measurement import measure_server
from benchmarks.sam import ask, click_in, ours
from benchmarks.sam_accuracy import bounds


def main() -> None:
    parser = make_parser("benchmarks.sam_memory", __doc__, capped=False)
    parser.add_argument("--lengths", nargs="+", type=int, default=[500, 5000], help="the numbers of slices")
    parser.add_argument("--value", type=int, default=2, help="the label of the structure")
    args = parser.parse_args()
    print(cpu_name())
    with workspace(args) as (folder, scan):
        truth = read_voxels(label_path(scan)) == args.value
        roi = bounds(truth)
        for length in args.lengths:
            studies = make_studies(folder / f"studies{length}", with_slices(scan, length, folder))
            # Small images and long steps make a propagation through every part of the scan short enough to wait for.
            throughout = {"roi": [0, truth.shape[0], 0, truth.shape[1], 0, length], "sam_size": 256, "sam_step": 10}
            requests: dict[str, dict[str, Any]] = {
                "sam_2d, a click": {"model": "sam_2d", "foreground": [click_in(truth, sum(roi[4:]) // 2)]},
                "sam_3d, the structure's box": {"model": "sam_3d", "roi": roi},
                "sam_3d, the body in all slices": {"model": "sam_3d", **throughout},
            }
            for title, request in requests.items():
                with ours(folder, studies) as server:  # It has yet to load the network and to cache the scan.
                    measured = measure_server(server, math.inf, partial(ask, **request))
                    print(f"{length} slices, {title}: {measured}", flush=True)


if __name__ == "__main__":
    main()
