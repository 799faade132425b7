"""Work ahead of a consumer, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """`map(function, items)`, with up to `workers` results being prepared while the last one is used.

    Workers are threads. Decompression and tensor arithmetic release the GIL, and unlike a process a
    thread needs no torch of its own (some 400 MB where workers are spawned) and dies with its parent.
    Close the generator: the garbage collector may do so in a worker, which cannot wait for itself.
    """
    if workers == 0:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="lowmem") as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """`items`, of which a thread makes the next while the last one is used. Close the generator."""
    with ThreadPoolExecutor(1, thread_name_prefix="lowmem") as pool:
        following = pool.submit(list, islice(items, 1))
        while found := following.result():
            following = pool.submit(list, islice(items, 1))
            yield found.pop()
