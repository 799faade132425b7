"""Find exact percentiles of any number of values, in two passes and a few megabytes."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

_HALF = 2**16
_SIGN = np.uint32(2**31)


def percentiles(tiles: Callable[[], Iterable[np.ndarray]], wanted: Sequence[float]) -> list[float]:
    """Return what `np.percentile` would for finite float32 values. Each pass finds half the bits of the answers."""
    upper = sum(np.bincount(_keys(tile) >> 16, minlength=_HALF) for tile in tiles())
    ends = np.cumsum(upper)
    places = [share / 100 * (int(ends[-1]) - 1) for share in wanted]
    bins = {rank: int(np.searchsorted(ends, rank, "right")) for at in places for rank in (int(at), math.ceil(at))}
    lower = {each: np.zeros(_HALF, np.int64) for each in bins.values()}
    for keys in map(_keys, tiles()):
        tops = keys >> 16
        for each, counts in lower.items():
            counts += np.bincount(keys[tops == each] & (_HALF - 1), minlength=_HALF)

    def value(rank: int) -> float:
        each = bins[rank]
        within = np.searchsorted(np.cumsum(lower[each]), rank - (ends[each] - lower[each].sum()), "right")
        key = np.uint32(each * _HALF + within)
        return float((key ^ _SIGN if key & _SIGN else ~key).view(np.float32))

    return [value(int(at)) + at % 1 * (value(math.ceil(at)) - value(int(at))) for at in places]


def _keys(values: np.ndarray) -> np.ndarray:
    """Map floats to unsigned integers that sort in the same order."""
    bits = np.ascontiguousarray(values, np.float32).ravel().view(np.int32)
    return ((bits >> 31).view(np.uint32) | _SIGN) ^ bits.view(np.uint32)
