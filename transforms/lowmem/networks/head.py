"""Find the head, which is the 1×1×1 convolution with which most networks end, and apply it separately.

It is linear and acts on each voxel by itself. So it can be left out of the forward pass and applied
later, to a few voxels at a time, and the logits of a whole patch never exist.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch


@dataclass(frozen=True)
class Head:
    weight: torch.Tensor  # (classes, features)
    bias: torch.Tensor  # (classes, 1)

    @classmethod
    def from_network(cls, network: torch.nn.Module, name: str) -> "Head":
        convolution: Any = network.get_submodule(name)
        weight, bias = convolution.weight.flatten(1), convolution.bias
        return cls(weight, weight.new_zeros((len(weight), 1)) if bias is None else bias[:, None])

    def to(self, device: torch.device) -> "Head":
        """Move the head to `device` in float32, which is the type of blended features."""
        return Head(self.weight.to(device, torch.float32), self.bias.to(device, torch.float32))

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        """Turn (..., features, N) features into (..., classes, N) logits."""
        return torch.matmul(self.weight, features).add_(self.bias)


def find_head(network: torch.nn.Module, forward: Callable[[], torch.Tensor]) -> str | None:
    """Name the pointwise convolution whose untouched result `forward()` returns, if there is one."""
    calls: list[tuple[str, torch.Tensor, int]] = []

    def record(name: str, _: torch.nn.Module, __: Any, output: torch.Tensor) -> None:
        calls.append((name, output, output._version))

    with ExitStack() as stack:
        for name, module in network.named_modules():
            if _is_pointwise(module):
                stack.enter_context(module.register_forward_hook(partial(record, name)))
        logits = forward()
    if not calls:
        return None
    name, output, version = calls[-1]
    # An activation in place returns the same tensor, but counts up its version.
    is_last = output is logits and output._version == version
    return name if is_last and sum(called == name for called, _, _ in calls) == 1 else None


def _is_pointwise(module: torch.nn.Module) -> bool:
    return (
        type(module) is torch.nn.Conv3d
        and (module.kernel_size, module.stride, module.padding, module.groups) == ((1, 1, 1), (1, 1, 1), (0, 0, 0), 1)
        and not (module._forward_hooks or module._forward_pre_hooks)
    )


def headless(network: torch.nn.Module, name: str | None) -> AbstractContextManager[None]:
    """Within the block, have `network` return what its head `name` would be given."""
    return nullcontext() if name is None else replaced_forward(network.get_submodule(name), lambda features: features)


@contextmanager
def replaced_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's `forward` for a while. Unlike a wrapper module, this leaves the state dict's keys alone."""
    replaced = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if replaced:
            module.forward = replaced
