"""Use a GPU where it has room, and the CPU where it has not."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Compose, InvertibleTransform, MapTransform, Randomizable, Transform
from monai.transforms.utils import allow_missing_keys_mode
from monai.utils import convert_to_tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import get_worker_info

from lowmem.devices.gpu import Gpu, NoGpuError, find_gpu, release_cache
from lowmem.devices.out_of_memory import calls_for_step_down, drop_locals, is_out_of_memory, original_message
from lowmem.devices.placement import CPU
from lowmem.memory.budget import HEADROOM_BYTES
from lowmem.settings.layers import parse_arguments

logger = logging.getLogger(__name__)


def _usable_gpu(name: str) -> Gpu | None:
    """Return the GPU, except in a worker: a forked one cannot use CUDA, and each spawned one would take a context."""
    try:
        return None if get_worker_info() else find_gpu(name)
    except NoGpuError:
        return None


def _as_tensor(data: NdarrayOrTensor) -> torch.Tensor:
    return data if isinstance(data, torch.Tensor) else convert_to_tensor(data, track_meta=True)


def on_gpu_if_room(work: Callable[[], Any], what: str) -> Any:
    """Return the result of `work()`, or None if the GPU was full or cuDNN had no algorithm for it."""
    try:
        return work()
    except RuntimeError as error:
        if not calls_for_step_down(error):
            raise
        drop_locals(error)
        fault = "The GPU has no room for" if is_out_of_memory(error) else "cuDNN could not compute"
        logger.warning("%s %s; going on with the CPU. Its error: %s", fault, what, original_message(error))
    release_cache(collect=True)
    return None


class ToDeviceIfFits(Transform):
    """Move a tensor to a GPU that has room for it, and else to the CPU.

    Args:
        device: `auto`, `cpu`, `cuda` or `cuda:N`. Without that GPU, and in a DataLoader's worker, it is the CPU.
        copies: how many times the tensor's size must be free, for the transforms that follow.
    """

    def __init__(self, device: str | torch.device = "auto", copies: float = 4.0) -> None:
        if copies < 1:
            raise ValueError(f"copies cannot be {copies}: give 1 or more.")
        self.device = parse_arguments(device=str(device)).device
        self.copies = copies

    def __call__(self, img: NdarrayOrTensor) -> torch.Tensor:
        return self.together([img])[0]

    def together(self, images: Sequence[NdarrayOrTensor]) -> list[torch.Tensor]:
        """Move all of `images` or none."""
        tensors, gpu, moved = list(map(_as_tensor, images)), _usable_gpu(self.device), None
        if gpu:
            there_already = sum(tensor.nbytes for tensor in tensors if tensor.device == gpu.device)
            needed = self.copies * sum(tensor.nbytes for tensor in tensors) - there_already
            if needed <= gpu.free_bytes() - HEADROOM_BYTES:
                moved = on_gpu_if_room(lambda: [each.to(gpu.device) for each in tensors], "the data")
        return moved or [each.to(CPU) for each in tensors]


class ToDeviceIfFitsd(MapTransform):
    """Apply `ToDeviceIfFits` to `keys`, which all end on one device."""

    def __init__(
        self,
        keys: KeysCollection,
        device: str | torch.device = "auto",
        copies: float = 4.0,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.mover = ToDeviceIfFits(device, copies)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        keys = list(self.key_iterator(data))
        return {**data, **dict(zip(keys, self.mover.together([data[key] for key in keys]), strict=True))}


class OnDevice(Randomizable, InvertibleTransform):
    """Run any transform on a GPU, and if that runs out of memory, again on the CPU with the same random draws.

    The result comes back to the input's device. Since `transform` may be random, caching datasets stop before this one.

    Args:
        transform: a transform, a `Compose` or a function.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. Without that GPU, and in a DataLoader's worker, it is the CPU.
    """

    def __init__(self, transform: Callable[[Any], Any], device: str | torch.device = "auto") -> None:
        self.transform = transform
        self.device = parse_arguments(device=str(device)).device

    def set_random_state(self, seed: int | None = None, state: Any = None) -> "OnDevice":
        if isinstance(self.transform, Randomizable):
            self.transform.set_random_state(seed, state)
        return self

    def randomize(self, data: Any = None) -> None:
        """The wrapped transform draws for itself."""

    def __call__(self, data: Any) -> Any:
        return self._apply(self.transform, data)

    def inverse(self, data: Any) -> Any:
        return self._apply(self.transform.inverse, data) if isinstance(self.transform, InvertibleTransform) else data

    def _inputs(self, data: Any) -> list[NdarrayOrTensor]:
        return [data]

    def _with_inputs(self, data: Any, inputs: list[torch.Tensor]) -> Any:
        return inputs[0]

    def _apply(self, step: Callable[[Any], Any], data: Any) -> Any:
        inputs = list(map(_as_tensor, self._inputs(data)))
        home = inputs[0].device if inputs else CPU
        others = {id(leaf) for leaf in tree_leaves(data)} - set(map(id, inputs))

        def run(device: torch.device, back_to: torch.device) -> Any:
            # The GPU gets a copy, since a transform that works in place may fail half done.
            result = step(self._with_inputs(data, [each.to(device, copy=device != CPU) for each in inputs]))
            return tree_map_only(torch.Tensor, lambda leaf: leaf if id(leaf) in others else leaf.to(back_to), result)

        if gpu := _usable_gpu(self.device):
            states = [(each.R, each.R.get_state()) for each in _random_parts(self.transform)]
            if (result := on_gpu_if_room(lambda: run(gpu.device, home), type(self.transform).__name__)) is not None:
                return result
            for generator, state in states:
                generator.set_state(state)
            home = CPU
        return run(CPU, home)


class OnDeviced(OnDevice, MapTransform):
    """Run a dictionary transform as `OnDevice` does. `keys` are the entries that go to the GPU."""

    def __init__(
        self,
        keys: KeysCollection,
        transform: Callable[[Any], Any],
        device: str | torch.device = "auto",
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        OnDevice.__init__(self, transform, device)

    def inverse(self, data: Any) -> Any:
        # `Invertd` hands over one key, and lets the transforms that it can see miss the others.
        parts = self.transform.flatten().transforms if isinstance(self.transform, Compose) else [self.transform]
        lenient = self.allow_missing_keys and any(isinstance(part, MapTransform) for part in parts)
        with allow_missing_keys_mode(self.transform) if lenient else nullcontext():  # type: ignore[arg-type]
            return super().inverse(data)

    def _inputs(self, data: Any) -> list[NdarrayOrTensor]:
        return [data[key] for key in self.key_iterator(data)]

    def _with_inputs(self, data: Any, inputs: list[torch.Tensor]) -> Any:
        return {**data, **dict(zip(self.key_iterator(data), inputs, strict=True))}


def _random_parts(part: Any) -> list[Randomizable]:
    """List `part` and the random transforms in it. A dictionary transform has its array form as an attribute."""
    if isinstance(part, list | tuple):
        return [found for each in part for found in _random_parts(each)]
    return [part, *_random_parts(list(vars(part).values()))] if isinstance(part, Randomizable) else []
