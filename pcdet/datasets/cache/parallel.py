"""Work on many files at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pcdet.console import track
from pcdet.cpus import usable_cores
from pcdet.errors import DataError, raise_together

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """In order, with progress, and only a few results ahead.

    Threads are enough: the time goes to reading files and to kernels that release the interpreter.
    """
    threads = min(8, usable_cores())
    pool, ahead = ThreadPoolExecutor(threads), deque[Future[R]]()

    def results() -> Iterator[R]:
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)

    try:
        yield from track(results(), title, len(items))
    finally:
        pool.shutdown(cancel_futures=True)


def read_all(function: Callable[[T], R], items: Sequence[T], title: str) -> list[R]:
    """Like `in_parallel`, but one run names several bad files."""

    def attempt(item: T) -> R | DataError:
        try:
            return function(item)
        except DataError as error:
            return error

    results = list(in_parallel(attempt, items, title))
    raise_together([result for result in results if isinstance(result, DataError)])
    return [result for result in results if not isinstance(result, DataError)]
