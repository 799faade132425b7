"""Work out the shapes of a U-Net's operations on meta tensors without torch's rules for them.

Those are written in Python, and import SymPy and torch's compiler, which takes as long as importing torch itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_KEEP_THEIR_INPUT = (aten.leaky_relu_.default, aten.relu_.default)
_LARGEST_KERNEL = 16**3


class MetaShapes(TorchDispatchMode):
    """This mode answers for a few operations on meta tensors, and hands all others to torch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch would import its compiler to tell it so."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        tensors = args[0] if op is aten.cat.default else args[:2]
        tensors = [each for each in tensors if isinstance(each, torch.Tensor)]
        if tensors and all(each.is_meta and each.dtype == torch.float32 for each in tensors):
            first = tensors[0]
            if op in _KEEP_THEIR_INPUT:
                return first
            if op is aten.native_batch_norm.default and args[5]:  # An instance norm is one that trains.
                return first.new_empty(first.shape), first.new_empty(first.shape[1]), first.new_empty(first.shape[1])
            if op is aten.repeat.default and first.ndim == len(args[1]) == 1:  # It repeats its weights for a batch.
                return first.new_empty(len(first) * args[1][0])
            # On the CPU, an empty batch costs nothing and is checked like any other.
            if op is aten.convolution.default and (result := _convolved(*args)) is not None:
                return result
            if op is aten.cat.default and args[1:] and args[1] > 0 and len({each.shape[:1] for each in tensors}) == 1:
                empty = op([_stand_in((0, *each.shape[1:])) for each in tensors], args[1])
                return first.new_empty((len(first), *empty.shape[1:]))
        return op(*args, **(kwargs or {}))


def _convolved(features: torch.Tensor, weight: torch.Tensor, _: object, *arguments: Any) -> torch.Tensor | None:
    """Try the convolution with one channel, since the CPU would allocate all weights. None leaves it to torch."""
    *geometry, groups = arguments
    is_transposed, sides = geometry[3], (len(weight), weight.shape[1] * groups)
    inputs, outputs = sides if is_transposed else sides[::-1]
    if features.shape[1] != inputs or weight.shape[2:].numel() > _LARGEST_KERNEL:
        return None
    empty = aten.convolution(
        _stand_in((0, 1, *features.shape[2:])), _stand_in((1, 1, *weight.shape[2:])), None, *geometry, 1
    )
    return features.new_empty((len(features), outputs, *empty.shape[2:]))


def _stand_in(shape: Sequence[int]) -> torch.Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu").expand(*shape)
