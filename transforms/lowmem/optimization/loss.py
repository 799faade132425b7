"""Compute Dice plus cross-entropy, a few voxels at a time.

The loss depends on the voxels only through a few sums for each class. So each piece's logits, softmax
and one-hot target are made, summed and dropped; and made once more for their gradient. Sums also add
over micro-batches, which gives a split batch the loss of the whole one.
"""

import math
from collections.abc import Callable
from functools import partial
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
_Sums = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # It takes (B, outputs, N) logits and (B, 1, N) truth.


def class_sums(output: torch.Tensor, truth: torch.Tensor, head: Head | None) -> torch.Tensor:
    """Return the (4, classes) sums that `loss_of` needs, for the (B, 1, R, A, S) classes in `truth`.

    `output` holds the (B, classes, R, A, S) logits, or the input of `head` if there is one.
    A voxel whose class is past the network's last is ignored: it adds to no sum, and gets no gradient.
    """
    return _summed(_softmax_sums, output, truth, head)


def label_sums(output: torch.Tensor, truth: torch.Tensor, head: Head | None, membership: torch.Tensor) -> torch.Tensor:
    """Return the (5, labels) sums that `sigmoid_loss_of` needs. `output` and `head` are as for `class_sums`.

    Each voxel of `truth` names a column of the (labels, combinations) `membership`. That has 1 for a label that the
    voxel lies in, 0 for one that it lies outside, and -1 for one in which it is ignored.
    """
    return _summed(partial(_sigmoid_sums, membership), output, truth, head)


def loss_of(sums: torch.Tensor) -> torch.Tensor:
    """Return MONAI's `DiceCELoss` with `batch`, `squared_pred`, no background in Dice, and the weights above."""
    intersection, squares, voxels, nll = sums  # the last is the negative log-likelihood
    dice = _dice_loss(intersection[1:], squares[1:], voxels[1:])
    weighted_nll, weighted_voxels = (BACKGROUND_WEIGHT * each[0] + each[1:].sum() for each in (nll, voxels))
    return dice + weighted_nll / weighted_voxels.clamp(min=_SMOOTHING)


def sigmoid_loss_of(sums: torch.Tensor) -> torch.Tensor:
    """Return MONAI's `DiceLoss` with `sigmoid`, `batch` and `squared_pred`, weighted, plus the binary cross-entropy."""
    intersection, squares, voxels, nll, counted = sums
    return _dice_loss(intersection, squares, voxels) + nll.sum() / counted.sum().clamp(min=_SMOOTHING)


def _dice_loss(intersection: torch.Tensor, squares: torch.Tensor, voxels: torch.Tensor) -> torch.Tensor:
    return DICE_WEIGHT * (1 - (2 * intersection + _SMOOTHING) / (squares + voxels + _SMOOTHING)).mean()


def _summed(sums_of: _Sums, output: torch.Tensor, truth: torch.Tensor, head: Head | None) -> torch.Tensor:
    weights = (head.weight, head.bias) if head else ()
    return _PiecewiseSums.apply(sums_of, output.flatten(2), truth.flatten(2), *weights)


def _logits(output: torch.Tensor, weights: tuple[torch.Tensor, ...]) -> torch.Tensor:
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    return Head(*weights)(output) if weights else output


def _sigmoid_sums(membership: torch.Tensor, logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    states = membership.to(logits.dtype).index_select(1, truth.flatten())
    states = states.view(len(membership), len(truth), -1).transpose(0, 1)
    inside, counted = states.clamp(min=0), (states + 1).clamp_(max=1)
    probs = logits.sigmoid() * counted
    nll = torch.nn.functional.binary_cross_entropy_with_logits(logits, inside, reduction="none") * counted
    return torch.stack([each.sum(dim=(0, 2)) for each in (probs * inside, probs * probs, inside, nll, counted)])


def _softmax_sums(logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    log_probs = logits.log_softmax(dim=1)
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
    def forward(
        ctx: Any, sums_of: _Sums, output: torch.Tensor, truth: torch.Tensor, *weights: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(output, truth, *weights)
        ctx.sums_of = sums_of
        pieces = [sums_of(_logits(output[..., part], weights), truth[..., part]) for part in _pieces(output, weights)]
        return torch.stack(pieces).sum(dim=0)

    @staticmethod
    def backward(ctx: Any, grad_sums: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output, truth, *saved = ctx.saved_tensors
        weights = tuple(weight.detach().requires_grad_() for weight in saved)
        grad_output, grad_weights = torch.empty_like(output), [torch.zeros_like(weight) for weight in weights]
        for part in _pieces(output, weights):
            piece = output[..., part].detach().requires_grad_()
            with torch.enable_grad():
                sums = ctx.sums_of(_logits(piece, weights), truth[..., part])
            grad_output[..., part], *more = torch.autograd.grad(sums, (piece, *weights), grad_sums)
            for total, gradient in zip(grad_weights, more, strict=True):
                total += gradient
        return None, grad_output, None, *grad_weights
