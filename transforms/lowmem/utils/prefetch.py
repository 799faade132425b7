"""Work ahead of a consumer, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from threading import Thread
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

    def fetch(following: Future[list[T]]) -> None:
        try:
            following.set_result(list(islice(items, 1)))
        except BaseException as error:
            following.set_exception(error)

    def started() -> tuple[Thread, Future[list[T]]]:
        following: Future[list[T]] = Future()
        # Not an executor's thread: those are refused once the main thread has ended.
        (thread := Thread(target=fetch, args=(following,), name="lowmem")).start()
        return thread, following

    thread, following = started()
    try:
        while found := following.result():
            thread.join()
            thread, following = started()
            yield found.pop()
    finally:
        thread.join()
