"""Report progress to callbacks, and as log lines, which reach a file, the server's log and Slicer's status alike.

Every long loop reports here, so this is also where work is cancelled.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
QUIET_SECONDS = 5.0
_LINE = re.compile(
    r"(?:\[rank \d+\] |\[\d{4}-[^\]]*\] (?:\[[^\]]*\] )*\([\w.]+:\d+\) - )?"  # as a rank or MONAI Label begins it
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
    unit: str = ""  # It is "bytes" for a download.
    outer: "Progress | None" = None  # This loop runs within that one.
    is_over: bool = False  # This is the loop's last report, whether it has finished, ended early or failed.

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


class _Listener:
    """A listener knows the loops that run in one `report_progress` block, and takes one report at a time."""

    def __init__(self, callback: Callable[[Progress], object]) -> None:
        self._callback, self._lock = callback, threading.RLock()
        self._running: list[Meter] = []  # The outermost is first.
        self._is_closed = False

    def tell(self, meter: "Meter", is_over: bool = False) -> None:
        with self._lock:
            if self._is_closed:
                return
            if meter not in self._running:
                self._running.append(meter)
            outer = None
            for each in self._running[: self._running.index(meter)]:
                outer = replace(each.progress(), outer=outer)
            if is_over:
                self._running.remove(meter)
            self._callback(replace(meter.progress(), outer=outer, is_over=is_over))

    def close(self) -> None:
        """End the loops that a traceback still holds."""
        with self._lock:
            for meter in self._running[::-1]:
                with suppress(Exception):
                    self.tell(meter, is_over=True)
            self._is_closed = True


_cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)
_listeners: ContextVar[tuple[_Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def report_progress(callback: Callable[[Progress], object]) -> Iterator[None]:
    """Call `callback` with a `Progress` when a loop in the block starts, after each step, and when it is over.

    It may be called from another thread, but never twice at once. The work waits for it, so it has to be quick.
    An exception that it raises stops the work as any error would, and leaves no partial file.
    """
    token = _listeners.set((*_listeners.get(), listener := _Listener(callback)))
    try:
        yield
    finally:
        _listeners.reset(token)
        listener.close()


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


class Meter:
    """A meter reports a loop for as long as its `with` block lasts. Most loops need only `with_progress`."""

    def __init__(self, what: str, total: int | None) -> None:
        self._what, self._total, self._done = what, total, 0
        self._listeners = _listeners.get()
        self._start = self._stepped = self._logged = time.monotonic()

    def __enter__(self) -> "Meter":
        self._tell()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for listener in self._listeners:
            with suppress(Exception) if error_type else nullcontext():  # The first error is the one to report.
                listener.tell(self, is_over=True)

    def advance(self, done: int) -> None:
        self._done, self._stepped = done, time.monotonic()
        _check_cancelled()
        self._tell()
        if self._stepped - self._logged >= QUIET_SECONDS and (self._total is None or done < self._total):
            self._logged = self._stepped
            self._log()

    def progress(self) -> Progress:
        return Progress(self._what, self._done, self._total, self._seconds_left())

    def _seconds_left(self) -> float | None:
        if self._total is None or not self._done:
            return None
        return (self._stepped - self._start) / self._done * max(self._total - self._done, 0)

    def _tell(self) -> None:
        for listener in self._listeners:
            listener.tell(self)

    def _log(self) -> None:
        if (left := self._seconds_left()) is None:
            logger.info("%s: %d so far", self._what, self._done)
        else:
            logger.info("%s: %d of %d, %s left", self._what, self._done, self._total, duration_text(left))


def with_progress(items: Iterable[T], total: int | None, what: str) -> Iterator[T]:
    """Pass `items` through, reporting the share done and the time left. Quick work logs nothing."""
    with Meter(what, total) as meter:
        for done, item in enumerate(items, start=1):
            yield item
            meter.advance(done)
