"""Work on many files at once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pcdet.console import track
from pcdet.cpus import usable_cores
from pcdet.errors import DataError, raise_together

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 8


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
    """Map a function over items on several threads, with a progress bar.

    Threads are enough: the time goes to reading files and to kernels that release the interpreter. They work only a
    few items ahead of the caller, so that large results do not pile up in memory.

    Args:
        function: Takes one item. It must be safe to call from several threads.
        items: What to work on.
        title: The label of the progress bar.

    Yields:
        The results, in the order of `items`.
    """
    threads = min(_MAX_THREADS, usable_cores())
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()

    def results() -> Iterator[Result]:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()

    try:
        yield from track(results(), title, len(items))
    finally:
        pool.shutdown(cancel_futures=True)


def read_all(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """Like `in_parallel`, but it goes on after a bad file, so that one run names several of them.

    Raises:
        DataError: The first one that `function` raised, with a line for each of the next few.
    """

    def attempt(item: Item) -> Result | DataError:
        try:
            return function(item)
        except DataError as error:
            return error

    results = []
    errors = []
    for outcome in in_parallel(attempt, items, title):
        if isinstance(outcome, DataError):
            errors.append(outcome)
        else:
            results.append(outcome)
    raise_together(errors)
    return results
