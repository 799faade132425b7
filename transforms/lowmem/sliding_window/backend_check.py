"""Trust the CPU's back end only once it has given torch's output for a part of a real window."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lowmem.errors import BackendError
from lowmem.sliding_window.predictors import Predictor

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # This is a share of the largest output. Rounding stays some fifty times below it.
_trusted: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


class CheckedPredictor:
    """This predictor runs `network` on the back end. It raises `BackendError` if that fails or differs from torch.

    `predictor_of` makes a predictor of the network, or of its copy with the back end's kernels.
    """

    def __init__(self, network: torch.nn.Module, predictor_of: Callable[[torch.nn.Module], Predictor]) -> None:
        with _blaming_the_backend():
            from lowmem.networks.backend.layers import with_winograd  # This loads LLVM.

            self._fast = predictor_of(with_winograd(network))
        self.head = self._fast.head
        self._network, self._predictor_of = network, predictor_of
        self._is_checked = False

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        if self._network not in _trusted:
            window = windows[:1]
            if (part := _middle(window).flatten(2)).ne(part[..., :1]).any():
                self._check(window)
                _trusted.add(self._network)
            elif not self._is_checked:  # A norm can blow the rounding of a blank part up to any size, in torch too.
                self._check(window + torch.randn(window.shape, generator=torch.Generator().manual_seed(0)))
        with _blaming_the_backend():
            return self._fast(windows)

    def _check(self, window: torch.Tensor) -> None:
        plain, part = self._predictor_of(self._network), _middle(window)
        try:
            expected = plain(part.clone())
        except Exception:  # A network may refuse another size than its own in any way. A real fault recurs.
            expected = plain((part := window).clone())
        with _blaming_the_backend():
            found = self._fast(part.clone())
        scale = expected.abs().amax()
        difference = expected.sub_(found).abs_().amax()
        # Where torch gives NaN too, the weights are at fault, and the loop says so.
        if scale.isfinite() and not difference <= _TOLERANCE * scale:
            raise BackendError(f"its output differs from torch's by {difference / scale:.2%}")
        logger.debug("The back end's output differs from torch's by %.1e.", difference / scale)
        self._is_checked = True


@contextmanager
def _blaming_the_backend() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A network may fail in any way on features that have their channels last.
        raise BackendError(str(error.__cause__ or error) or type(error).__name__) from error


def _middle(windows: torch.Tensor) -> torch.Tensor:
    """Return a part of at most half the size, which a U-Net that leaves 4 voxels of a side can halve as often."""
    for axis, size in enumerate(windows.shape[2:], start=2):
        side = size & -size  # This is the largest power of two that divides it.
        side = max(2 * min(side, 1 << max(size.bit_length() - 3, 0)), min(size, 16))
        if side < size:
            windows = windows.narrow(axis, (size - side) // 2, side)
    return windows
