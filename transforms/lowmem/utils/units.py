"""Format amounts of memory and disk space."""

import math

MIB = 2**20
GIB = 2**30


def size_text(size: float) -> str:
    """Format `size` bytes for a message. It is rounded up, so that the text is enough when it is typed as a budget."""
    if size >= GIB:
        return f"{math.ceil(size / GIB * 100) / 100:.2f} GiB"
    return f"{math.ceil(size / MIB)} MiB" if size >= MIB else f"{math.ceil(size / 1024)} KiB"
