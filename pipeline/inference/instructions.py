"""Encodes instructions, and caches both their embeddings and their keys and values."""

import logging
from collections.abc import Callable
from operator import attrgetter
from threading import Lock

from cachetools import LRUCache, cached
from torch import Tensor

from wamkit.configs.errors import UserError
from wamkit.configs.spec import Inputs
from wamkit.data_prep.encoders.base import TextEncoder

log = logging.getLogger(__name__)

CACHED_INSTRUCTIONS = 256  # An embedding takes at most 1 MB, on the CPU.
CACHED_BYTES = 1_000_000_000  # These are on the model's device. At full size, a prompt of 38 tokens takes 29 MB.


class InstructionCache:
    """Keeps what was computed for the most recently used instructions.

    Args:
        encoder: The text encoder.
        inputs: The model's input sizes.
        project: Turns an embedding into its keys and values in every layer.

    Attributes:
        embedding: Returns an instruction's embedding. Any thread may call it.
        text_kv: Returns an instruction's keys and values. Only one thread may call it at a time. A result that is
            larger than the whole cache is returned without being kept.
    """

    def __init__(self, encoder: TextEncoder, inputs: Inputs, project: Callable[[Tensor], Tensor]) -> None:
        self._encoder = encoder
        self._inputs = inputs
        self._project = project
        # The encoder has a lock of its own, so that a new instruction holds up no other thread's chunk.
        self._encoder_lock = Lock()
        self._embeddings: LRUCache[str, Tensor] = LRUCache(CACHED_INSTRUCTIONS)
        self._text_kvs: LRUCache[str, Tensor] = LRUCache(CACHED_BYTES, getsizeof=attrgetter("nbytes"))
        self.embedding = cached(self._embeddings, key=str, lock=Lock())(self._compute_embedding)
        self.text_kv = cached(self._text_kvs, key=str)(self._compute_text_kv)

    def __contains__(self, instruction: object) -> bool:
        return isinstance(instruction, str) and instruction in self._embeddings

    def _compute_text_kv(self, instruction: str) -> Tensor:
        return self._project(self.embedding(instruction))

    def _compute_embedding(self, instruction: str) -> Tensor:
        with self._encoder_lock:
            is_cut = self._encoder.is_cut([instruction])[0]
            embedding = self._encoder.embed([instruction])[0]
        if is_cut:
            log.warning("only the first %d tokens of the prompt for %.60r are read", self._inputs.text_len, instruction)
        if embedding.shape[1] != self._inputs.text_dim:
            raise UserError(
                f"the model reads text of width {self._inputs.text_dim}, and its encoder gives {embedding.shape[1]}"
            )
        return embedding
