"""Turns sample numbers into a batch and its noise. Shape letters are in model/batch.py."""

from concurrent.futures import Future
from operator import attrgetter
from typing import NamedTuple

import safetensors.torch
import torch
from cachetools import LRUCache
from torch import Tensor

from wamkit.configs.data import DataSettings
from wamkit.configs.model import Architecture
from wamkit.configs.spec import SPACE_FACTOR, Inputs, Scaling
from wamkit.data_prep.shards import ShardSet
from wamkit.pipeline.data.normalization import LIMIT, Normalizer
from wamkit.pipeline.data.order import SampleOrder, WindowRef
from wamkit.pipeline.model.batch import Batch, Conditions, Noise, pack_text
from wamkit.pipeline.model.flow import draw_noise

TEXT_CACHE_BYTES = 64 << 20  # Recent instructions are kept in memory. All of LIBERO's take 12 MB.

Window = dict[str, Tensor]


class LoaderSpec(NamedTuple):
    """All that decides the batches. It is small, and is sent to each loader process."""

    url: str
    version: int
    settings: DataSettings
    order: SampleOrder
    scaling: Scaling
    architecture: Architecture
    action_draws: int = 1


class _TextEmbedding:
    """An instruction's embedding, which may still be on its way from the store."""

    def __init__(self, request: Future[bytes], stored_bytes: int) -> None:
        self._value: Future[bytes] | Tensor = request
        self.memory_bytes = stored_bytes + 1024  # The Python objects take memory too.

    def tensor(self) -> Tensor:
        if isinstance(self._value, Future):
            self._value = safetensors.torch.load(self._value.result())["embedding"]
        return self._value


class PendingBatch(NamedTuple):
    """A batch whose requests have been sent."""

    numbers: range
    samples: list[WindowRef]
    windows: list[Future[bytes]]
    prompts: list[_TextEmbedding]  # one for each distinct instruction
    prompt_ids: list[int]  # each sample's position in `prompts`


class BatchLoader:
    """Reads the batches that `spec` describes.

    `start` sends a batch's requests and `finish` assembles it, so that several batches can be on their way at once.
    """

    def __init__(self, spec: LoaderSpec) -> None:
        self._spec = spec
        self._shards = ShardSet(spec.url, spec.version, spec.settings)
        self._inputs = self._shards.manifest.inputs
        self._visible = torch.stack([_visible_cells(self._inputs, i.source.tiles) for i in self._shards.indexes])
        scaling = spec.scaling
        self._action_normalizer = Normalizer(scaling.action, scaling.mode, scaling.as_released)
        self._state_normalizer = Normalizer(scaling.state, scaling.mode, scaling.as_released)
        self._action_limit = LIMIT if scaling.as_released else torch.inf
        positions = range(self._inputs.action_dim)
        self._pads_with_zero = torch.tensor([position in spec.settings.zero_pad_actions for position in positions])
        self._text_cache: LRUCache[tuple[int, int], _TextEmbedding] = LRUCache(
            TEXT_CACHE_BYTES, getsizeof=attrgetter("memory_bytes")
        )

    def start(self, numbers: range) -> PendingBatch:
        """Requests the windows and the instructions of the samples with these `numbers`, and returns at once."""
        samples = [self._spec.order[number] for number in numbers]
        windows = []
        prompt_ids = []
        distinct_prompts: dict[tuple[int, int], int] = {}
        for source, row, _ in samples:
            index = self._shards.indexes[source]
            windows.append(self._shards.fetcher.submit(index.span("windows", row)))
            prompt = (source, int(index.windows[row]["text"]))
            prompt_ids.append(distinct_prompts.setdefault(prompt, len(distinct_prompts)))
        prompts = [self._text_embedding(source, number) for source, number in distinct_prompts]
        for source in {sample.source for sample in samples}:
            self._shards.indexes[source].release()
        return PendingBatch(numbers, samples, windows, prompts, prompt_ids)

    def finish(self, pending: PendingBatch) -> tuple[Batch, Noise]:
        """Waits for the requests of `pending`, and returns the batch with its noise."""
        windows = [safetensors.torch.load(request.result()) for request in pending.windows]
        has_actions = torch.tensor([sample.has_actions for sample in pending.samples])
        actions, action_is_pad = self._actions(windows, has_actions)
        batch = Batch(
            latents=torch.stack([window["latents"] for window in windows]),
            frame_is_pad=torch.stack([window["frame_is_pad"] for window in windows]),
            visible=self._visible[[sample.source for sample in pending.samples]],
            actions=actions,
            action_is_pad=action_is_pad,
            has_actions=has_actions,
            action_value_mask=torch.ones(len(windows), self._inputs.action_dim, dtype=torch.bool),
            conditions=self._conditions(windows, pending),
        )
        spec = self._spec
        return batch, draw_noise(spec.architecture, batch, spec.order.seed, pending.numbers, spec.action_draws)

    def close(self) -> None:
        """Stops the threads that make requests."""
        self._shards.fetcher.close()

    def _actions(self, windows: list[Window], has_actions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the normalised actions [B, K, A], and which of them [B, K] lie past the episode's end."""
        is_pad = (
            _stack(windows, "action_is_pad", torch.zeros(self._inputs.horizon, dtype=torch.bool)) & has_actions[:, None]
        )
        actions = _stack(windows, "actions", torch.zeros(self._inputs.horizon, self._inputs.action_dim))
        actions = actions.masked_fill(is_pad[..., None] & self._pads_with_zero, 0)
        actions = self._action_normalizer.normalize(actions, self._action_limit)
        # Padding is no target, but the model reads it, and a value of 0 may lie far outside the data.
        actions = torch.where(is_pad[..., None], actions.clamp(-LIMIT, LIMIT), actions)
        return actions.masked_fill(~has_actions[:, None, None], 0), is_pad

    def _conditions(self, windows: list[Window], pending: PendingBatch) -> Conditions:
        embeddings = [prompt.tensor() for prompt in pending.prompts]
        text, text_index = pack_text(embeddings, pending.prompt_ids, self._inputs.text_len)
        has_state = torch.tensor(["state" in window for window in windows])
        state = self._state_normalizer.normalize(_stack(windows, "state", torch.zeros(self._inputs.state_dim)))
        robot = torch.zeros(len(windows), dtype=torch.int64)
        return Conditions(text, text_index, state.masked_fill(~has_state[:, None], 0), has_state, robot)

    def _text_embedding(self, source: int, number: int) -> _TextEmbedding:
        embedding = self._text_cache.get((source, number))
        if embedding is None:
            span = self._shards.indexes[source].span("text", number)
            embedding = _TextEmbedding(self._shards.fetcher.submit(span), span.size)
            if embedding.memory_bytes <= TEXT_CACHE_BYTES:  # The cache raises an error for anything larger.
                self._text_cache[source, number] = embedding
        return embedding


def count_clamped(batch: Batch, scaling: Scaling) -> int:
    """Returns how many action targets of `batch`, which must be on the CPU, were clamped when they were normalised."""
    if not scaling.as_released:
        return 0
    return int((batch.actions[~batch.action_is_pad].abs() == LIMIT).sum())


def _stack(windows: list[Window], name: str, default: Tensor) -> Tensor:
    return torch.stack([window.get(name, default) for window in windows])


def _visible_cells(inputs: Inputs, tile_is_filled: tuple[bool, ...]) -> Tensor:
    """Returns a mask [H, W] that is false for each latent cell which touches a tile that the source leaves grey."""
    height, width = inputs.latent_size
    pixels = torch.ones(inputs.image_size, dtype=torch.bool)
    for tile, is_filled in zip(inputs.tiles, tile_is_filled, strict=True):
        pixels[tile.top : tile.top + tile.height, tile.left : tile.left + tile.width] = is_filled
    return pixels.view(height, SPACE_FACTOR, width, SPACE_FACTOR).all(dim=(1, 3))
