"""Write the scans and the weights of benchmarks.whole_run, and keep them for its next use."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from benchmarks import fitting
from benchmarks.bundle_configs import seeded_network
from benchmarks.common import load_nifti
from benchmarks.models import network_spec, write_model
from benchmarks.nnunet_results import REAL, plain_unet, seed_weights, write_results
from benchmarks.totalsegmentator_weights import INTENSITIES, write_network
from lowmem.models.importers.totalsegmentator_tasks import table

FIVE, FAST, COARSE = "totalsegmentator", "totalsegmentator_fast", "totalsegmentator_fastest"
NNUNET, SEGRESNET = "nnunet", "segresnet"
ORGANS = ("liver", "spleen")
NNUNET_DATASET = "Dataset001_Organs"
_SLIM = 8  # the features of a slim network's first stage


@dataclass(frozen=True)
class Shape:
    """A shape says what a network costs. Its patch is along S, A and R."""

    spacing_mm: float
    patch: tuple[int, int, int]
    features: tuple[int, ...]
    steps: int = 0  # If there are none, only the last layer is fitted.

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.patch))} at {self.spacing_mm:g} mm"


PUBLISHED = {
    FIVE: Shape(1.5, (128, 128, 128), REAL),
    FAST: Shape(3.0, (112, 112, 128), REAL[:5]),
    COARSE: Shape(6.0, (64, 64, 64), REAL[:5], steps=240),
    # With mirroring, nnU-Net would take twenty minutes on two cores for one layer of patches of 128³.
    NNUNET: Shape(3.2, (64, 64, 64), REAL[:5]),
    SEGRESNET: Shape(1.5, (96, 96, 96), (32,)),
}
SMALL = {
    FIVE: Shape(1.5, (32, 32, 32), (8, 16)),
    FAST: Shape(3.0, (16, 16, 24), (8, 16)),
    COARSE: Shape(6.0, (16, 16, 16), (16, 32, 32), steps=40),
    NNUNET: Shape(3.2, (16, 16, 16), (8, 16)),
    SEGRESNET: Shape(1.5, (32, 32, 32), (8,)),
}


@dataclass(frozen=True)
class Inputs:
    """These are the files for one scan. `structures` is its mask, with the values that TotalSegmentator gives."""

    folder: Path
    scan: Path
    structures: Path
    shapes: dict[str, Shape]

    @property
    def home(self) -> Path:
        return self.folder / "totalsegmentator"

    def middle(self, model: str, depth: float) -> range:
        """Return the middle slices that fill `depth` patches of the model, or all slices for a depth of 0."""
        image, shape = load_nifti(self.scan), self.shapes[model]
        count = math.floor(depth * shape.patch[0] * shape.spacing_mm / image.header.get_zooms()[2])
        count = min(count or image.shape[2], image.shape[2])
        return range(start := (image.shape[2] - count) // 2, start + count)

    def studies(self, slices: range, trimmed: int = 0) -> Path:
        """Return a folder with only these slices of the scan, under a name that nnU-Net accepts.

        That many voxels are `trimmed` from each side of the slices.
        """
        folder = self.folder / f"slices-{slices.start}-{slices.stop}{f'-less-{trimmed}' if trimmed else ''}"
        sides = slice(trimmed, -trimmed or None)

        def write() -> None:
            folder.mkdir(exist_ok=True)
            nib.save(load_nifti(self.scan).slicer[sides, sides, slices.start : slices.stop], folder / "ct_0000.nii.gz")

        self._once(folder.name, write)
        return folder

    def totalsegmentator(self, *names: str) -> Path:
        """Return a home of TotalSegmentator that has these tasks."""
        for name in names:
            self._once(name, self._write_coarse if name == COARSE else functools.partial(self._write_task, name))
        return self.home

    def nnunet(self) -> Path:
        """Return a folder of nnU-Net's results. Its model has one fold, is mirrored, and has four labels."""
        self._once(NNUNET, self._write_nnunet)
        return self.folder / NNUNET

    def segresnet(self) -> Path:
        """Return the model file of the stock SegResNet, with twelve labels."""
        self._once(SEGRESNET, self._write_segresnet)
        return self.folder / SEGRESNET / "bench.yaml"

    def _once(self, name: str, write: Callable[[], object]) -> None:
        if not (stamp := self.folder / f"{name}.done").exists():
            print(f"Preparing {name}.", flush=True)
            torch.manual_seed(0)
            write()
            stamp.touch()

    def _example(self, model: str, is_short: bool) -> fitting.Example:
        """Return the scan in HU and its structures on the model's grid, or only the middle layer of patches."""
        shape = self.shapes[model]
        image = fitting.on_grid(self.scan, shape.spacing_mm)
        example = image, fitting.on_grid(self.structures, shape.spacing_mm, "nearest-exact")
        return _middle(example, shape.patch[0]) if is_short else example

    def _write_task(self, name: str) -> None:
        task, shape, (image, values) = table().tasks[name], self.shapes[name], self._example(name, name == FIVE)
        for seed, network in enumerate(task.networks):
            classes = _renumbered(values, [[value] for value in _values(network.structures)])
            patches = fitting.patches_of((fitting.ct_normalised(image), classes), shape.patch)
            slim = _fitted_unet(shape, patches, len(network.structures) + 1, seed)
            write_network(self.home, task, network, **_stored(slim, shape))

    def _write_coarse(self) -> None:
        """Teach the coarse model the liver, the spleen, and as one label all else that each finer network knows."""
        task, shape, (image, values) = table().tasks[COARSE], self.shapes[COARSE], self._example(COARSE, False)
        groups: list[list[int]] = [[] for _ in task.structures]
        others = [[name for name in each.structures if name not in ORGANS] for each in table().tasks[FIVE].networks]
        for group in map(_values, [*([name] for name in ORGANS), *others]):
            groups[group[0] - 1] = group
        whole = fitting.ct_normalised(image), _renumbered(values, groups)
        short = _middle(whole, round(self.shapes[FIVE].patch[0] * self.shapes[FIVE].spacing_mm / shape.spacing_mm))
        patches = [patch for example in (whole, short) for patch in fitting.patches_of(example, shape.patch)]
        slim = _fitted_unet(shape, patches, len(groups) + 1)
        options, wide = _stored(slim, shape), plain_unet(shape.features, len(groups) + 1)
        wide.load_state_dict(options["weights"])
        # The other organs and the muscles fill most of the body anyway.
        fitting.confine(slim, wide, patches, _values([*ORGANS, *(others[part][0] for part in (1, 2, 4))]))
        write_network(self.home, task, task.networks[0], **options | {"weights": wide.state_dict()})

    def _write_nnunet(self) -> None:
        shape, (image, values), labels = self.shapes[NNUNET], self._example(NNUNET, True), list("abcd")
        patches = fitting.patches_of((fitting.ct_normalised(image), _largest(values, len(labels))), shape.patch)
        options = _stored(_fitted_unet(shape, patches, len(labels) + 1), shape)
        options.update(reader="NibabelIOWithReorient", spacing=(shape.spacing_mm,) * 3)
        write_results(self.folder / NNUNET, dataset=NNUNET_DATASET, labels=labels, **options)

    def _write_segresnet(self) -> None:
        shape, (image, values), classes = self.shapes[SEGRESNET], self._example(SEGRESNET, True), 13
        slim: Any = seeded_network(network_spec("small", classes))
        # The stock app's axes are R, A and S.
        example = fitting.unit_scaled(image).permute(2, 1, 0), _largest(values, classes - 1).permute(2, 1, 0)
        fitting.fit_head(slim, slim.conv_final[-1].conv, fitting.patches_of(example, shape.patch))
        name = "small" if shape.features == (_SLIM,) else "stock"
        state = fitting.widened(slim, seeded_network(network_spec(name, classes)))
        (folder := self.folder / SEGRESNET).mkdir(exist_ok=True)
        write_model(folder, name, classes, shape.spacing_mm, state=state, roi_size=shape.patch[0])


def write_structures(labels: Path, names: Sequence[str], path: Path) -> Path:
    """Give a mask of these labels, numbered from 1, the values of TotalSegmentator. Labels that it lacks are lost."""
    known, image = table().tasks[FIVE].structures, load_nifti(labels)
    values = np.array([0, *(known.index(name) + 1 if name in known else 0 for name in names)], np.uint8)
    nib.save(nib.Nifti1Image(values[np.asanyarray(image.dataobj)], image.affine), path)
    return path


def _values(structures: Sequence[str]) -> list[int]:
    return [table().tasks[FIVE].structures.index(name) + 1 for name in structures]


def _middle(example: fitting.Example, slices: int) -> fitting.Example:
    start = max(len(example[0]) - slices, 0) // 2
    return example[0][start : start + slices], example[1][start : start + slices]


def _renumbered(values: torch.Tensor, groups: Sequence[list[int]]) -> torch.Tensor:
    """Number the groups of values from 1 on. All other values become background."""
    classes = torch.zeros(256, dtype=torch.uint8)
    for number, group in enumerate(groups, start=1):
        classes[group] = number
    return classes[values.int()]


def _largest(values: torch.Tensor, count: int) -> torch.Tensor:
    by_size = torch.bincount(values.flatten().byte())[1:].argsort(descending=True) + 1
    return _renumbered(values, [[value] for value in by_size[:count].tolist()])


def _fitted_unet(shape: Shape, patches: Sequence[fitting.Example], outputs: int, seed: int = 0) -> Any:
    slim = plain_unet([each * _SLIM // shape.features[0] for each in shape.features], outputs)
    head = slim.decoder.seg_layers[-1]
    if shape.steps:
        fitting.train(slim, head, patches, shape.steps)
        fitting.fit_head(slim, head, patches, len(patches))
    else:
        seed_weights(slim, seed, logit_size=1)
        fitting.fit_head(slim, head, patches)
    return slim


def _stored(slim: Any, shape: Shape) -> dict[str, Any]:
    """Return the options with which `write_results` stores the network at its full width."""
    wide = plain_unet(shape.features, slim.decoder.seg_layers[-1].out_channels)
    weights = fitting.widened(slim, wide)
    return {"features": shape.features, "patch": shape.patch, "intensities": INTENSITIES, "weights": weights}
