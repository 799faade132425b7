"""Run the checks one after another, and print their report as it grows."""

import logging
import os
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

from lowmem.doctor import check_torch
from lowmem.errors import LowmemError
from lowmem.selftest.machine import describe_machine
from lowmem.selftest.outcomes import FailedError, SkippedError
from lowmem.selftest.redaction import redact
from lowmem.utils.progress import duration_text

_MOST_LINES = 8  # of a failed check's traceback, and of its warnings
_MOST_CHARACTERS = 800  # of one message


class Report:
    """A report prints each result without names and paths, and counts the results."""

    def __init__(self, log: list[logging.LogRecord]) -> None:
        self.counts: Counter[str] = Counter()
        self._log = log

    def check(self, name: str, check: Callable[[], str]) -> None:
        """Print what `check` returns or raises."""
        self._log.clear()
        details: list[str] = []
        try:
            status, text = "ok", check()
        except SkippedError as reason:
            status, text = "skip", str(reason)
        except FailedError as fault:
            status, text = "FAIL", str(fault)
        except Exception as error:  # Whatever goes wrong belongs in the report, and must not stop the other checks.
            status, text = "FAIL", f"{type(error).__name__}: {error}"
            frames = traceback.extract_tb(error.__traceback__)[1:][-_MOST_LINES:]
            details = [f"at {Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames]
        if status == "FAIL":
            details += [f"warning: {record.getMessage()}" for record in self._log[-_MOST_LINES:]]
        self.counts[status] += 1
        print(f"{status:<5} {name}: {_one_line(text)}", *map(_one_line, details), sep="\n      ", flush=True)


def run_selftest(device: str) -> bool:
    """Print the report, and return whether no check has failed. `device` is a value of that setting."""
    start, figures = time.monotonic(), list[str]()
    print("lowmem selftest uses synthetic scans alone, and takes up to five minutes.\n", flush=True)
    with _captured_warnings() as log, _temporary_folder() as folder:
        print(*map(redact, describe_machine()), "", sep="\n", flush=True)
        report = Report(log)
        checks: dict[str, Callable[[], str]] = {}

        def import_checks() -> str:
            # These import torch and MONAI, which may be what is broken.
            from lowmem.selftest.checks import Checks
            from lowmem.selftest.jobs import Jobs

            checks.update(Checks(Jobs(folder), device, figures).by_name())
            return "All that Run and Train need is there."

        report.check("Torch", _check_torch)
        report.check("Imports", import_checks)
        for name, check in checks.items():
            report.check(name, check)
    if figures:
        print("\nThese figures are for information, and fail no check.", *figures, sep="\n")
    passed, failed, skipped = (report.counts[status] for status in ("ok", "FAIL", "skip"))
    print(f"\n{passed} passed, {failed} failed and {skipped} skipped in {duration_text(time.monotonic() - start)}.")
    return not failed


def _check_torch() -> str:
    findings = list(check_torch(try_gpus=False))
    if faults := [f"{each.text} Mend it with: {each.remedy}" for each in findings if each.is_fault]:
        raise FailedError(" ".join(faults))
    return " ".join(each.text for each in findings)


def _one_line(text: str) -> str:
    """Redact the text before it is cut, since half of a name would not be recognised."""
    line = " ".join(redact(text).split())
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}…"


@contextmanager
def _captured_warnings() -> Iterator[list[logging.LogRecord]]:
    """Keep the log and Python's warnings off the terminal, where they would be pasted with their paths."""
    root, handler = logging.getLogger(), BufferingHandler(capacity=10_000)
    handler.setLevel(logging.WARNING)
    before, root.handlers = root.handlers, [handler]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: root.warning("%s", message)
            yield handler.buffer
    finally:
        root.handlers = before


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """Yield a folder that also takes the caches which torch and Matplotlib make when they are imported."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="lowmem-", ignore_cleanup_errors=True)
    except OSError as error:
        raise LowmemError(f"No temporary folder can be made ({error.strerror}). Set TMPDIR to another.") from error
    unset = {"TORCHINDUCTOR_CACHE_DIR", "MPLCONFIGDIR"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, folder.name))
    try:
        with folder:
            yield Path(folder.name)
    finally:
        for name in unset:
            os.environ.pop(name, None)
