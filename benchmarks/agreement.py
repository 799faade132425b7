"""A stock model in both apps, from the same seeded checkpoint: memory, time, and how many voxels are equal."""

import argparse
import json
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel as nib
import numpy as np
import torch

import lowmem
from benchmarks import apps
from benchmarks.common import add_cap, add_scan, make_studies, workspace
from benchmarks.comparison import equal_share
from benchmarks.models import NETWORKS, probe_state
from benchmarks.server import APP, Server, copy_app, serving
from lowmem.models.files import builtin_files
from lowmem.models.model import Model
from lowmem.models.pipeline import pipeline_file
from lowmem.networks.build import build_network
from lowmem.settings.schema import Settings

# Without these replacements in its files, the stock app fails on UNETR, on its vertebra pipeline, and on a CPU.
_MENDS = [
    ("lib/configs/deepedit.py", "pos_embed=", "proj_type="),
    ("lib/infers/localization_vertebra.py", '"pred": data["pred"]}', '"pred": data["pred"], **data["result"]}'),
    ("lib/infers/vertebra_pipeline.py", 'r2["centroids"]', 'd2["centroids"]'),
    ("lib/infers/deepgrow_pipeline.py", "(bdata, False)", '(bdata, False, "cpu")'),
    # Current MONAI would fill this margin, beyond the scan, with what the network takes for bone.
    ("lib/infers/localization_vertebra.py", "margin=10", "margin=10, allow_smaller=True"),
]
# The stock DeepGrow pipeline draws other points in each Run. With these replacements it takes ours.
_DEEPEST = "[[np.argwhere(lab[0])[distance_transform_cdt(lab[0])[lab[0] > 0].argmax()]]]"
_SAME_POINTS = [
    ("lib/infers/deepgrow_pipeline.py", old, new)
    for old, new in [
        ("logger = ", "from scipy.ndimage import distance_transform_cdt\nlogger = "),
        ("t._apply(lab, None)", _DEEPEST),
        ("max_slices = label.shape[0]", "max_slices, self.random = label.shape[0], np.random.default_rng(0)"),
        ("np.random.randint", "self.random.integers"),
    ]
]


@torch.no_grad()
def seeded_network(settings: Settings) -> torch.nn.Module:
    """With batch norms that fit its random weights. Otherwise one class would win everywhere, and any masks agree."""
    network = build_network(settings, settings.seed).train()
    if norms := [each for each in network.modules() if isinstance(each, torch.nn.BatchNorm3d)]:
        for norm in norms:
            norm.momentum = 1.0
        noise = torch.randn((2, settings.inputs, 8, 8, 8), generator=torch.Generator().manual_seed(0))
        network(torch.nn.functional.interpolate(noise, (32, 32, 32), mode="trilinear"))
    return network.eval()


def probe_for(settings: Settings) -> dict[str, Any]:
    return NETWORKS["probe"] | {"spatial_dims": settings.network.get("spatial_dims", 3)}


def clicks_for(settings: Settings, shape: tuple[int, ...]) -> dict[str, Any]:
    """As Slicer sends them, near the middle of the scan."""
    first, second, third = (
        (np.array(shape) // 2 + offset).tolist() for offset in ([9, 4, 0], [-12, 7, 0], [3, -30, 0])
    )
    names = list(settings.labels)
    if settings.clicks == "labels":
        return {name: [] for name in names} | {names[0]: [first, second], "background": [third]}
    if settings.clicks == "object":
        return {"label": names[0], "foreground": [first, second], "background": [third], "slice": first[2]}
    return {"label": names[0], "foreground": [first], "background": []} if settings.clicks == "centre" else {}


def as_stock_needs(scan: Path, settings: Settings, middle: list[int] | None, target: Path) -> Path:
    """The stock app puts clicks in the right place only in RAS, and a vertebra's crop only at 1 mm."""
    image = nib.Nifti1Image.from_filename(scan)
    if middle:
        image = image.slicer[
            tuple(slice(max(n - m, 0) // 2, (n + m) // 2) for n, m in zip(image.shape, middle, strict=True))
        ]
    image = nib.as_closest_canonical(image) if settings.clicks != "none" else image
    affine = np.eye(4) if settings.clicks == "centre" else image.affine
    nib.save(nib.Nifti1Image(np.asanyarray(image.dataobj), affine), target)
    return target


def measure(source: Path, name: str, stages: list[Model], studies: Path, args: argparse.Namespace) -> apps.Measurement:
    app = copy_app(studies.with_name(source.name), source)
    (app / "model").mkdir()
    conf = {"models": ",".join(stage.name for stage in stages), "sam2": "false", "scribbles": "false"}
    conf |= {"use_pretrained_model": "false"} | ({"cache_dir": str(app / "cache")} if source == APP else {})
    for stage in stages:
        settings = stage.configured
        state = probe_state(settings) if args.probe else seeded_network(settings).state_dict()
        is_under_net = stage.name == "sw_fastedit"
        torch.save({"net": state} if is_under_net else state, app / "model" / stage.pretrained_path.name)
        conf |= {f"{stage.name}.network": json.dumps(probe_for(settings))} if args.probe else {}
    if source != APP:
        for file, old, new in _MENDS + _SAME_POINTS * args.same_points:
            (app / file).write_text((app / file).read_text().replace(old, new))
        if name == "deepedit_unetr":
            conf, name = conf | {"models": "deepedit", "network": "unetr"}, "deepedit"
    conf["models"] = conf["models"].removesuffix("_seg")

    request = {"result_extension": ".nii.gz", "result_dtype": "uint8"}
    if not name.endswith("_seg"):
        request |= clicks_for(stages[0].configured, nib.Nifti1Image.from_filename(studies / "scan0.nii.gz").shape)

    def run(server: Server) -> Path:
        return Path(server.client.infer(name, "scan0", request)[0]).replace(app / "mask.nii.gz")

    # The stock `sw_fastedit` asserts that its tensors are on a GPU, but works without one.
    with (
        patch.dict(os.environ, {} if source == APP else {"PYTHONOPTIMIZE": "1"}),
        serving(app, studies, conf) as server,
    ):
        return apps.measure(server, args.cap, run)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("model", choices=[*builtin_files(), "deepedit_seg"])
    parser.add_argument("--no-stock", action="store_true", help="measure our app only")
    parser.add_argument("--probe", action="store_true", help="the same, with one 1×1×1 convolution for a network")
    parser.add_argument("--middle", type=int, nargs=3, metavar="N", help="compare on only so many voxels of the scan")
    parser.add_argument("--same-points", action="store_true", help="give the stock DeepGrow pipeline our points")
    add_scan(parser)
    add_cap(parser)
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        file, is_alone = pipeline_file(args.model, folder), args.no_stock or args.probe
        stages = [lowmem.load_model(name, app_dir=folder) for name in (file.stages if file else [args.model])]
        if not is_alone:
            scan = as_stock_needs(scan, stages[-1].configured, args.middle, folder / "compared.nii.gz")
        studies = make_studies(folder / "studies", scan)
        ours = measure(APP, args.model, stages, studies, args)
        print(f"ours:  {ours}", flush=True)
        if is_alone or ours.capped:
            return
        stock = measure(apps.STOCK_APP, args.model, stages, studies, args)
        print(f"stock: {stock}", flush=True)
        if not stock.capped:
            labelled = np.mean(np.asanyarray(nib.Nifti1Image.from_filename(stock.result).dataobj) > 0)
            print(f"{equal_share(ours.result, stock.result):.4%} of voxels equal; {labelled:.1%} have a label")


if __name__ == "__main__":
    main()
