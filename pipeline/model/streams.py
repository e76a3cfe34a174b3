"""A second CUDA stream for small kernels, which leave most of a GPU idle. It changes when work runs, not its result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class SideStream:
    """Lets some work overlap with the main stream. This base class has no stream of its own, and runs all in order."""

    def fork(self) -> None:
        """Marks this point of the main stream. The next `concurrently` block may read all that came before it."""

    def mark_layers(self, inputs: Sequence[T]) -> Iterable[T]:
        """Forks, and then marks the end of each layer of a forward pass on the main stream.

        Args:
            inputs: One item for each layer.

        Returns:
            The same items. The pass must take one before each layer, and exhaust them after its last layer.
        """
        return inputs

    def map_when_ready(self, function: Callable[[T], T], results: Sequence[T]) -> Sequence[T]:
        """Applies `function` to each layer's `results` of the marked pass, for the next `concurrently` block to read.

        Reading an item waits only for its own layer, so the block can follow the pass one layer behind.
        """
        return [function(result) for result in results]

    def concurrently(self) -> AbstractContextManager[None]:
        """Runs the block beside the main stream's work since the fork. What comes after the block waits for both."""
        return nullcontext()


NO_SIDE_STREAM = SideStream()


class CudaSideStream(SideStream):
    """A `SideStream` on a real CUDA stream.

    CUDA reuses freed memory within a stream, so nothing may be queued on the main stream inside `concurrently`.
    """

    def __init__(self) -> None:
        # There is one side stream for each main stream. PyTorch never frees a stream's cuBLAS workspace, and that of a
        # stream in a CUDA graph must be allocated during the capture.
        self._side_of = cache(lambda main: torch.cuda.Stream(main.device, priority=-1))
        self._events: list[torch.cuda.Event] = []  # the fork, and then the end of each layer

    def fork(self) -> None:
        """Records an event on the main stream."""
        self._events = [torch.cuda.current_stream().record_event()]

    def mark_layers(self, inputs: Sequence[T]) -> Iterator[T]:
        """Yields `inputs`, and records an event whenever the pass comes back for more."""
        self.fork()
        for item in inputs:
            yield item
            self._events.append(torch.cuda.current_stream().record_event())

    def map_when_ready(self, function: Callable[[T], T], results: Sequence[T]) -> Sequence[T]:
        """Returns a sequence that waits for a layer's event, and applies `function`, when that layer is first read."""
        pairs = list(zip(self._events[1:], results, strict=True))

        def when_ready(layer: int) -> T:
            event, result = pairs[layer]
            torch.cuda.current_stream().wait_event(event)
            return function(result)

        return _LazySequence(when_ready, len(results))

    @contextmanager
    def concurrently(self) -> Iterator[None]:
        """Makes the side stream the current one for the length of the block."""
        main = torch.cuda.current_stream()
        side = self._side_of(main)
        side.wait_event(self._events[0])
        try:
            with torch.cuda.stream(side):
                yield
        finally:  # A capture that ends with a stream not joined would hide the first error.
            main.wait_stream(side)


class _LazySequence(Sequence[T]):
    """A sequence that computes each item when it is first read."""

    def __init__(self, compute: Callable[[int], T], length: int) -> None:
        self._compute = cache(compute)
        self._length = length

    def __getitem__(self, index: Any) -> Any:
        return self._compute(index)

    def __len__(self) -> int:
        return self._length
