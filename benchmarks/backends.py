"""Time one patch of TotalSegmentator's U-Net and of the stock SegResNet in each CPU back end, in a fresh process.

The weights are seeded. Trained ones have wider margins between their classes, and should agree in more voxels.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from monai.transforms import ResizeWithPadOrCrop

from benchmarks.backend_runs import BACKENDS
from benchmarks.bundle_configs import seeded_network
from benchmarks.common import add_settings_option, cpu_name, make_parser, scratch_folder, workspace
from benchmarks.fitting import ct_normalised, on_grid, unit_scaled
from benchmarks.measurement import measure_command, on_python_path
from benchmarks.models import network_spec, write_model
from benchmarks.nnunet_results import REAL, plain_unet, seed_weights, write_results
from benchmarks.peers import launch

_SIDES = {"unet": 128, "segresnet": 96}
_SPACING_MM = 1.5
_CLASSES = 25


def write_network(name: str, side: int, scan: Path, folder: Path, settings: dict[str, str]) -> None:
    """Write the network for the other back ends, the model for ours, and the patch at the middle of the scan."""
    image = on_grid(scan, _SPACING_MM)
    if name == "unet":
        seed_weights(network := plain_unet(REAL, _CLASSES), 0)
        labels, image = [f"label_{number}" for number in range(1, _CLASSES)], ct_normalised(image)
        model = write_results(
            folder, labels=labels, features=REAL, patch=(side,) * 3, mirror_axes=None, weights=network.state_dict()
        )
    else:
        network, image = seeded_network(network_spec("stock", _CLASSES)), unit_scaled(image)
        model = write_model(folder, "stock", _CLASSES, _SPACING_MM, state=network.state_dict(), roi_size=side)
    patch = ResizeWithPadOrCrop((side,) * 3, mode="edge")(image[None]).as_subclass(torch.Tensor)[None]
    torch.save(patch.clone(memory_format=torch.contiguous_format), folder / "patch.pt")
    torch.save(network, folder / "network.pt")
    (folder / "settings.json").write_text(json.dumps({"model": str(model), **settings}))


def row(backend: str, folder: Path, repeats: int, clock: str, cap_gib: float) -> str:
    """Measure a back end, and return its cells in the table. Plain torch must have been measured before the others."""
    with on_python_path(launch.ROOT, launch.ROOT / "transforms"):
        run = measure_command(
            [launch.PYTHON, "-m", "benchmarks.backend_runs", backend, folder, repeats, clock], cap_gib
        )
    if run.capped:
        return str(run)
    with np.load(folder / f"{backend}.npz") as own, np.load(folder / "torch.npz") as plain:
        seconds, plain_seconds = np.median(own["seconds"][1:]), np.median(plain["seconds"][1:])
        ready, equal = max(own["seconds"][0] - seconds, 0), np.mean(own["classes"] == plain["classes"])
    return f"{ready:.1f} s | {seconds:.2f} s | {plain_seconds / seconds:.2f}× | {run.gib:.2f} GiB | {equal:.3%}"


def main() -> None:
    parser = make_parser("benchmarks.backends", __doc__)
    parser.add_argument("--networks", nargs="+", choices=_SIDES, default=list(_SIDES))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS), help="torch is always run")
    parser.add_argument("--patch", type=int, help="the side of the patch, if not the network's own")
    parser.add_argument("--repeats", type=int, default=2, help="time this many passes after the first")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="CPU time suits a busy machine")
    add_settings_option(parser)
    args = parser.parse_args()
    launch.install(launch.BACKENDS)
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    print(f"{cpu_name()}, {torch.get_num_threads()} thread(s), {args.clock} time. Ready is what the first patch adds.")
    with workspace(args) as (parent, scan):
        for name in args.networks:
            side = args.patch or _SIDES[name]
            print(f"\n| {name}, {side}³ | Ready | A patch | Against torch | Peak RAM | Equal voxels |\n{'|---' * 6}|")
            with scratch_folder(parent) as folder:
                write_network(name, side, scan, folder, dict(args.set))
                for backend in dict.fromkeys(["torch", *args.backends]):
                    cells = "this CPU has no bf16"
                    try:
                        if has_bf16 or "bf16" not in backend:
                            cells = row(backend, folder, args.repeats, args.clock, args.cap)
                    except RuntimeError as error:
                        print(error, file=sys.stderr)
                        cells = "failed"
                    print(f"| {backend} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
