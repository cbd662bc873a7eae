"""Working on several items of a stream at once."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(work: Callable[[_Item], _Result], items: Iterator[_Item], workers: int) -> Iterator[_Result]:
    """`map` on `workers` threads, in order. It reads two items ahead for each, so that a slow one idles no worker."""
    first = list(itertools.islice(items, min(workers, 2)))
    if len(first) < 2:
        yield from map(work, itertools.chain(first, items))
        return
    started: deque[Future[_Result]] = deque()
    pool = ThreadPoolExecutor(workers, "hcedge")
    try:
        for item in itertools.chain(first, items):
            started.append(pool.submit(work, item))
            while started and (started[0].done() or len(started) >= 2 * workers):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
