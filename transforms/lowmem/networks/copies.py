"""Copy a network without touching the original."""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

META = torch.device("meta")  # Its tensors have shapes but no values.


def copy_to(network: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Return a copy on `device`, which is freed when dropped. `network.to` could leave a network half moved."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.detach().to(device, copy=True)
        return torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values

    def reloaded(script: torch.jit.ScriptModule) -> torch.nn.Module:
        """Save and load TorchScript, since a deep copy would copy its tensors on the device where they are."""
        return torch.jit.load(io.BytesIO(script.save_to_buffer()), map_location=device)

    return _copy(network, moved, reloaded)


def shallow_copy(network: torch.nn.Module) -> torch.nn.Module:
    """Copy the modules, so that they can be altered, but share the tensors."""
    return _copy(network, lambda tensor: tensor, lambda script: script)


def _copy(network: torch.nn.Module, copy_tensor: Callable, copy_script: Callable) -> torch.nn.Module:
    memo: dict[int, Any] = {}
    modules = [network]
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            memo[id(module)] = copy_script(module)
            continue
        modules += module.children()
        for tensor in filter(torch.is_tensor, tree_leaves(vars(module))):
            if id(tensor) not in memo:
                memo[id(tensor)] = copy_tensor(tensor)
    return copy.deepcopy(network, memo)


def is_on(network: torch.nn.Module, device: torch.device) -> bool:
    return all(tensor.device == device for tensor in (*network.parameters(), *network.buffers()))
