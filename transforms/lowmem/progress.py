"""Progress as log lines, which reach the terminal, the server's log and Slicer's status alike."""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
QUIET_SECONDS = 5.0


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def with_progress(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Pass `items` through, logging the share done and the time left. Quick work logs nothing."""
    start = last = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now - last >= QUIET_SECONDS and done < total:
            last = now
            logger.info("%s: %d of %d, %s left", what, done, total, clock((now - start) / done * (total - done)))
