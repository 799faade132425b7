"""Draw progress bars in a terminal, in place of the log lines of progress.

tqdm lays out each bar. Its own way to the screen would be torn by `print`, by a resized window and by the other
ranks of `torchrun`. So here the cursor rests at the start of the first bar, and whoever writes erases all below it.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TextIO

from lowmem.utils import progress as plain_lines
from lowmem.utils.progress import Progress, duration_text, report_progress
from lowmem.utils.units import MIB

_DELAY_SECONDS = 0.5  # Quick work draws nothing.
_FRAME_SECONDS = 0.2
_ERASE_BELOW, _ERASE_REST_OF_LINE = "\r\x1b[J", "\x1b[K"
_WIDEST, _LEAST_BAR, _LEAST_TITLE = 120, 10, 12  # columns


@contextmanager
def progress_bars(is_leader: bool = True) -> Iterator[None]:
    """Draw the block's progress if stderr is a terminal. The other ranks only keep the leader's bars whole."""
    if not _is_ours(sys.stderr) or os.environ.get("TERM") == "dumb" or os.environ.get("TQDM_DISABLE"):
        yield
        return
    before = sys.stderr
    import_module("tqdm")  # On Windows, this wraps stderr so that old consoles understand the escape codes.
    handlers = [each for each in logging.root.handlers if isinstance(each, logging.StreamHandler)]
    terminal, screen = sys.stderr, _Screen(sys.stderr)
    around: Callable[[TextIO], Any] = partial(_Stream, screen=screen) if is_leader else _OtherRanksStream
    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(stderr := around(terminal)))
        if sys.stdout and (is_leader or sys.stdout.isatty()):  # A pipe may lead to the terminal too, through `tee`.
            stack.enter_context(redirect_stdout(around(sys.stdout)))
        for handler in handlers:
            if handler.stream in (before, terminal):
                stack.callback(handler.setStream, handler.setStream(stderr))
        stack.callback(plain_lines.logger.setLevel, plain_lines.logger.level)
        plain_lines.logger.setLevel(logging.WARNING)
        if is_leader:
            stack.enter_context(screen.drawing())
            stack.enter_context(report_progress(screen.take))
        yield


def _is_ours(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal, and not that of a shell which runs us in the background."""
    if not (stream and stream.isatty()):
        return False
    with suppress(AttributeError, OSError):  # Windows has no such jobs, and `torchrun` gives a rank its own session.
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    return True


class _Screen:
    """A thread draws the latest report, so a report costs the work next to nothing, and Ctrl+C cuts no frame."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self._lock = terminal, threading.RLock()
        self._latest: Progress | None = None
        self._idle_until = 0.0
        self._frame = ""  # as it stands on the screen
        self._is_in_a_line = False

    def take(self, progress: Progress) -> None:
        if self._latest is None:
            self._idle_until = time.monotonic() + _DELAY_SECONDS
        self._latest = progress.outer if progress.is_over else progress

    def write(self, stream: TextIO, text: str) -> int:
        with self._lock:
            if text:
                self._erase()
                self._is_in_a_line = not text.endswith("\n")
            return stream.write(text)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        over = threading.Event()

        def draw() -> None:
            while not over.wait(_FRAME_SECONDS):
                with self._lock, suppress(OSError):  # The work goes on if the terminal has been closed.
                    if not over.is_set() and _is_ours(self._terminal) and (frame := self._next_frame()) != self._frame:
                        self._show(frame)

        threading.Thread(target=draw, name="Progress bars", daemon=True).start()
        try:
            yield
        finally:
            over.set()
            with self._lock:
                self._erase()

    def _erase(self) -> None:
        if self._frame:
            self._show("")

    def _next_frame(self) -> str:
        if not (latest := self._latest) or self._is_in_a_line or time.monotonic() < self._idle_until:
            return ""
        columns, rows = os.get_terminal_size(self._terminal.fileno())
        # A line that fills the last column wraps in some terminals. One that does not know its size says 0.
        lines = bar_lines(latest, min((columns or 80) - 1, _WIDEST), self._terminal.encoding)[: rows or None]
        return f"{_ERASE_REST_OF_LINE}\n".join(lines) + "\x1b[J" + "\x1b[A" * (len(lines) - 1) + "\r"

    def _show(self, frame: str) -> None:
        self._frame = frame
        with suppress(OSError):
            self._terminal.write(f"\r{frame}" if frame else _ERASE_BELOW)
            self._terminal.flush()


class _Stream:
    """This stands in for stdout or stderr, and erases the bars before it writes. The next frame brings them back."""

    def __init__(self, stream: TextIO, screen: _Screen) -> None:
        self._stream, self._screen = stream, screen

    def write(self, text: str) -> int:
        return self._screen.write(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _OtherRanksStream:
    """This erases the leader's bars and writes a whole line in one go, so that no frame can come between."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._pending = stream, ""

    def write(self, text: str) -> int:
        lines, end, self._pending = (self._pending + text).rpartition("\n")
        if end:
            self._stream.write(f"{_ERASE_BELOW}{lines}{end}")
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def bar_lines(progress: Progress, width: int, encoding: str) -> list[str]:
    """Return a line of at most `width` columns for each loop. A narrow one gives up its bar, and then its title."""
    from tqdm import tqdm  # type: ignore[import-untyped]
    from tqdm.utils import disp_len, disp_trim  # type: ignore[import-untyped]

    *outer, innermost = progress.nested()
    loops = [*(loop for loop in outer if loop.total != 1), innermost]
    titles = [_printable(f"{loop.what}, {loop.current}" if loop.current else loop.what, encoding) for loop in loops]
    figures = [_figures(loop) for loop in loops]
    # With room for each loop's widest figures, the bars keep their length.
    widest = (replace(loop, done=max((loop.total or 0) - 1, 0), seconds_left=0) for loop in loops)
    figures_width = max(map(len, [*figures, *map(_figures, widest)]))
    room = width - len(" 100% || ") - figures_width - _LEAST_BAR
    title_width, fill = min(max(map(disp_len, titles)), room), " █" if _printable("█", encoding) == "█" else " #"
    lines = []
    for loop, title, text in zip(loops, titles, figures, strict=True):
        if loop.total and room >= _LEAST_TITLE:
            title = _shortened(title, title_width)
            title += " " * (title_width - disp_len(title))
            layout = "{desc} {percentage:3.0f}% |{bar}| " + text.ljust(figures_width)
            done = min(loop.done, loop.total)
            line = tqdm.format_meter(done, loop.total, 0, width, title, fill, bar_format=layout)
        else:
            line = f"{_shortened(title, max(width - len(text) - 2, 0))}: {text}".strip(": ")
        lines.append(disp_trim(line, width).rstrip())
    return lines


def _figures(loop: Progress) -> str:
    done, total = (f"{size / MIB:.0f}" if loop.unit == "bytes" else f"{size}" for size in (loop.done, loop.total or 0))
    unit = " MiB" if loop.unit == "bytes" else ""
    if loop.total is None:
        return f"{done}{unit} so far" if loop.done else ""
    count = "" if loop.unit == "percent" else f"{done}/{total}{unit}"
    left = "" if loop.seconds_left is None or loop.done >= loop.total else f"{duration_text(loop.seconds_left)} left"
    return ", ".join(filter(None, [count, left]))


def _printable(text: str, encoding: str) -> str:
    """Keep a file's name from moving the cursor, or from growing into escapes where the terminal lacks a letter."""
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text.encode(encoding, "replace").decode(encoding)


def _shortened(title: str, width: int) -> str:
    """Leave out the middle, since the names of scans often differ only at their ends."""
    from tqdm.utils import disp_len, disp_trim

    if disp_len(title) <= width:
        return title
    if width < 5:
        return disp_trim(title, width)
    start = disp_trim(title, (width - 3) // 2)
    return f"{start}...{disp_trim(title[::-1], width - 3 - disp_len(start))[::-1]}"
