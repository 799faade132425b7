"""Dice plus cross-entropy, a few voxels at a time.

The loss depends on the voxels only through four sums for each class. So each piece's logits, softmax
and one-hot target are made, summed and dropped; and made once more for their gradient. Sums also add
over micro-batches, which gives a split batch the loss of the whole one.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from lowmem.networks.head import Head
from lowmem.volumes.geometry import spans

# With MONAI's defaults, the background holds a small organ at Dice 0 for hundreds of steps.
DICE_WEIGHT = 4.0
# In the cross-entropy; Dice leaves it out. Much less, and an organ is found where it is not.
BACKGROUND_WEIGHT = 0.3
_SMOOTHING = 1e-5
_LOGITS_AT_ONCE = 2**21
_MOST_PIECES = 64  # each costs some fifty kernel launches
NOT_FINITE = (
    "The loss or its gradient is not finite. The served weights are unharmed. "
    "Lower 'learning_rate', or choose an 'intensity' that normalises the scans."
)


def class_sums(output: torch.Tensor, truth: torch.Tensor, head: Head | None) -> torch.Tensor:
    """(4, classes) sums from (B, 1, R, A, S) classes and their logits, or with a `head` that head's input.

    A voxel whose class is past the network's last is ignored: it adds to no sum, and gets no gradient.
    """
    weights = (head.weight, head.bias) if head else ()
    return _InPieces.apply(output.flatten(2), truth.flatten(2), *weights)


def loss_of(sums: torch.Tensor) -> torch.Tensor:
    """The value of MONAI's `DiceCELoss` with `batch`, `squared_pred`, no background in Dice, and the weights above."""
    shared, squares, voxels, surprise = sums
    dice = 1 - (2 * shared[1:] + _SMOOTHING) / (squares[1:] + voxels[1:] + _SMOOTHING)
    weighted_surprise, weighted_voxels = (BACKGROUND_WEIGHT * each[0] + each[1:].sum() for each in (surprise, voxels))
    return DICE_WEIGHT * dice.mean() + weighted_surprise / weighted_voxels.clamp(min=_SMOOTHING)


def _piece_sums(output: torch.Tensor, truth: torch.Tensor, weights: tuple[torch.Tensor, ...]) -> torch.Tensor:
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    log_chances = (Head(*weights)(output) if weights else output).log_softmax(dim=1)
    chances = log_chances.exp()
    numbers = torch.arange(log_chances.shape[1], dtype=truth.dtype, device=truth.device)
    one_hot = (truth == numbers[:, None]).to(chances.dtype)
    space, is_ignored = (0, 2), truth > numbers[-1]
    shared = (chances * one_hot).sum(dim=space)
    squares = (chances * chances).masked_fill_(is_ignored, 0).sum(dim=space)
    return torch.stack([shared, squares, one_hot.sum(dim=space), (-log_chances * one_hot).sum(dim=space)])


def _pieces(output: torch.Tensor, weights: tuple[torch.Tensor, ...]) -> Iterator[slice]:
    batch, channels, voxels = output.shape
    width = batch * max(channels, len(weights[0]) if weights else 0)
    for span in spans(voxels, max(_LOGITS_AT_ONCE // width, math.ceil(voxels / _MOST_PIECES))):
        yield slice(span.start, span.stop)


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, truth: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(output, truth, *weights)
        pieces = [_piece_sums(output[..., part], truth[..., part], weights) for part in _pieces(output, weights)]
        return torch.stack(pieces).sum(dim=0)

    @staticmethod
    def backward(ctx: Any, of_sums: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        output, truth, *saved = ctx.saved_tensors
        weights = tuple(weight.detach().requires_grad_() for weight in saved)
        of_output, of_weights = torch.empty_like(output), [torch.zeros_like(weight) for weight in weights]
        for part in _pieces(output, weights):
            piece = output[..., part].detach().requires_grad_()
            with torch.enable_grad():
                sums = _piece_sums(piece, truth[..., part], weights)
            of_output[..., part], *more = torch.autograd.grad(sums, (piece, *weights), of_sums)
            for total, gradient in zip(of_weights, more, strict=True):
                total += gradient
        return of_output, None, *of_weights
