"""Give networks of a published shape weights that mark one scan's structures, in minutes on a CPU.

A slim network is fitted to the scan, and is then widened by repeating its channels. The wide one gives the same
logits, and costs as much as any other of its shape. Such weights serve for timing, and say nothing about accuracy.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.inferers import sliding_window_inference
from torch.nn import functional

from benchmarks.common import load_nifti
from benchmarks.totalsegmentator_weights import INTENSITIES

Example = tuple[torch.Tensor, torch.Tensor]  # an image and its classes, both (S, A, R)
_OVERLAP = 0.2  # TotalSegmentator's
_SAMPLES = 8192  # voxels of a patch that enter the loss


def on_grid(path: Path, spacing_mm: float, mode: str = "trilinear") -> torch.Tensor:
    """Return the (S, A, R) voxels of a NIfTI file at this spacing."""
    image = nib.as_closest_canonical(load_nifti(path))
    shape = [round(size * mm / spacing_mm) for size, mm in zip(image.shape, image.header.get_zooms(), strict=True)]
    voxels = torch.from_numpy(np.ascontiguousarray(np.asanyarray(image.dataobj).T, np.float32))
    corners = True if mode == "trilinear" else None
    return functional.interpolate(voxels[None, None], shape[::-1], mode=mode, align_corners=corners)[0, 0]


def ct_normalised(image: torch.Tensor) -> torch.Tensor:
    clipped = image.clamp(INTENSITIES["percentile_00_5"], INTENSITIES["percentile_99_5"])
    return (clipped - INTENSITIES["mean"]) / INTENSITIES["std"]


def unit_scaled(image: torch.Tensor) -> torch.Tensor:
    return 2 * (image - image.min()) / (image.max() - image.min()) - 1


def patches_of(example: Example, patch: Sequence[int]) -> list[Example]:
    """Return the patches that TotalSegmentator would take."""
    missing = [max(side - size, 0) for side, size in zip(patch, example[0].shape, strict=True)]
    padding = [part for each in reversed(missing) for part in (each // 2, each - each // 2)]
    image, classes = (functional.pad(each, padding) if any(missing) else each for each in example)
    spans = []
    for side, size in zip(patch, image.shape, strict=True):
        starts = np.linspace(0, size - side, math.ceil((size - side) / (side * (1 - _OVERLAP))) + 1)
        spans.append([slice(round(start), round(start) + side) for start in starts])
    return [(image[box], classes[box]) for box in itertools.product(*spans)]


@contextmanager
def _sampled(head: Any, classes: torch.Tensor) -> Iterator[tuple[torch.Tensor, list[torch.Tensor]]]:
    """Have the head see only some voxels, with more of the rare classes. Yield their classes and (C, N) features."""
    flat, features = classes.flatten().long(), []
    voxels = torch.multinomial(torch.bincount(flat).float().rsqrt()[flat], _SAMPLES, replacement=True)

    def sample(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        features.append(inputs[0][0].flatten(1)[:, voxels])
        return features[0][None, :, :, None, None]

    with head.register_forward_pre_hook(sample):
        yield flat[voxels], features


def train(network: torch.nn.Module, head: Any, patches: Sequence[Example], steps: int) -> None:
    """Train all layers to know these patches by heart. `head` is the last convolution."""
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, steps, pct_start=0.1, cycle_momentum=False)
    for image, classes in itertools.islice(itertools.cycle(patches), steps):
        with _sampled(head, classes) as (wanted, _):
            logits = network(image[None, None].contiguous(memory_format=torch.channels_last_3d))
        optimizer.zero_grad()
        functional.cross_entropy(logits[0].flatten(1).T, wanted).backward()
        optimizer.step()
        schedule.step()


def fit_head(network: torch.nn.Module, head: Any, patches: Sequence[Example], count: int = 3) -> None:
    """Fit the last convolution alone, on `count` patches that range from the least labelled to the most."""
    ranked, samples = sorted(patches, key=lambda patch: int(patch[1].count_nonzero())), []
    for number in sorted({round(place) for place in np.linspace(0, len(ranked) - 1, count)}):
        image, classes = ranked[number]
        with _sampled(head, classes) as (wanted, features), torch.no_grad():
            network(image[None, None])
        samples.append((features[0].T, wanted))
    inputs, wanted = map(torch.cat, zip(*samples, strict=True))
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Any:
        optimizer.zero_grad()
        value = functional.cross_entropy(functional.linear(inputs, head.weight.flatten(1), head.bias), wanted)
        (value := value + 1e-5 * head.weight.square().sum()).backward()
        return value

    optimizer.step(loss)


@torch.no_grad()
def confine(network: torch.nn.Module, head: Any, example: Example, patch: Sequence[int], values: Sequence[int]) -> None:
    """Lower the logits of these classes until they win nowhere outside their boxes, where one voxel widens a crop."""
    image, classes = example
    logits: Any = sliding_window_inference(image[None, None], patch, 1, network, _OVERLAP, "gaussian")
    rivals = logits[0, [value for value in range(logits.shape[1]) if value not in values]].amax(0)
    for value in values:
        margins, voxels = logits[0, value] - rivals, (classes == value).nonzero()
        corners = zip(voxels.amin(0).tolist(), voxels.amax(0).tolist(), strict=True)
        margins[tuple(slice(max(low - 2, 0), high + 3) for low, high in corners)] = -math.inf
        head.bias[value] -= (margins.max() + 0.5).clamp(min=0)


@torch.no_grad()
def widened(slim: torch.nn.Module, wide: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state with which `wide` gives the logits of `slim`, whose numbers of channels divide its own."""
    for name, source in slim.named_modules():
        target, summed_axis = wide.get_submodule(name), 0 if getattr(source, "transposed", False) else 1
        for values, parameter in zip(source.parameters(False), target.parameters(False), strict=True):
            repeated = values.detach()
            for axis in range(min(values.ndim, 2)):
                copies = parameter.shape[axis] // values.shape[axis]
                repeated = repeated.repeat_interleave(copies, axis)
                if values.ndim > 1 and axis == summed_axis:
                    repeated /= copies
            parameter.copy_(repeated)
    return wide.state_dict()
