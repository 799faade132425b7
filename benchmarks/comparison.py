"""One Run by us or a peer, in a fresh process with a cold cache."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from benchmarks import apps
from benchmarks.models import write_model
from benchmarks.peers import launch
from benchmarks.server import Server
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry, spans

OURS = "Ours"
_SERVERS = {OURS: apps.ours, "Stock app": apps.stock}
_PEERS = {"MONAI, expert": "expert", "nnU-Net": "nnunet_run", "KonfAI": "konfai_run"}
SIDES = (*_SERVERS, *_PEERS)


@dataclass(frozen=True)
class Work:
    slices: int
    spacing_mm: float = 1.5
    classes: int = 13
    options: dict[str, Any] = field(default_factory=dict)  # of our request. No peer runs a work that has any.

    def __str__(self) -> str:
        parts = [f"{self.slices:,} slices", f"{self.spacing_mm:g} mm", f"{self.classes} classes"]
        return ", ".join(parts + [f"`{key}={value}`" for key, value in self.options.items()])


def of_length(scan: Path, slices: int, folder: Path) -> Path:
    """The NIfTI scan, cut short or repeated, alone in a studies folder."""
    path = folder / f"{slices}-slices" / "scan0.nii.gz"
    if not path.exists():
        image = nib.Nifti1Image.from_filename(scan)
        voxels = np.asanyarray(image.dataobj)
        slabs = (voxels[:, :, np.mod(span, voxels.shape[2])] for span in spans(slices, 16))
        path.parent.mkdir()
        write_volume(path, Geometry((*voxels.shape[:2], slices), image.affine), voxels.dtype, slabs)
    return path


def measure(side: str, work: Work, scan: Path, folder: Path, cap_gib: float) -> apps.Measurement:
    """From the scan's file to a `.nii.gz` mask, whose path is the result."""
    model, mask = write_model(folder, "probe", work.classes, work.spacing_mm), folder / f"{side}.nii.gz"
    scan = of_length(scan, work.slices, folder)

    def run(request: dict[str, Any], server: Server) -> None:
        Path(server.client.infer(apps.MODEL, "scan0", request)[0]).replace(mask)

    if side in _PEERS:
        measured = launch.measure(_PEERS[side], model, scan, mask, cap_gib)
    else:
        request = {"result_extension": ".nii.gz", "result_dtype": "uint8"} | work.options
        with _SERVERS[side](model, scan.parent) as server:
            measured = apps.measure(server, cap_gib, partial(run, request))
    if not measured.capped and (shape := _shape_of(mask)) != _shape_of(scan):
        raise RuntimeError(f"{side} has written a mask of {shape}, which is not the scan's shape.")
    return replace(measured, result=mask)


def _shape_of(path: Path) -> tuple[int, ...]:
    return nib.Nifti1Image.from_filename(path).shape


def equal_share(mask: Path, other: Path) -> float:
    first, second = (np.asanyarray(nib.Nifti1Image.from_filename(path).dataobj) for path in (mask, other))
    return float(np.mean(first == second))
