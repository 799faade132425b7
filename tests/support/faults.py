"""Limit what a process may use, and pretend that the disk is nearly full."""

import shutil
import signal
import sys
from contextlib import contextmanager

import psutil
import pytest

from lowmem.utils.units import MIB

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


@contextmanager
def limited(name, value):
    process, limit = psutil.Process(), getattr(psutil, name)
    before, handler = process.rlimit(limit), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    process.rlimit(limit, (value, before[1]))
    try:
        yield
    finally:
        process.rlimit(limit, before)
        signal.signal(signal.SIGXFSZ, handler)


def free_disk(monkeypatch, free):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=16 * MIB + free()))
