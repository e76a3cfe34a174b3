"""Turns sample numbers into a batch and its noise."""

from concurrent.futures import Future
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from wamkit.configs.data import DataSettings
from wamkit.configs.model import Architecture
from wamkit.configs.spec import HORIZON, SPACE_FACTOR, Inputs, Scaling
from wamkit.data_prep.shards import ShardSet
from wamkit.pipeline.data.normalization import LIMIT, Normalizer
from wamkit.pipeline.data.order import Order, WindowRef
from wamkit.pipeline.model.batch import Batch, Conditions, Noise, pack_text
from wamkit.pipeline.model.flow import draw_noise

TEXT_BYTES = 64 << 20  # of recent instructions, kept in memory; all of LIBERO's take 12 MB


class Recipe(NamedTuple):
    """All that decides the batches. It is small, and is sent to each worker."""

    url: str
    version: int
    settings: DataSettings
    order: Order
    scaling: Scaling
    architecture: Architecture
    action_draws: int = 1


class Embedding:
    """An instruction's embedding, on its way or here."""

    def __init__(self, request: Future[bytes], size: int) -> None:
        self._value: Future[bytes] | Tensor = request
        self.weight = size + 1024  # in memory

    def tensor(self) -> Tensor:
        if isinstance(self._value, Future):
            self._value = safetensors.torch.load(self._value.result())["embedding"]
        return self._value


class Pending(NamedTuple):
    numbers: range
    samples: list[WindowRef]
    windows: list[Future[bytes]]
    texts: list[Embedding]  # each distinct instruction's
    which_text: list[int]


class Loader:
    """`start` sends a batch's requests and `finish` assembles it, so that several batches can be on their way."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.shards = ShardSet(recipe.url, recipe.version, recipe.settings)
        self.inputs = self.shards.manifest.inputs
        self.visible = torch.stack([visible_cells(self.inputs, index.source.tiles) for index in self.shards.indexes])
        scaling = recipe.scaling
        self.action_scaler = Normalizer(scaling.action, scaling.mode, scaling.as_released)
        self.state_scaler = Normalizer(scaling.state, scaling.mode, scaling.as_released)
        self.target_limit = LIMIT if scaling.as_released else torch.inf
        self.is_delta = torch.tensor(
            [value in recipe.settings.zero_pad_actions for value in range(self.inputs.action_dim)]
        )
        self._texts: dict[tuple[int, int], Embedding] = {}  # least recently used first
        self._text_bytes = 0

    def start(self, numbers: range) -> Pending:
        samples = [self.recipe.order[number] for number in numbers]
        windows, which_text = [], []
        distinct: dict[tuple[int, int], int] = {}
        for source, row, _ in samples:
            index = self.shards.indexes[source]
            windows.append(self.shards.fetcher.submit(index.span("windows", row)))
            which_text.append(distinct.setdefault((source, int(index.windows[row]["text"])), len(distinct)))
        texts = [self._text(source, number) for source, number in distinct]
        for source in {sample.source for sample in samples}:
            self.shards.indexes[source].release()
        return Pending(numbers, samples, windows, texts, which_text)

    def finish(self, pending: Pending) -> tuple[Batch, Noise]:
        windows = [safetensors.torch.load(future.result()) for future in pending.windows]
        texts = [text.tensor() for text in pending.texts]

        def stack(name: str, absent: Tensor | None = None) -> Tensor:
            return torch.stack([window[name] if absent is None else window.get(name, absent) for window in windows])

        has_actions = torch.tensor([sample.has_actions for sample in pending.samples])
        is_pad = stack("action_is_pad", torch.zeros(HORIZON, dtype=torch.bool)) & has_actions[:, None]
        actions = stack("actions", torch.zeros(HORIZON, self.inputs.action_dim))
        actions = self.action_scaler.normalize(
            actions.masked_fill(is_pad[..., None] & self.is_delta, 0), self.target_limit
        )
        # Padding is no target, but the model reads it, and a delta of 0 may lie anywhere.
        actions = torch.where(is_pad[..., None], actions.clamp(-LIMIT, LIMIT), actions)
        has_state = torch.tensor(["state" in window for window in windows])
        state = self.state_scaler.normalize(stack("state", torch.zeros(self.inputs.state_dim)))
        text, text_index = pack_text(texts, pending.which_text, self.inputs.text_len)
        batch = Batch(
            latents=stack("latents"),
            frame_is_pad=stack("frame_is_pad"),
            visible=self.visible[[sample.source for sample in pending.samples]],
            actions=actions.masked_fill(~has_actions[:, None, None], 0),
            action_is_pad=is_pad,
            has_actions=has_actions,
            conditions=Conditions(text, text_index, state.masked_fill(~has_state[:, None], 0), has_state),
        )
        recipe = self.recipe
        return batch, draw_noise(recipe.architecture, batch, recipe.order.seed, pending.numbers, recipe.action_draws)

    def close(self) -> None:
        self.shards.fetcher.close()

    def _text(self, source: int, number: int) -> Embedding:
        if (text := self._texts.pop((source, number), None)) is None:
            span = self.shards.indexes[source].span("text", number)
            text = Embedding(self.shards.fetcher.submit(span), span.size)
            self._text_bytes += text.weight
        self._texts[source, number] = text
        while self._text_bytes > TEXT_BYTES:
            self._text_bytes -= self._texts.pop(next(iter(self._texts))).weight
        return text


def count_clamped(batch: Batch, scaling: Scaling) -> int:
    """How many of the action targets in a batch on the host were clamped."""
    return int((batch.actions[~batch.action_is_pad].abs() == LIMIT).sum()) if scaling.as_released else 0


def visible_cells(inputs: Inputs, filled: tuple[bool, ...]) -> Tensor:
    """[H, W]: false for each latent cell that touches a tile which the source leaves grey."""
    height, width = inputs.latent_size
    pixels = torch.ones(inputs.image_size, dtype=torch.bool)
    for tile, is_filled in zip(inputs.tiles, filled, strict=True):
        pixels[tile.top : tile.top + tile.height, tile.left : tile.left + tile.width] = is_filled
    return pixels.view(height, SPACE_FACTOR, width, SPACE_FACTOR).all(dim=(1, 3))
