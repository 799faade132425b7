"""Amounts of memory."""

import math

MIB = 2**20
GIB = 2**30


def size_text(size: float) -> str:
    """Rounded up, so that a budget of this text holds `size` bytes."""
    if size >= GIB:
        return f"{math.ceil(size / GIB * 100) / 100:.2f} GiB"
    return f"{math.ceil(size / MIB)} MiB" if size >= MIB else f"{math.ceil(size / 1024)} KiB"
