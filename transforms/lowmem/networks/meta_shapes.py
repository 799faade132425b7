"""Work out the shapes of a U-Net's operations on meta tensors without torch's rules for them.

Those are written in Python, and import SymPy and torch's compiler, which takes as long as importing torch itself.
They are also slow, and a plan meets the same operation on the same shapes many times, so their answers are kept.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowmem.utils.tensors import tensors_in

aten = torch.ops.aten

_KEEP_THEIR_INPUT = (aten.leaky_relu_.default, aten.relu_.default)
_LARGEST_KERNEL = 16**3
_MOST_KEPT = 10_000  # about 10 MB
_results: dict[Hashable, Hashable] = {}


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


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
        return _recalled(op, args, kwargs or {})


def _recalled(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Ask torch only once about an operation that makes new meta tensors, or that changes one element by element."""
    inputs, changes_first = tensors_in((*args, *kwargs.values())), op._schema.is_mutable
    is_elementwise = torch.Tag.pointwise in op.tags and "out" not in kwargs
    if op.is_view or (changes_first and not is_elementwise) or not inputs or not all(map(_is_plain_meta, inputs)):
        return op(*args, **kwargs)
    key = (op, *map(_described, args), *zip(kwargs, map(_described, kwargs.values()), strict=True))
    if (known := _results.get(key)) is not None:
        return args[0] if changes_first else _made(known)
    result = op(*args, **kwargs)
    if result is args[0] if changes_first else _is_new(result, inputs):
        if len(_results) >= _MOST_KEPT:
            _results.clear()
        _results[key] = _described(result)
    return result


def _is_plain_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta and value.layout == torch.strided


def _is_new(result: Any, inputs: Sequence[torch.Tensor]) -> bool:
    """Tell whether `_made` can stand in for a result: each of its tensors fills a storage of its own."""
    tensors = [each for each in (result if type(result) is tuple else (result,)) if each is not None]
    if not all(map(_is_plain_meta, tensors)):
        return False
    storages = [each.untyped_storage() for each in tensors]
    new = {each._cdata for each in storages} - {each.untyped_storage()._cdata for each in inputs}
    sizes = [_made(_described(each)).untyped_storage().nbytes() for each in tensors]
    return len(new) == len(tensors) and sizes == [each.nbytes() for each in storages]


def _described(value: Any) -> Any:
    """Return all that torch's rules can see of an argument or a result."""
    if isinstance(value, torch.Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return None if value is None else (type(value), value)  # 1 and 1.0 give results of different types


def _made(described: Any) -> Any:
    if isinstance(described, _Layout):
        return torch.empty_strided(described.shape, described.strides, dtype=described.dtype, device="meta")
    return None if described is None else tuple(map(_made, described))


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
