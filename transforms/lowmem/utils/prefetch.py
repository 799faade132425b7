"""Work ahead of a consumer, in order and in bounded memory. The threads report progress where their caller does."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice
from threading import Thread
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Yield `map(function, items)`, preparing up to `workers` results while the caller uses the last one.

    Workers are threads. Decompression and tensor arithmetic release the GIL, and unlike a process a thread needs no
    torch of its own (some 400 MB where workers are spawned) and dies with its parent. The caller must close the
    generator, or the garbage collector may do so in a worker, which cannot wait for itself.
    """
    if workers == 0:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="lowmem") as pool:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield `items`, fetching the next in a thread while the last one is used. The caller must close the generator."""

    def fetch(next_item: Future[list[T]]) -> None:
        try:
            next_item.set_result(list(islice(items, 1)))
        except BaseException as error:
            next_item.set_exception(error)

    def start_fetch() -> tuple[Thread, Future[list[T]]]:
        next_item: Future[list[T]] = Future()
        # An executor would refuse to start a thread once the main thread has ended.
        (thread := Thread(target=copy_context().run, args=(fetch, next_item), name="lowmem")).start()
        return thread, next_item

    thread, next_item = start_fetch()
    try:
        while found := next_item.result():
            thread.join()
            thread, next_item = start_fetch()
            yield found.pop()
    finally:
        thread.join()
