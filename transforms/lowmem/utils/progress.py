"""Report progress to callbacks, and as log lines, which reach a file, the server's log and Slicer's status alike.

Every long loop reports here, so this is also where work is cancelled.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile
from typing import TypeVar

from lowmem.utils.units import MIB

logger = logging.getLogger(__name__)

T = TypeVar("T")
QUIET_SECONDS = 5.0
_LINE = re.compile(
    r"(?:\[\d{4}-[^\]]*\] (?:\[[^\]]*\] )*\([\w.]+:\d+\) - )?(?:\[rank \d+\] )?"  # MONAI Label's prefix, and a rank's
    r"(?P<what>.+): (?P<done>\d+) (?:so far|of (?P<total>\d+), "
    r"(?:(?P<days>\d+) days?, )?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d) left)"
)


@dataclass(frozen=True)
class Progress:
    """A callback gets this account of a loop when the loop starts, after each of its steps, and when it is over."""

    what: str
    done: int
    total: int | None  # It is None if the end cannot be known in advance.
    seconds_left: float | None  # It is None while there is nothing to estimate it from.
    unit: str = ""  # It is "bytes" for a download, "percent" for a Train, and otherwise empty.
    outer: "Progress | None" = None  # This loop runs within that one.
    is_over: bool = False  # This is the loop's last report, whether it has finished, ended early or failed.
    current: str = ""  # Some loops name the step that they are in, such as "part 2".

    def nested(self) -> list["Progress"]:
        """List this loop and those around it, the outermost first."""
        return [*(self.outer.nested() if self.outer else ()), self]

    @classmethod
    def from_line(cls, text: str) -> "Progress | None":
        """Read a line of the log back, or return None if it is no line of progress."""
        if not (match := _LINE.fullmatch(text.strip())):
            return None
        if match["total"] is None:
            return cls(match["what"], int(match["done"]), None, None)
        left = timedelta(**{unit: int(match[unit] or 0) for unit in ("days", "hours", "minutes", "seconds")})
        return cls(match["what"], int(match["done"]), int(match["total"]), left.total_seconds())


class CancelledError(Exception):
    """The work was stopped because nobody waits for its result any more."""


Describe = Callable[[], Progress]


class _Listener:
    """A listener knows the loops that run in one `report_progress` block, and takes one report at a time."""

    def __init__(self, callback: Callable[[Progress], object]) -> None:
        self._callback, self._lock, self._process = callback, threading.RLock(), os.getpid()
        self._running: dict[object, Describe] = {}  # The outermost is first.
        self._is_closed = self._has_failed = False

    def tell(self, loop: object, describe: Describe, is_over: bool = False) -> None:
        if os.getpid() != self._process:  # A DataLoader has forked, perhaps while another thread held the lock.
            return
        with self._lock:
            if self._is_closed:
                return
            self._running[loop], outer = describe, None
            for other in takewhile(lambda other: other is not loop, self._running):
                outer = replace(self._running[other](), outer=outer)
            if is_over:
                del self._running[loop]
            self._call(replace(describe(), outer=outer, is_over=is_over))

    def close(self) -> None:
        """End the loops that a traceback still holds."""
        with self._lock:
            for loop, describe in list(self._running.items())[::-1]:
                self.tell(loop, describe, is_over=True)
            self._is_closed = True

    def _call(self, progress: Progress) -> None:
        try:
            self._callback(progress)
        except Exception:  # Passed on, it would end hours of training, or be taken for a fault of a scan or a download.
            if not self._has_failed:
                logger.exception("The callback of report_progress has failed. The work goes on.")
            self._has_failed = True
        except BaseException:
            self._is_closed = True
            raise


_cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)
_listeners: ContextVar[tuple[_Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def report_progress(callback: Callable[[Progress], object]) -> Iterator[None]:
    """Call `callback` with a `Progress` when a loop in the block starts, after each step, and when it is over.

    It may be called from another thread, but never twice at once. The work waits for it, so it has to be quick.
    If it raises an exception, the first is logged, and the work goes on. To stop the work, raise `KeyboardInterrupt`.
    """
    token = _listeners.set((*_listeners.get(), listener := _Listener(callback)))
    try:
        yield
    finally:
        _listeners.reset(token)
        listener.close()


@contextmanager
def reporting(describe: Describe) -> Iterator[Callable[[], None]]:
    """Report a loop that works out its own figures, and log nothing. Call what this gives after each step.

    `describe` is also asked at each step of the loops within, so its time left can follow them.
    """
    listeners, loop = _listeners.get(), object()

    def tell(is_over: bool = False) -> None:
        for listener in listeners:
            listener.tell(loop, describe, is_over)

    try:
        tell()
        yield tell
    finally:
        tell(is_over=True)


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


def log_progress(progress: Progress) -> None:
    """Log the line that `Progress.from_line` reads."""
    what, done, total = progress.what, progress.done, progress.total
    if progress.unit == "bytes":
        what, done, total = f"{what} (MiB)", done // MIB, total and -(-total // MIB)
    if progress.seconds_left is None:
        logger.info("%s: %d so far", what, done)
    else:
        logger.info("%s: %d of %d, %s left", what, done, total, duration_text(progress.seconds_left))


class _Count:
    """A count takes the steps that are left to last as long as those that it has timed."""

    def __init__(self, first: Progress) -> None:
        self._first, self._done = first, first.done
        self._start = self._stepped = self._logged = time.monotonic()

    def add(self, steps: int) -> None:
        self._done, self._stepped = self._done + steps, time.monotonic()

    def describe(self) -> Progress:
        total, timed, left = self._first.total, self._done - self._first.done, None
        if total is not None and timed > 0:
            step = (self._stepped - self._start) / timed
            left = max(step * (total - self._done) - min(time.monotonic() - self._stepped, step), 0.0)
        return replace(self._first, done=self._done, seconds_left=left)

    def log_if_due(self) -> None:
        total = self._first.total
        if self._stepped - self._logged >= QUIET_SECONDS and (total is None or self._done < total):
            self._logged = self._stepped
            log_progress(self.describe())


@contextmanager
def counting(what: str, total: int | None, unit: str = "", done: int = 0) -> Iterator[Callable[[int], None]]:
    """Report and log a loop that has taken `done` steps before. Call what this gives with the number of new ones."""
    count = _Count(Progress(what, done, total, None, unit))
    with reporting(count.describe) as tell:

        def advance(steps: int) -> None:
            count.add(steps)
            _check_cancelled()
            tell()
            count.log_if_due()

        yield advance


def with_progress(items: Iterable[T], total: int | None, what: str) -> Iterator[T]:
    """Pass `items` through, reporting the share done and the time left. Quick work logs nothing."""
    with counting(what, total) as advance:
        for item in items:
            yield item
            advance(1)
