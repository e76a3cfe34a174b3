"""Runs generators in other threads, a little ahead of the one that uses what they give."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

ITEMS_AHEAD = 3


class _Prefetcher[T]:
    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items = items
        self._executor = ThreadPoolExecutor(1)
        self._futures = deque(self._executor.submit(next, items, None) for _ in range(ITEMS_AHEAD))

    def __iter__(self) -> Iterator[T]:
        while (item := self._futures.popleft().result()) is not None:
            self._futures.append(self._executor.submit(next, self._items, None))
            yield item

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._items.close()


@contextmanager
def run_ahead[T](generators: Iterable[Generator[T, None, None]], stop: Event) -> Iterator[Iterator[Iterable[T]]]:
    """Gives an iterator over `generators`, each run in a thread, with the next one already running.

    On leaving it sets `stop`, which the generators should watch in order to give up early.
    """
    running: deque[_Prefetcher[T]] = deque()

    def in_order() -> Iterator[Iterable[T]]:
        for generator in generators:
            running.append(_Prefetcher(generator))
            if len(running) > 1:
                yield running[0]
                running.popleft().close()
        yield from running

    try:
        yield in_order()
    finally:
        stop.set()
        for entry in running:
            entry.close()
