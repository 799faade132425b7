"""Reading ahead changes nothing but the time."""

import threading
from contextlib import closing

import pytest

from lowmem.utils.prefetch import read_ahead


def test_reading_ahead_keeps_the_order_passes_errors_on_and_leaves_no_thread():
    def failing():
        yield from (None, 0, 1)
        raise EOFError

    threads, endless = set(threading.enumerate()), iter(range(99))
    with closing(read_ahead(failing())) as items:
        assert [next(items) for _ in range(3)] == [None, 0, 1]
        with pytest.raises(EOFError):
            next(items)
    with closing(read_ahead(endless)) as items:
        assert next(items) == 0
    assert next(endless) == 2
    assert set(threading.enumerate()) <= threads
