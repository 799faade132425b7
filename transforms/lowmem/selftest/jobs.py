"""Run and Train through the public interface, on phantoms and seeded weights in a folder of their own."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from lowmem.data.cases import Case
from lowmem.devices.ram import release_ram
from lowmem.inference.segment import segment
from lowmem.models.loading import load_model
from lowmem.models.model import Model
from lowmem.networks.build import build_network
from lowmem.selftest.phantom import ORGANS, write_phantom
from lowmem.training.trainer import Training, train

# These are the settings of the stock app's model, with the phantom's twelve organs.
STOCK: dict[str, Any] = {
    "labels": [organ.name for organ in ORGANS],
    "spacing": 1.5,
    "roi_size": 96,
    "intensity": "radiology",
    "network": {"_target_": "SegResNet", "init_filters": 32, "dropout_prob": 0.2},
}


@dataclass(frozen=True)
class Run:
    mask: Path
    memory: dict[str, Any]  # docs/reference/gpu.md explains the keys.
    seconds: float


class Jobs:
    """Each job starts with an empty cache and an app folder of its own, so that none can profit from another."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weights: dict[str, Path] = {}

    def phantom(self, shape: Sequence[int], spacing_mm: Sequence[float], is_labelled: bool = True) -> Case:
        folder = self._new_folder()
        case = Case("phantom", folder / "phantom.nii.gz", folder / "label.nii.gz")
        write_phantom(case.scan, case.label if is_labelled else None, 0, shape, spacing_mm)
        return case

    def model(self, settings: Mapping[str, Any]) -> Model:
        """Return a model whose weights are seeded, and so the same for every model with this network."""
        folder = self._new_folder()
        settings = {**settings, "cache_dir": folder / "cache", "use_pretrained_model": False}
        configured = load_model("selftest", settings, folder).configured
        key = configured.model_dump_json(include={"network", "labels"})
        if key not in self._weights:
            torch.save(build_network(configured).state_dict(), folder / "seeded.pt")
            self._weights[key] = folder / "seeded.pt"
        return load_model("selftest", settings | {"weights": self._weights[key]}, folder)

    def run(self, scan: Path, settings: Mapping[str, Any]) -> Run:
        model, mask = self.model(settings), self._new_folder() / "mask.nii.gz"
        release_ram()  # A job that reused what earlier ones have freed would seem to take no RAM.
        start = time.monotonic()
        memory = segment(scan, model, mask).memory
        return Run(mask, memory, time.monotonic() - start)

    def train(self, case: Case, settings: Mapping[str, Any]) -> Training:
        model = self.model({"max_epochs": 1, **settings})
        release_ram()
        return train(model, [case])

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def read_voxels(path: Path) -> np.ndarray:
    """Return all voxels of a NIfTI file in RAS order, as another library than ours reads them."""
    return np.asanyarray(nib.as_closest_canonical(nib.Nifti1Image.from_filename(path)).dataobj)
