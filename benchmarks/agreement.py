"""A stock model in both apps, from the same seeded checkpoint: memory, time, and how many voxels are equal."""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

import lowmem
from benchmarks import apps
from benchmarks.common import add_cap, add_scan, make_studies, workspace
from benchmarks.comparison import equal_share
from benchmarks.server import APP, Server, copy_app, serving
from lowmem.models.files import known_files
from lowmem.models.network import build_network
from lowmem.models.settings import Settings


@torch.no_grad()
def seeded_network(settings: Settings) -> torch.nn.Module:
    """With batch norms that fit its random weights. Otherwise one class would win everywhere, and any masks agree."""
    network = build_network(settings).train()
    for norm in (each for each in network.modules() if isinstance(each, torch.nn.BatchNorm3d)):
        norm.momentum = 1.0
    noise = torch.randn((2, settings.channels, 8, 8, 8), generator=torch.Generator().manual_seed(0))
    network(torch.nn.functional.interpolate(noise, (32, 32, 32), mode="trilinear"))
    return network.eval()


def measure(source: Path, name: str, state: dict, studies: Path, cap_gib: float) -> apps.Measurement:
    app = copy_app(studies.with_name(source.name), source)
    (app / "model").mkdir()
    torch.save(state, app / "model" / f"pretrained_{name}.pt")
    conf = {"models": name, "use_pretrained_model": "false", "sam2": "false", "scribbles": "false"}

    def run(server: Server) -> Path:
        mask, _ = server.client.infer(name, "scan0", {"result_extension": ".nii.gz", "result_dtype": "uint8"})
        return Path(mask).replace(app / "mask.nii.gz")

    with serving(app, studies, conf | ({"cache_dir": str(app / "cache")} if source == APP else {})) as server:
        return apps.measure(server, cap_gib, run)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("model", choices=known_files(APP))
    parser.add_argument("--no-stock", action="store_true", help="measure our app only")
    add_scan(parser)
    add_cap(parser)
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        state = seeded_network(lowmem.load_model(args.model, app_dir=folder).configured).state_dict()
        studies = make_studies(folder / "studies", scan)
        ours = measure(APP, args.model, state, studies, args.cap)
        print(f"ours:  {ours}", flush=True)
        if args.no_stock or ours.capped:
            return
        stock = measure(apps.STOCK_APP, args.model, state, studies, args.cap)
        print(f"stock: {stock}", flush=True)
        if not stock.capped:
            labelled = np.mean(np.asanyarray(nib.Nifti1Image.from_filename(stock.result).dataobj) > 0)
            print(f"{equal_share(ours.result, stock.result):.4%} of voxels equal; {labelled:.0%} have a label")


if __name__ == "__main__":
    main()
