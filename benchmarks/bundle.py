"""Run a bundle with the network of spleen_ct_segmentation, in `lowmem segment` and in `monai.bundle run`."""

import numpy as np

from benchmarks.bundle_configs import balanced_state, spleen, write_bundle
from benchmarks.common import equal_share, make_parser, read_voxels, workspace
from benchmarks.measurement import measure_python
from lowmem.volumes.names import split_name

_NETWORK = {
    "_target_": "UNet",
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 2,
    "channels": [16, 32, 64, 128, 256],
    "strides": [2, 2, 2, 2],
    "num_res_units": 2,
    "norm": "batch",
}


def main() -> None:
    args = make_parser("benchmarks.bundle", __doc__, capped=False).parse_args()
    with workspace(args) as (folder, scan):
        config = spleen(_NETWORK, [96, 96, 96]) | {"scans": [str(scan)]}
        bundle = write_bundle(folder / "spleen", config, balanced_state(config, scan), ("background", "spleen"))
        ours, theirs = folder / "mask.nii.gz", bundle / "eval" / f"{split_name(scan)[0]}.nii.gz"
        commands = {
            "lowmem": ("segment", scan, "--model", bundle, "-o", ours, "--set", f"cache_dir={folder / 'cache'}"),
            "monai.bundle": ("run", "--config_file", bundle / "configs" / "inference.json", "--bundle_root", bundle),
        }
        for program, arguments in commands.items():
            gib, seconds = measure_python("-m", program, *arguments)
            print(f"{program} {arguments[0]}: {gib:.2f} GiB, {seconds:.1f} s, with its imports", flush=True)
        labelled = np.mean(read_voxels(theirs) > 0)
        print(f"{equal_share(ours, theirs):.4%} of the voxels are equal, and {labelled:.0%} are labelled.")


if __name__ == "__main__":
    main()
