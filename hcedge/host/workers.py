"""Working on several items of a stream at once, with results in the stream's order."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_ITEMS_AHEAD_PER_WORKER = 2  # With a second item waiting for each worker, one slow item leaves none of them idle.


def map_in_threads(
    work: Callable[[_Item], _Result],
    items: Iterator[_Item],
    workers: int,
    weigh: Callable[[_Item], float] = lambda _: 1,
) -> Iterator[_Result]:
    """Do as `map` does, on `workers` threads. A stream of one item is worked on by the caller's own thread.

    `weigh` may count a small item as a fraction of one, so that more such items are read ahead.
    """
    source = HeldBack(items)
    first = list(itertools.islice(source, min(workers, 2)))
    if len(first) < 2:
        yield from map(work, itertools.chain(first, source))
    else:
        with ThreadPoolExecutor(workers, "hcedge") as pool:
            started = ((pool.submit(work, item), weigh(item)) for item in itertools.chain(first, source))
            yield from results_in_order(started, _ITEMS_AHEAD_PER_WORKER * workers)
    source.raise_failure()


def results_in_order(started: Iterable[tuple[Future[_Result], float]], room: float) -> Generator[_Result, None, None]:
    """Yield the futures' results. Each comes with a weight, and no more are taken while those in hand weigh `room`.

    If the caller stops early, the futures in hand are cancelled.
    """
    in_hand: deque[tuple[Future[_Result], float]] = deque()
    try:
        for future, weight in started:
            in_hand.append((future, weight))
            room -= weight
            while in_hand and (room <= 0 or in_hand[0][0].done()):
                room += in_hand[0][1]
                yield in_hand.popleft()[0].result()
        while in_hand:
            yield in_hand.popleft()[0].result()
    finally:
        for future, _ in in_hand:
            future.cancel()


class HeldBack(Generic[_Item]):
    """An iterator that ends where its source raises, so that the work on earlier items can be finished first."""

    def __init__(self, source: Iterator[_Item]) -> None:
        self._source = source
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[_Item]:
        return self

    def __next__(self) -> _Item:
        try:
            return next(self._source)
        except StopIteration:
            raise
        except Exception as error:
            self._source, self._failure = iter(()), error
            raise StopIteration from None

    def raise_failure(self) -> None:
        """Raise what the source raised, if anything."""
        if self._failure is not None:
            raise self._failure
