"""Remember the server's waiting, running and recent Runs, for the pages. A restart forgets them."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException

from lowmem.memory.job import Job, watching_jobs
from lowmem.utils.progress import CancelledError, Progress, cancelled_by, report_progress

_MOST_RECENT = 200  # Each click is a Run.


@dataclass(eq=False)
class RunRecord:
    """The Run's thread writes this record, and any other may read it or set `cancel`."""

    scan: str
    model: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: str = "waiting"  # then "running", and "done", "stopped" or "failed"
    start_ts: float = field(default_factory=time.time)
    seconds: float = 0
    progress: Progress | None = None
    job: Job[Any] | None = None  # while it runs
    memory: Mapping[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str = ""
    cancel: threading.Event = field(default_factory=threading.Event)

    def note_progress(self, progress: Progress) -> None:
        self.progress = progress.outer if progress.is_over else progress


class RunRecords:
    def __init__(self) -> None:
        self._unfinished: dict[str, RunRecord] = {}
        self._finished: deque[RunRecord] = deque(maxlen=_MOST_RECENT)
        self._current: ContextVar[RunRecord | None] = ContextVar("run", default=None)

    def add(self, scan: str, model: str) -> RunRecord:
        run = RunRecord(scan, model)
        self._unfinished[run.id] = run
        return run

    def unfinished(self) -> list[RunRecord]:
        """Return the Runs in the order of their turns."""
        return [run for run in list(self._unfinished.values()) if run.state == "running" or not run.cancel.is_set()]

    def recent(self) -> list[RunRecord]:
        """Return the Runs that have ended, the latest first."""
        return list(self._finished.copy())

    @contextmanager
    def running(self, run: RunRecord) -> Iterator[None]:
        """Record how the block goes and how it ends, and end it with `CancelledError` once `run.cancel` is set."""
        run.state, run.start_ts, token = "running", time.time(), self._current.set(run)
        try:
            with (
                cancelled_by(run.cancel),
                report_progress(run.note_progress),
                watching_jobs(lambda job: setattr(run, "job", job)),
            ):
                yield
            run.state = "done"
        except CancelledError:
            run.state = "stopped"
            raise
        except Exception as error:
            run.state, run.error = "failed", str(error.detail) if isinstance(error, HTTPException) else repr(error)
            raise
        finally:
            self._current.reset(token)
            run.job, run.seconds = None, time.time() - run.start_ts
            self._finished.appendleft(run)
            del self._unfinished[run.id]

    def note_reply(self, reply: Mapping[str, Any]) -> None:
        """Keep the warnings and the memory of the Run in this thread. A batch's process has no record."""
        if run := self._current.get():
            run.warnings, run.memory = list(reply.get("warnings", ())), reply.get("memory", {})


runs = RunRecords()
