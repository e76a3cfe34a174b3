"""Runs generators in other threads, a little ahead of the one that uses what they give."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Generic, TypeVar

T = TypeVar("T")
ITEMS_AHEAD = 3


class _Running(Generic[T]):
    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items, self._thread = items, ThreadPoolExecutor(1)
        self._coming = deque(self._thread.submit(next, items, None) for _ in range(ITEMS_AHEAD))

    def __iter__(self) -> Iterator[T]:
        while (item := self._coming.popleft().result()) is not None:
            self._coming.append(self._thread.submit(next, self._items, None))
            yield item

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._items.close()


@contextmanager
def run_ahead(generators: Iterable[Generator[T, None, None]], stop: Event) -> Iterator[Iterator[Iterable[T]]]:
    """Gives them in order, with the next one running already. `stop` is set on leaving, for them to give up."""
    running: deque[_Running[T]] = deque()

    def in_order() -> Iterator[Iterable[T]]:
        for generator in generators:
            running.append(_Running(generator))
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
