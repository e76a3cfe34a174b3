"""The keys and values of the instructions that were used last."""

from collections.abc import Callable

from torch import Tensor

CACHED_BYTES = 1_000_000_000  # on the model's device; at full size, a prompt of 38 tokens takes 29 MB


class Instructions:
    def __init__(self, read: Callable[[str], Tensor]) -> None:
        self._read = read
        self._kept: dict[str, Tensor] = {}  # the longest unused first
        self.bytes = 0

    def __getitem__(self, instruction: str) -> Tensor:
        if (text := self._kept.pop(instruction, None)) is None:
            text = self._read(instruction)
            self.bytes += text.nbytes
        self._kept[instruction] = text
        while self.bytes > CACHED_BYTES:
            self.bytes -= self._kept.pop(next(iter(self._kept))).nbytes
        return text
