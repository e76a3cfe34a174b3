"""A second lane for small kernels, which leave most of a GPU idle. It changes when work runs, and never its result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class SideStream:
    """This one has no stream of its own, so all runs in order."""

    def fork(self) -> None:
        """The next `beside` may read all that has been asked for so far."""

    def lead(self, layers: Sequence[T]) -> Iterable[T]:
        """For a pass that takes an item before each layer, and runs out the rest after its last. It branches first."""
        return layers

    def follow(self, make: Callable[[T], T], results: Sequence[T]) -> Sequence[T]:
        """`make` of each layer's result in the pass that led. The next `beside` may read them."""
        return [make(result) for result in results]

    def concurrently(self) -> AbstractContextManager[None]:
        """What is inside runs beside all that was asked for since the branch. What comes after waits for both."""
        return nullcontext()


NO_SIDE_STREAM = SideStream()


class CudaSideStream(SideStream):
    """CUDA reuses freed memory within a stream, so the main one must ask for nothing inside `beside`."""

    def __init__(self) -> None:
        # One for each main stream: see `Recorder` on cuBLAS's workspace. PyTorch never frees a side stream's.
        self._side_of = cache(lambda main: torch.cuda.Stream(main.device, priority=-1))
        self._marks: list[torch.cuda.Event] = []

    def fork(self) -> None:
        self._marks = [torch.cuda.current_stream().record_event()]

    def lead(self, layers: Sequence[T]) -> Iterator[T]:
        self.fork()
        for layer in layers:
            yield layer
            self._marks.append(torch.cuda.current_stream().record_event())

    def follow(self, make: Callable[[T], T], results: Sequence[T]) -> Sequence[T]:
        pairs = list(zip(self._marks[1:], results, strict=True))

        def when_ready(layer: int) -> T:
            done, result = pairs[layer]
            torch.cuda.current_stream().wait_event(done)
            return make(result)

        return AsNeeded(when_ready, len(results))

    @contextmanager
    def concurrently(self) -> Iterator[None]:
        main = torch.cuda.current_stream()
        side = self._side_of(main)
        side.wait_event(self._marks[0])
        try:
            with torch.cuda.stream(side):
                yield
        finally:  # A capture that ends with a stream astray would hide the first error.
            main.wait_stream(side)


class AsNeeded(Sequence[T]):
    def __init__(self, make: Callable[[int], T], length: int) -> None:
        self._made, self._length = cache(make), length

    def __getitem__(self, index: Any) -> Any:
        return self._made(index)

    def __len__(self) -> int:
        return self._length
