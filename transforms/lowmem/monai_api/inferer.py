"""Offer Run's streamed sliding window as a MONAI inferer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.data.utils import compute_importance_map
from monai.inferers import Inferer
from monai.utils import BlendMode, PytorchPadMode, ensure_tuple_rep, fall_back_tuple

from lowmem.cache.store import Cache
from lowmem.devices.placement import CPU, Placement
from lowmem.inference.planning import SPILL_BYTES
from lowmem.memory.fallback import OomFallback
from lowmem.memory.plan import Plan
from lowmem.monai_api.devices import on_gpu_if_room
from lowmem.monai_api.masks import Mask, RestoredMask, in_3d, with_meta
from lowmem.networks.copies import META, copy_to
from lowmem.networks.head import Head, find_head
from lowmem.sliding_window.blending import BlendedWindows
from lowmem.sliding_window.cells import Cell
from lowmem.sliding_window.loop import SlidingWindow, WindowSource
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.volumes.geometry import Box, Size, intersection, slices, whole

_OUTPUTS = ("logits", "mask", "restored")


class StreamingInferer(Inferer):
    """This inferer replaces `SlidingWindowInferer`, with the same first ten arguments and no whole-image buffers.

    When the GPU is full it falls back (a smaller batch, blending on the CPU, a copy of the network on the CPU) and
    goes on from that window. It computes no gradients, and the network must return one tensor of the window's size.

    Args:
        sw_device: where the network computes. By default, where its weights are.
        device: where windows are blended and the result lies. By default they are blended on the CPU, and logits
            then move to the inputs' device if they fit, while a mask stays.
        progress: log the share done to the `lowmem` logger.
        output: `logits`; `mask`, their uint8 argmax, for which the logits of the whole image never exist; or
            `restored`, that mask on the grid of the image's file, as from `SlabArgmax(restore=True)`.
        cache_dir: where overlap beyond 256 MiB waits.
    """

    def __init__(
        self,
        roi_size: Sequence[int] | int,
        sw_batch_size: int = 1,
        overlap: Sequence[float] | float = 0.25,
        mode: str = "constant",
        sigma_scale: Sequence[float] | float = 0.125,
        padding_mode: str = "constant",
        cval: float = 0.0,
        sw_device: torch.device | str | None = None,
        device: torch.device | str | None = None,
        progress: bool = False,
        *,
        output: str = "logits",
        cache_dir: str | Path | None = None,
    ) -> None:
        if output not in _OUTPUTS:
            raise ValueError(f"output cannot be {output!r}: choose from {', '.join(_OUTPUTS)}.")
        if not all(0 <= share < 1 for share in (overlap if isinstance(overlap, Sequence) else [overlap])):
            raise ValueError(f"overlap cannot be {overlap}: give shares from 0 to below 1.")
        if sw_batch_size < 1:
            raise ValueError(f"sw_batch_size cannot be {sw_batch_size}: give 1 or more.")
        self.roi_size, self.sw_batch_size, self.overlap = roi_size, sw_batch_size, overlap
        self.mode, self.sigma_scale = BlendMode(mode), sigma_scale
        self.padding_mode, self.cval = PytorchPadMode(padding_mode), cval
        self.sw_device, self.device, self.progress = sw_device, device, progress
        self.output, self.cache_dir = output, cache_dir

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Turn (B, C, H[, W[, D]]) inputs into (B, classes, ...) logits or a (B, 1, ...) mask."""
        dims = inputs.ndim - 2
        if not 1 <= dims <= 3 or (isinstance(self.roi_size, Sequence) and len(self.roi_size) != dims):
            raise ValueError(
                f"Inputs of shape {tuple(inputs.shape)} are not (B, C) and the axes of roi_size {self.roi_size}."
            )
        roi_size = fall_back_tuple(self.roi_size, inputs.shape[2:])
        shape = in_3d(inputs.shape[2:])
        overlap = (*ensure_tuple_rep(self.overlap, dims), 0, 0)[:3]
        weights = compute_importance_map(roi_size, self.mode, self.sigma_scale)
        windows = BlendedWindows.over(shape, in_3d(roi_size), overlap, weights.view)
        adapted = _Adapted(network, dims, args, kwargs)
        head = None if self.output == "logits" else _narrow_head(adapted, (1, inputs.shape[1], *windows.window))
        make_predictor = partial(TorchPredictor, adapted, head=head, classes=None)
        scratch = Cache(Path(self.cache_dir) if self.cache_dir else None).root
        loop = SlidingWindow(
            make_predictor, self._fallback(inputs, network), scratch, 0, "Patches" if self.progress else ""
        )

        results = []
        for image in (inputs[number] for number in range(len(inputs))):
            voxels = (image.as_tensor() if isinstance(image, MetaTensor) else image).reshape(-1, *shape)
            gathered = self._gatherer(shape, windows.window, image)
            for _ in loop.run(WindowSource(windows, partial(self._read, voxels)), gathered.add):
                pass
            results.append(
                gathered.logits if isinstance(gathered, _Logits) else torch.from_numpy(gathered.classes)[None]
            )

        result = results[0][None] if len(results) == 1 else torch.stack(results)
        result = result.flatten(dims + 1)
        if device := self.device or (inputs.device if self.output == "logits" else None):
            moved = on_gpu_if_room(lambda: result.to(device), "the result")
            result = result if moved is None else moved
        return with_meta(result, inputs, self.output == "restored")

    def _gatherer(self, shape: Size, window: Size, image: torch.Tensor) -> "Mask | _Logits":
        if self.output == "logits":
            return _Logits(shape)
        return Mask(shape, window) if self.output == "mask" else RestoredMask(shape, window, image)

    def _fallback(self, inputs: torch.Tensor, network: Callable[..., Any]) -> OomFallback:
        can_move = isinstance(network, torch.nn.Module)
        weights = next(network.parameters(), inputs) if isinstance(network, torch.nn.Module) else inputs
        # An empty tensor gives a device its index, without which `cuda` would not equal `cuda:0`.
        sw_device, device = (
            torch.empty(0, device=each).device for each in (self.sw_device or weights.device, self.device or CPU)
        )
        placement = Placement(sw_device, device, self.sw_batch_size)

        def next_leaner(plan: Plan) -> Plan | None:
            lower = plan.placement.step_down()
            if lower is None or not (can_move or lower.network == placement.network):
                return None
            return replace(plan, placement=lower, gpu_spill_bytes=0)

        return OomFallback(Plan(placement, spill_bytes=SPILL_BYTES, gpu_spill_bytes=SPILL_BYTES), next_leaner)

    def _read(self, voxels: torch.Tensor, box: Box, device: torch.device) -> torch.Tensor:
        inside = intersection(box, whole(voxels.shape[1:]))
        window = voxels[(slice(None), *slices(inside))].to(device)
        if inside == box:
            return window
        padding = [
            width
            for a, b in zip(box[::-1], inside[::-1], strict=True)
            for width in (b.start - a.start, a.stop - b.stop)
        ]
        value = self.cval if self.padding_mode == PytorchPadMode.CONSTANT else None
        return torch.nn.functional.pad(window[None], padding, self.padding_mode.value, value)[0]


class _Adapted(torch.nn.Module):
    """This module gives 3D windows to a network of any dimension, with its further arguments."""

    def __init__(self, network: Callable[..., Any], dims: int, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.dims, self.args, self.kwargs = network, dims, args, kwargs

    def forward(self, windows: torch.Tensor) -> Any:
        output = self.network(windows.flatten(self.dims + 1), *self.args, **self.kwargs)
        if isinstance(output, MetaTensor):
            output = output.as_tensor()
        return output[(..., *[None] * (3 - self.dims))] if self.dims < 3 and torch.is_tensor(output) else output


class _Logits:
    def __init__(self, shape: Size) -> None:
        self._shape = shape
        self.logits = torch.empty(0)

    def add(self, cell: Cell) -> None:
        if not self.logits.numel():
            self.logits = torch.empty((len(cell.values), *self._shape))
        self.logits[(slice(None), *slices(cell.box))] = cell.values.cpu()


@torch.no_grad()
def _narrow_head(adapted: _Adapted, shape: Size) -> str | None:
    """Name the network's head, if blending its input takes less than blending logits."""
    if not isinstance(adapted.network, torch.nn.Module) or isinstance(adapted.network, torch.jit.ScriptModule):
        return None
    try:
        blank = copy_to(adapted, META)
        head = find_head(blank, lambda: blank(torch.empty(shape, device=META)))
    except Exception:  # A network may need values for anything. Its logits are blended then.
        return None
    if head is None:
        return None
    classes, features = Head.from_network(blank, head).weight.shape
    return head if features < classes else None
