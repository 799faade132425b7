"""Update the kernels of the inner convolutions with Muon, and all other weights with AdamW.

Muon makes the singular values of a kernel's update alike, so a short run also learns what the gradient holds only
faintly. Its updates are scaled to the size of AdamW's, so that one learning rate serves both. Torch's own Muon takes
neither kernels nor a GPU without bf16.
"""

import math
from typing import Any

import torch

_BETAS = (0.9, 0.97)  # the usual 0.999 remembers more steps than a short run has
_MOMENTUM = 0.9
_KERNEL_DECAY = 0.1
_ADAM_STEP = 0.2  # the root mean square of AdamW's updates, for a learning rate of 1
_FEWEST_CHANNELS = 8
# Five rounds of this odd polynomial take every singular value from 0.002 to 1 to about 1 (Jordan et al., 2024).
_POLYNOMIAL, _ROUNDS = (3.4445, -4.7750, 2.0315), 5


def muon_kernels(network: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [each for each in network.parameters() if each.requires_grad and _is_kernel(each)]


def _is_kernel(weight: torch.Tensor) -> bool:
    return weight.ndim == 5 and min(weight.shape[:2]) >= _FEWEST_CHANNELS and max(weight.shape[2:]) > 1


def muon_update(gradient: torch.Tensor, momentum: torch.Tensor) -> torch.Tensor:
    """Return Muon's orthogonalised update of a kernel, with Nesterov momentum. Neither argument is changed."""
    matrix = gradient.lerp(momentum, _MOMENTUM**2).flatten(1)
    is_tall = len(matrix) > matrix.shape[1]
    matrix = matrix.div_(matrix.norm() + 1e-12).T if is_tall else matrix.div_(matrix.norm() + 1e-12)
    first, third, fifth = _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first)
    matrix.mul_(_ADAM_STEP * math.sqrt(max(matrix.shape)))
    return (matrix.T if is_tall else matrix).reshape(gradient.shape)


class Optimizer:
    """This optimiser allocates nothing once a step has begun to change its state, so no step can fail half done."""

    def __init__(self, network: torch.nn.Module, stored: dict[str, Any] | None = None) -> None:
        self._kernels = muon_kernels(network)
        self._updates = [torch.empty_like(kernel) for kernel in self._kernels]
        self._momenta = [torch.zeros_like(kernel) for kernel in self._kernels]
        others = [each for each in network.parameters() if each.requires_grad and not _is_kernel(each)]
        self._adam = torch.optim.AdamW([{"params": others}], betas=_BETAS, weight_decay=1e-5, fused=True)
        if stored:
            for momentum, kept in zip(self._momenta, stored["momenta"], strict=True):
                momentum.copy_(kept)
        zeros = torch.zeros_like
        state = (stored or {}).get("adam") or {
            number: {"step": torch.zeros(()), "exp_avg": zeros(each), "exp_avg_sq": zeros(each)}
            for number, each in enumerate(others)
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict()["state"], "momenta": self._momenta}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        states = zip(self._kernels, self._momenta, self._updates, strict=True)
        used = [(kernel, kernel.grad, *state) for kernel, *state in states if kernel.grad is not None]
        for _, gradient, momentum, update in used:
            update.copy_(muon_update(gradient, momentum))
        for kernel, gradient, momentum, update in used:
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            kernel.mul_(1 - learning_rate * _KERNEL_DECAY).sub_(update, alpha=learning_rate)
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
