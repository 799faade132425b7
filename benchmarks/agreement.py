"""Run a stock model in both apps from the same seeded checkpoint, and compare memory, time and masks."""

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
from benchmarks.common import equal_share, load_nifti, make_parser, make_studies, read_voxels, workspace
from benchmarks.measurement import Measurement, measure_server
from benchmarks.models import NETWORKS, probe_state
from benchmarks.server import APP, Server, copy_app, serving
from lowmem.models.files import builtin_files
from lowmem.models.model import Model
from lowmem.models.pipeline import pipeline_file
from lowmem.networks.build import build_network
from lowmem.settings.schema import ModelSettings, Settings

# Without these replacements in its files, the stock app fails on UNETR, on its vertebra pipeline, and on a CPU.
_FIXES = [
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
    """Build a network with seeded weights and fit its batch norms to them, or one class would win everywhere."""
    network = build_network(settings, settings.seed).train()
    if norms := [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm3d)]:
        for norm in norms:
            norm.momentum = 1.0
        noise = torch.randn((2, settings.inputs, 8, 8, 8), generator=torch.Generator().manual_seed(0))
        network(torch.nn.functional.interpolate(noise, (32, 32, 32), mode="trilinear"))
    return network.eval()


def probe_spec(settings: ModelSettings) -> dict[str, Any]:
    return NETWORKS["probe"] | {"spatial_dims": settings.network.get("spatial_dims", 3)}


def central_clicks(settings: ModelSettings, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return clicks near the middle of the scan, in the form that Slicer sends to this model."""
    offsets = np.array([[9, 4, 0], [-12, 7, 0], [3, -30, 0]])
    first, second, third = (np.array(shape) // 2 + offsets).tolist()
    names = list(settings.labels)
    if settings.clicks == "labels":
        return {name: [] for name in names} | {names[0]: [first, second], "background": [third]}
    if settings.clicks == "object":
        return {"label": names[0], "foreground": [first, second], "background": [third], "slice": first[2]}
    return {"label": names[0], "foreground": [first], "background": []} if settings.clicks == "centre" else {}


def write_comparable_scan(scan: Path, settings: ModelSettings, middle: list[int] | None, target: Path) -> Path:
    """Copy the scan as the stock app needs it: clicks land right only in RAS, and a vertebra's crop only at 1 mm."""
    image = load_nifti(scan)
    if middle:
        box = [slice(max(n - m, 0) // 2, (n + m) // 2) for n, m in zip(image.shape, middle, strict=True)]
        image = image.slicer[tuple(box)]
    image = nib.as_closest_canonical(image) if settings.clicks != "none" else image
    affine = np.eye(4) if settings.clicks == "centre" else image.affine
    nib.save(nib.Nifti1Image(np.asanyarray(image.dataobj), affine), target)
    return target


def measure(source: Path, name: str, stages: list[Model], studies: Path, args: argparse.Namespace) -> Measurement:
    """Measure one Run of the model `name` in a copy of the app at `source`."""
    app = copy_app(studies.with_name(source.name), source)
    (app / "model").mkdir()
    conf = {"models": ",".join(stage.name for stage in stages), "sam2": "false", "scribbles": "false"}
    conf |= {"use_pretrained_model": "false"} | ({"cache_dir": str(app / "cache")} if source == APP else {})
    for stage in stages:
        settings = stage.configured
        state = probe_state(settings) if args.probe else seeded_network(settings).state_dict()
        torch.save({"net": state} if stage.name == "sw_fastedit" else state, app / "model" / stage.pretrained_path.name)
        conf |= {f"{stage.name}.network": json.dumps(probe_spec(settings))} if args.probe else {}
    if source != APP:
        for file, old, new in _FIXES + _SAME_POINTS if args.same_points else _FIXES:
            (app / file).write_text((app / file).read_text().replace(old, new))
        if name == "deepedit_unetr":
            conf, name = conf | {"models": "deepedit", "network": "unetr"}, "deepedit"
    conf["models"] = conf["models"].removesuffix("_seg")

    request = {"result_extension": ".nii.gz", "result_dtype": "uint8"}
    if not name.endswith("_seg"):
        request |= central_clicks(stages[0].configured, load_nifti(studies / "scan0.nii.gz").shape)

    def run(server: Server) -> Path:
        return Path(server.client.infer(name, "scan0", request)[0]).replace(app / "mask.nii.gz")

    # The stock `sw_fastedit` asserts that its tensors are on a GPU, but works without one.
    environment = {} if source == APP else {"PYTHONOPTIMIZE": "1"}
    with patch.dict(os.environ, environment), serving(app, studies, conf) as server:
        return measure_server(server, args.cap, run)


def main() -> None:
    parser = make_parser("benchmarks.agreement", __doc__)
    parser.add_argument("model", choices=[*builtin_files(), "deepedit_seg"])
    parser.add_argument("--no-stock", action="store_true", help="measure our app only")
    parser.add_argument("--probe", action="store_true", help="measure our app only, with the probe as its network")
    parser.add_argument("--middle", type=int, nargs=3, metavar="N", help="use only a central box of this many voxels")
    parser.add_argument("--same-points", action="store_true", help="give the stock DeepGrow pipeline our points")
    args = parser.parse_args()
    with workspace(args) as (folder, scan):
        file, is_ours_only = pipeline_file(args.model, folder), args.no_stock or args.probe
        stages = [lowmem.load_model(name, app_dir=folder) for name in (file.stages if file else [args.model])]
        if not is_ours_only:
            scan = write_comparable_scan(scan, stages[-1].configured, args.middle, folder / "compared.nii.gz")
        studies = make_studies(folder / "studies", scan)
        ours = measure(APP, args.model, stages, studies, args)
        print(f"ours:  {ours}", flush=True)
        if is_ours_only or ours.capped:
            return
        stock = measure(apps.STOCK_APP, args.model, stages, studies, args)
        print(f"stock: {stock}", flush=True)
        if not stock.capped:
            labelled = np.mean(read_voxels(stock.result) > 0)
            print(f"{equal_share(ours.result, stock.result):.4%} of voxels equal; {labelled:.1%} have a label")


if __name__ == "__main__":
    main()
