"""Measure one Run of ours or of a peer, in a fresh process with a cold cache."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import apps
from benchmarks.common import load_nifti, read_voxels
from benchmarks.measurement import Measurement, measure_server
from benchmarks.models import write_model
from benchmarks.peers import launch
from lowmem.volumes.files import write_volume
from lowmem.volumes.geometry import Geometry, spans

OURS = "Ours"
_SERVERS: dict[str, Any] = {OURS: apps.ours, "Stock app": apps.stock}
_PEERS = {"MONAI, expert": "expert", "nnU-Net": "nnunet_run", "KonfAI": "konfai_run"}
PROGRAMS = (*_SERVERS, *_PEERS)


@dataclass(frozen=True)
class Workload:
    """A workload is one row of the table of peers."""

    slices: int
    spacing_mm: float = 1.5
    classes: int = 13
    options: dict[str, Any] = field(default_factory=dict)  # these go in our request, and rule out the peers

    def __str__(self) -> str:
        parts = [f"{self.slices:,} slices", f"{self.spacing_mm:g} mm", f"{self.classes} classes"]
        return ", ".join(parts + [f"`{key}={value}`" for key, value in self.options.items()])


def with_slices(scan: Path, slices: int, folder: Path) -> Path:
    """Return a copy of the NIfTI scan that is cut short or repeated to this length, alone in a studies folder."""
    path = folder / f"{slices}-slices" / "scan0.nii.gz"
    if not path.exists():
        voxels, affine = read_voxels(scan), load_nifti(scan).affine
        slabs = (voxels[:, :, np.mod(span, voxels.shape[2])] for span in spans(slices, 16))
        path.parent.mkdir()
        write_volume(path, Geometry((*voxels.shape[:2], slices), affine), voxels.dtype, slabs)
    return path


def measure(program: str, workload: Workload, scan: Path, folder: Path, cap_gib: float) -> Measurement:
    """Measure a Run from the scan's file to a `.nii.gz` mask. The measurement's result is the mask's path."""
    model, mask = write_model(folder, "probe", workload.classes, workload.spacing_mm), folder / f"{program}.nii.gz"
    scan = with_slices(scan, workload.slices, folder)
    if program in _PEERS:
        measured = launch.measure(_PEERS[program], model, scan, mask, cap_gib)
    else:
        options: dict[str, Any] = {"extension": ".nii.gz", **workload.options}
        with _SERVERS[program](model, scan.parent) as server:
            measured = measure_server(server, cap_gib, lambda server: apps.run(server, **options).replace(mask))
    if not measured.capped and (shape := load_nifti(mask).shape) != load_nifti(scan).shape:
        raise RuntimeError(f"{program} has written a mask of {shape}, which is not the scan's shape.")
    return replace(measured, result=mask)
