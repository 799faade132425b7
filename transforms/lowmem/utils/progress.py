"""Report progress as log lines, which reach the terminal, the server's log and Slicer's status alike.

Every long loop reports here, so this is also where work is cancelled.
"""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
QUIET_SECONDS = 5.0
_cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)


class CancelledError(Exception):
    """The work was stopped because nobody waits for its result any more."""


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Raise `CancelledError` at the next step of any `with_progress` loop in the block, once `event` is set."""
    token = _cancel.set(event)
    try:
        _check_cancelled()
        yield
    finally:
        _cancel.reset(token)


def _check_cancelled() -> None:
    if (event := _cancel.get()) and event.is_set():
        raise CancelledError


def duration_text(seconds: float) -> str:
    """Format a duration as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def with_progress(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Pass `items` through, logging the share done and the time left. Quick work logs nothing."""
    start = last = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        _check_cancelled()
        now = time.monotonic()
        if now - last >= QUIET_SECONDS and done < total:
            last = now
            left = duration_text((now - start) / done * (total - done))
            logger.info("%s: %d of %d, %s left", what, done, total, left)
