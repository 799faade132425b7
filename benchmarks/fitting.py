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
from torch.nn import functional

from benchmarks.common import load_nifti
from benchmarks.totalsegmentator_weights import INTENSITIES

Example = tuple[torch.Tensor, torch.Tensor]  # an image and its classes, both (S, A, R)
_OVERLAP = 0.2  # TotalSegmentator's
_SAMPLES = 8192  # voxels of a patch that enter the loss
_FAINT = 1e-4  # An instance norm does not rescale a signal of this size, whose variance is far below its epsilon.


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
def confine(slim: Any, wide: Any, patches: Sequence[Example], values: Sequence[int]) -> None:
    """Let a widened U-Net find these classes only near where these patches have them. One stray voxel widens a crop.

    A short training does not teach places. So the decoder's first convolution learns by least squares which of its
    coarse voxels hold each class, and a spare copy of a channel carries that up to the head, as a veto.
    """
    decoder, copies = wide.decoder, wide.decoder.seg_layers[-1].in_channels // slim.decoder.seg_layers[-1].in_channels
    spare = torch.arange(len(values)) * copies + 1
    blocks = [block for stage in decoder.stages for block in stage.convs]
    for layer in [*(block.conv for block in blocks[1:]), *decoder.transpconvs[1:], decoder.seg_layers[-1]]:
        weight = layer.weight.transpose(0, 1) if layer.transposed else layer.weight
        weight[:, spare - 1] += weight[:, spare]
        weight[:, spare] = 0
        if layer is decoder.seg_layers[-1]:
            weight[list(values), spare] = -100
            continue
        weight[spare], layer.bias[spare] = 0, 0
        if layer.transposed:
            weight[spare, spare] = 1
        else:
            weight[spare, spare, 1, 1, 1] = _FAINT
    first = blocks[0].conv
    first.weight[spare], first.bias[spare] = 0, 0
    first.weight[spare, ::copies] = _FAINT * _places(slim, patches, values)
    for block in blocks:
        gain = block.norm.eps**0.5 / _FAINT
        # The last activation cuts off the veto where the class is. The others must leave the signal as it is.
        block.norm.weight[spare], block.norm.bias[spare] = (-gain, 0.5) if block is blocks[-1] else (gain, 2.0)


def _places(slim: Any, patches: Sequence[Example], values: Sequence[int]) -> torch.Tensor:
    """Return kernels for the decoder's first convolution that give 1 where a class is, and 0 elsewhere."""
    inputs: list[torch.Tensor] = []
    with slim.decoder.stages[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])):
        for image, _ in patches:
            slim(image[None, None])
    padded = functional.pad(torch.stack(inputs), (1,) * 6)
    rows = padded.unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1).movedim(1, 4).flatten(0, 3).flatten(1)
    masks = torch.stack([torch.stack([classes == value for value in values]) for _, classes in patches]).float()
    wanted = functional.adaptive_max_pool3d(masks, inputs[0].shape[1:]).movedim(1, 4).flatten(0, 3)
    rows, wanted = rows.double(), wanted.double()
    gram = rows.T @ rows
    gram.diagonal().add_(3e-6 * gram.diagonal().mean())
    return torch.linalg.solve(gram, rows.T @ wanted).float().T.reshape(len(values), -1, 3, 3, 3)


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
