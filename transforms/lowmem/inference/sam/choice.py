"""Judge the masks that SAM 2 offers. By its own measure it is often surest of the whole body, which nobody means.

benchmarks/sam_accuracy.py measures what these rules give.
"""

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from lowmem.inference.sam.view import View
from lowmem.networks.sam import Frame
from lowmem.volumes.geometry import Box, intersection

_SIMILAR_GREY = 32  # Tissues that differ by less, of 255 levels, count as the same.
_LEAST_SHARE = 0.8  # A mask counts as uniform if it is nearly as uniform as the most uniform one.


def choose_mask(image: torch.Tensor | None, points: torch.Tensor, masks: torch.Tensor, qualities: torch.Tensor) -> int:
    """Return which of the logits `masks` follows the most clicks, and of those has the highest quality.

    With an `image`, only masks count that consist mostly of the tissues that were clicked.
    """
    clicks = points[points[:, 2] < 2]
    columns, rows = (clicks[:, :2] / 4).long().clamp(0, masks.shape[-1] - 1).T
    is_inside = clicks[:, 2] > 0
    followed = ((masks[:, rows, columns] > 0) == is_inside).sum(1)
    counts = followed == followed.max()
    if image is not None and is_inside.any():
        grey = _grey(image)
        # The median of a pixel and its four neighbours is moved neither by noise nor by an edge beside the click.
        down, right = torch.tensor([[0, 0, 0, -1, 1], [0, -1, 1, 0, 0]])[..., None]
        around = [(at[is_inside] + by).clamp(0, len(grey) - 1) for at, by in ((rows, down), (columns, right))]
        clicked = grey[around[0], around[1]].median(0).values
        is_similar = torch.zeros_like(grey, dtype=torch.bool)
        for level in clicked.round().unique():
            is_similar |= (grey - level).abs() < _SIMILAR_GREY
        shares = ((masks > 0) & is_similar).sum((1, 2)) / (masks > 0).sum((1, 2)).clamp(min=1)
        counts &= shares >= _LEAST_SHARE * shares[counts].max()
    return int(qualities.where(counts, -1).argmax())


def score_in_box(view: View, index: int, frame: Frame, box: Box) -> float:
    """Score from 0 to 1 how well a slice's mask suits as the start for `box`, which has rows and columns.

    In most slices the object is smaller than its box, and SAM 2 adds its neighbours. So a good mask fills the box,
    is of one tissue, has a sharp edge, and has a high quality.
    """
    components, count = ndimage.label(view.mask(frame.logits))
    if not count:
        return 0.0
    largest = ndimage.find_objects(components)[np.bincount(components.ravel())[1:].argmax()]
    bounds = tuple(span[part] for span, part in zip(view.shown, largest, strict=True))
    own, asked, shared = (len(rows) * len(columns) for rows, columns in (bounds, box, intersection(bounds, box)))
    grey = _grey(view.image(index))[frame.logits > 0]
    uniformity = ((grey - grey.median()).abs() < _SIMILAR_GREY).float().mean()
    stability = (frame.logits > 1).sum() / (frame.logits > -1).sum()
    return shared / (own + asked - shared) * float(uniformity * stability) * frame.quality


def _grey(image: torch.Tensor) -> torch.Tensor:
    """Bring an image to the size of the logits."""
    return functional.avg_pool2d(image[None].float(), 4)[0]
