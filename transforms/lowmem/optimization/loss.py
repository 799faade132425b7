"""Compute Dice plus cross-entropy, a few voxels at a time.

The loss depends on the voxels only through four sums for each class. So each piece's logits, softmax
and one-hot target are made, summed and dropped; and made once more for their gradient. Sums also add
over micro-batches, which gives a split batch the loss of the whole one.
"""

import math
from typing import Any

import torch

from lowmem.networks.head import Head
from lowmem.volumes.geometry import slices, spans

# With MONAI's defaults, the background holds a small organ at Dice 0 for hundreds of steps.
DICE_WEIGHT = 4.0
# Only the cross-entropy counts the background. With a much lower weight, organs are found where they are not.
BACKGROUND_WEIGHT = 0.3
_SMOOTHING = 1e-5
_LOGITS_AT_ONCE = 2**21
_MOST_PIECES = 64  # each piece costs some fifty kernel launches
NOT_FINITE = (
    "The loss or its gradient is not finite. The served weights are unharmed. "
    "Lower 'learning_rate', or choose an 'intensity' that normalises the scans."
)


def class_sums(output: torch.Tensor, truth: torch.Tensor, head: Head | None) -> torch.Tensor:
    """Return the (4, classes) sums that `loss_of` needs, for the (B, 1, R, A, S) classes in `truth`.

    `output` holds the (B, classes, R, A, S) logits, or the input of `head` if there is one.
    A voxel whose class is past the network's last is ignored: it adds to no sum, and gets no gradient.
    """
    weights = (head.weight, head.bias) if head else ()
    return _PiecewiseSums.apply(output.flatten(2), truth.flatten(2), *weights)


def loss_of(sums: torch.Tensor) -> torch.Tensor:
    """Return MONAI's `DiceCELoss` with `batch`, `squared_pred`, no background in Dice, and the weights above."""
    intersection, squares, voxels, nll = sums  # the last is the negative log-likelihood
    dice = 1 - (2 * intersection[1:] + _SMOOTHING) / (squares[1:] + voxels[1:] + _SMOOTHING)
    weighted_nll, weighted_voxels = (BACKGROUND_WEIGHT * each[0] + each[1:].sum() for each in (nll, voxels))
    return DICE_WEIGHT * dice.mean() + weighted_nll / weighted_voxels.clamp(min=_SMOOTHING)


def _piece_sums(output: torch.Tensor, truth: torch.Tensor, weights: tuple[torch.Tensor, ...]) -> torch.Tensor:
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    log_probs = (Head(*weights)(output) if weights else output).log_softmax(dim=1)
    probs = log_probs.exp()
    numbers = torch.arange(log_probs.shape[1], dtype=truth.dtype, device=truth.device)
    one_hot = (truth == numbers[:, None]).to(probs.dtype)
    space, is_ignored = (0, 2), truth > numbers[-1]
    intersection = (probs * one_hot).sum(dim=space)
    squares = (probs * probs).masked_fill_(is_ignored, 0).sum(dim=space)
    return torch.stack([intersection, squares, one_hot.sum(dim=space), (-log_probs * one_hot).sum(dim=space)])


def _pieces(output: torch.Tensor, weights: tuple[torch.Tensor, ...]) -> tuple[slice, ...]:
    batch, channels, voxels = output.shape
    width = batch * max(channels, len(weights[0]) if weights else 0)
    return slices(tuple(spans(voxels, max(_LOGITS_AT_ONCE // width, math.ceil(voxels / _MOST_PIECES)))))


class _PiecewiseSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, truth: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(output, truth, *weights)
        pieces = [_piece_sums(output[..., part], truth[..., part], weights) for part in _pieces(output, weights)]
        return torch.stack(pieces).sum(dim=0)

    @staticmethod
    def backward(ctx: Any, grad_sums: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output, truth, *saved = ctx.saved_tensors
        weights = tuple(weight.detach().requires_grad_() for weight in saved)
        grad_output, grad_weights = torch.empty_like(output), [torch.zeros_like(weight) for weight in weights]
        for part in _pieces(output, weights):
            piece = output[..., part].detach().requires_grad_()
            with torch.enable_grad():
                sums = _piece_sums(piece, truth[..., part], weights)
            grad_output[..., part], *more = torch.autograd.grad(sums, (piece, *weights), grad_sums)
            for total, gradient in zip(grad_weights, more, strict=True):
                total += gradient
        return grad_output, None, *grad_weights
