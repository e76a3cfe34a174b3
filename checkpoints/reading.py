"""Reads many tensors at once, so that the store is never idle, and with little memory."""

import math
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from wamkit.checkpoints.tensors import READERS, Shapes, TensorFiles, shapes_of

AHEAD_VALUES = 128_000_000  # This many float32 values are about 0.5 GB.


def read_ahead(read: Callable[[str], Tensor], shapes: Shapes) -> Generator[Tensor, None, None]:
    """Yields `read(name)` for each name of `shapes` in order, while threads read those that follow."""
    waiting: deque[tuple[Future[Tensor], int]] = deque()
    room = AHEAD_VALUES
    pool = ThreadPoolExecutor(READERS)
    try:
        for name, shape in shapes.items():
            size = math.prod(shape)
            while waiting and size > room:
                room += waiting[0][1]
                yield waiting.popleft()[0].result()
            waiting.append((pool.submit(read, name), size))
            room -= size
        pool.shutdown(wait=False)  # The threads now end with their work, even if the caller never asks for the end.
        while waiting:
            yield waiting.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def copy_tensors(tensors: Mapping[str, Tensor], destinations: dict[str, Tensor]) -> None:
    """Copies each of `tensors` into the destination of that name, which may have any device and type."""
    if isinstance(tensors, TensorFiles):
        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(tensors.read_into, destinations, destinations.values()))
        return
    values = read_ahead(tensors.__getitem__, shapes_of(destinations))
    for destination, value in zip(destinations.values(), values, strict=True):
        destination.copy_(value)


def verify(tensors: TensorFiles) -> None:
    """Reads all `tensors` and keeps none. Raises CorruptFile if one is damaged."""
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(tensors.check, tensors))
