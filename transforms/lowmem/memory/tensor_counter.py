"""Count the bytes of live tensors."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowmem.devices.onednn import has_onednn
from lowmem.utils.tensors import tensors_in

BLOCK_BYTES = 512  # CUDA's allocator rounds every size up to a multiple of this.


def block_bytes(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


class TensorCounter:
    """This counts the storage of each tensor that is added, until that storage is freed."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self.live_bytes = self.peak_bytes = 0

    def new_bytes(self, tensor: torch.Tensor) -> int:
        """Return the bytes that `tensor` would add, which are none if its storage is counted already."""
        storage = tensor.untyped_storage()
        return 0 if storage._cdata in self._sizes else block_bytes(storage.nbytes())

    def add(self, tensor: torch.Tensor) -> None:
        if size := self.new_bytes(tensor):
            storage = tensor.untyped_storage()
            self._sizes[storage._cdata] = size
            weakref.finalize(storage, self._remove, storage._cdata)
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _remove(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)


def _unfolded_bytes(op: Any, args: Sequence[Any], result: Any) -> int:
    """Return the bytes that a convolution copies without oneDNN: each voxel once for each tap of the kernel."""
    if op is torch.ops.aten.convolution.default:
        output, (features, weight), (stride, padding, _, is_transposed) = result, args[:2], args[3:7]
    elif op is torch.ops.aten.convolution_backward.default:
        (output, features, weight), (stride, padding, _, is_transposed) = args[:3], args[4:8]
    else:
        return 0
    if {*weight.shape[2:], *stride} == {1} and not any(padding):
        return 0
    coarse = features if is_transposed else output
    return len(coarse) * math.prod(coarse.shape[2:]) * math.prod(weight.shape[1:]) * features.element_size()


class LiveBytes(TorchDispatchMode):
    """This counts the tensors that operations in its `with` block return on one type of device, in this thread."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self.counter = TensorCounter()
        # On a CPU, a convolution also copies what it reads and writes into a layout of its own.
        self.peak_with_copies = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch would import its compiler to tell it so."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in [] if op.is_view else self._tensors(result):
            self.counter.add(tensor)
        copies = sum(tensor.nbytes for tensor in self._tensors((args, result))) if "convolution" in op.name() else 0
        if copies and not has_onednn(args[0].dtype):
            copies = max(copies, _unfolded_bytes(op, args, result))
        self.peak_with_copies = max(self.peak_with_copies, self.counter.live_bytes + copies)
        return result

    def _tensors(self, values: Any) -> list[torch.Tensor]:
        tensors = tensors_in(values)
        return [each for each in tensors if each.device.type == self._device_type and each.layout == torch.strided]
