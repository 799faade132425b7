"""Carry the ranks' log lines and the leader's progress to the process that has started them.

That process has the callbacks and draws the bars, which a line straight from a rank would tear.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, wait
from typing import Any

from lowmem.utils.progress import Progress, report_progress, reporting


class _Sender:
    """A sender is the queue of a `QueueHandler`. It holds nothing back, so a rank's last words arrive."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def put_nowait(self, message: logging.LogRecord | Progress) -> None:
        with self._lock:
            self._pipe.send(message)


@contextmanager
def sending(pipe: Connection, rank: int) -> Iterator[None]:
    """Send what this rank logs or warns of from now on and, if it is the leader, the progress in the block."""
    sender: Any = _Sender(pipe)
    logging.basicConfig(format=f"[rank {rank}] %(message)s", handlers=[QueueHandler(sender)], force=True)
    logging.captureWarnings(True)
    with nullcontext() if rank else report_progress(sender.put_nowait):
        yield


@dataclass
class _Loop:
    latest: Progress
    end: ExitStack = field(default_factory=ExitStack)
    tell: Callable[[], None] = lambda: None


@contextmanager
def receiving(pipes: Sequence[Connection]) -> Iterator[Callable[[float], object]]:
    """Give a function that waits some seconds for the ranks' messages, and treats them as this process's own."""
    with closing(_Receiver(pipes)) as receiver:
        try:
            yield receiver.receive
        except KeyboardInterrupt:  # It may have cut a message in two, so nothing more can be read.
            receiver.pipes.clear()
            raise


class _Receiver:
    def __init__(self, pipes: Sequence[Connection]) -> None:
        self.pipes = list(pipes)
        self._loops: list[_Loop] = []  # The outermost is first.

    def receive(self, seconds: float) -> bool:
        """Pass on a message from each rank that has one, and return whether any had."""
        ready = wait(self.pipes, seconds)
        for pipe in [pipe for pipe in self.pipes if pipe in ready]:
            try:
                message = pipe.recv()
            except (EOFError, OSError):  # The rank has ended.
                self.pipes.remove(pipe)
                continue
            if isinstance(message, Progress):
                self._report(message)
            elif (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)
        return bool(ready)

    def close(self) -> None:
        """Pass on what is still in the pipes, and end the loops that a dead leader has left open."""
        while self.receive(0):
            pass
        while self._loops:
            self._loops.pop().end.close()

    def _report(self, progress: Progress) -> None:
        nested = progress.nested()
        for loop, latest in zip(self._loops, nested, strict=False):
            loop.latest = latest
        if (depth := len(nested) - 1) == len(self._loops):
            self._loops.append(new := _Loop(progress))
            new.tell = new.end.enter_context(reporting(lambda: new.latest))
        elif progress.is_over:
            self._loops.pop(depth).end.close()
        else:
            self._loops[depth].tell()
