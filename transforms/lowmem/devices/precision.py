"""Choose reduced precision where it pays, and turn it on."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lowmem.devices.gpu import Gpu
from lowmem.devices.onednn import has_onednn

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# These Turing chips have no tensor cores. fp16 gains them little, and is reported to give NaN.
_PLAIN_TURING = re.compile(r"GTX 16\d\d|\bMX ?[45]50|\bT(400|500|550|600|1000|1200|2000)\b")


def choose_precision(asked: str, gpu: Gpu | None, training: bool, is_fast: bool = False, is_3d: bool = True) -> str:
    """Turn the setting `precision` into the type to compute in. A type that the device lacks becomes fp32."""
    if gpu is None:
        return "bf16" if asked == "bf16" or (asked == "auto" and is_fast and _cpu_has_bf16()) else "fp32"
    has_bf16 = gpu.capability >= (8, 0)
    if asked != "auto":
        return asked if asked != "bf16" or has_bf16 else "fp32"
    # Pascal computes fp16 at 1/64 of its fp32 rate.
    if not (training or is_fast) or gpu.capability < (7, 0) or _PLAIN_TURING.search(gpu.name):
        return "fp32"
    if is_3d and faulty_cudnn():
        return "fp32"
    return "bf16" if has_bf16 else "fp16"


def faulty_cudnn() -> str | None:
    """Return the version of cuDNN if its 3D convolutions cannot be relied on in half precision.

    Under torch 2.8 they can be silently wrong. Torch 2.9 goes around them, with several times the memory and
    the time, and 2.9.0 does so for later versions too.
    """
    try:
        version = torch.backends.cudnn.version() or 0
    except RuntimeError:  # Torch was built for another cuDNN, which the first convolution will report.
        return None
    is_faulty = version >= 90800 and (version < 91500 or torch.__version__.startswith("2.9.0"))
    return f"{version // 10000}.{version // 100 % 100}" if is_faulty else None


def _cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions, without which bf16 is slower. Torch has no public way to ask."""
    return has_onednn() and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    if device.type in ("cpu", "cuda"):
        return torch.autocast(device.type, _TYPES[precision], cache_enabled=False)
    return _CudaCasts(_TYPES[precision])


class _CudaCasts(TorchFunctionMode):
    """This mode casts as CUDA's autocast does, on the devices that stand in for a GPU and have no autocast.

    Estimates need it: norms run in fp32 and keep both copies, so a SegResNet takes more memory in fp16, not less.
    """

    _REDUCED = re.compile(r"conv(_transpose)?\dd|linear|(__)?matmul(__)?|bmm|einsum|prelu|scaled_dot_product_attention")
    _FULL = re.compile(r"(group|layer)_norm|(log_)?softmax|interpolate")

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        dtype = self._dtype if self._REDUCED.fullmatch(name) else torch.float32 if self._FULL.fullmatch(name) else None

        def cast(value: Any) -> Any:
            return value.to(dtype) if dtype and torch.is_tensor(value) and value.is_floating_point() else value

        return func(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})
