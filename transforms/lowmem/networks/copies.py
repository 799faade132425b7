"""Copy a network without touching the original."""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

META = torch.device("meta")  # whose tensors have shapes but no values


def copy_to(network: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Unlike `network.to`, this cannot leave a network half moved, and dropping the copy frees the device."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.detach().to(device, copy=True)
        return torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values

    def reloaded(script: torch.jit.ScriptModule) -> torch.nn.Module:
        """A deep copy of TorchScript would copy its tensors where they lie."""
        buffer = io.BytesIO()
        torch.jit.save(script, buffer)
        return torch.jit.load(io.BytesIO(buffer.getvalue()), map_location=device)

    return _copy(network, moved, reloaded)


def shallow_copy(network: torch.nn.Module) -> torch.nn.Module:
    """Modules of its own, which can be altered, over the very same tensors."""
    return _copy(network, lambda tensor: tensor, lambda script: script)


def _copy(
    network: torch.nn.Module, of_tensor: Callable[[Any], Any], of_script: Callable[[Any], Any]
) -> torch.nn.Module:
    made: dict[int, Any] = {}
    modules = [network]
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            made[id(module)] = of_script(module)
            continue
        modules += module.children()
        for tensor in filter(torch.is_tensor, tree_leaves(vars(module))):
            if id(tensor) not in made:
                made[id(tensor)] = of_tensor(tensor)
    return copy.deepcopy(network, made)


def is_on(network: torch.nn.Module, device: torch.device) -> bool:
    return all(tensor.device == device for tensor in (*network.parameters(), *network.buffers()))
