"""Copy a network to another device."""

import copy

import torch

META = torch.device("meta")  # whose tensors have shapes but no values


def copy_to(network: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """Unlike `network.to`, this cannot leave a network half moved, and dropping the copy frees the device."""
    copies = {}
    for module in network.modules():
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
        for tensor in filter(torch.is_tensor, own):
            if id(tensor) not in copies:
                moved = tensor.detach().to(device, copy=True)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                copies[id(tensor)] = torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
    return copy.deepcopy(network, copies)


def is_on(network: torch.nn.Module, device: torch.device) -> bool:
    return all(tensor.device == device for tensor in (*network.parameters(), *network.buffers()))
