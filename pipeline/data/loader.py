"""Turns sample numbers into a batch and its noise. Shape letters are in model/batch.py."""

import resource
from concurrent.futures import Future
from operator import attrgetter
from typing import NamedTuple

import safetensors.torch
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn import functional

from wamkit.configs.data import DataSettings
from wamkit.configs.spec import SPACE_FACTOR, Inputs, ModelSpec, Scaling
from wamkit.configs.system import storage
from wamkit.data_prep.shards import StoredSource
from wamkit.data_prep.shards.fetch import Fetcher
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.pipeline.data.normalization import LIMIT
from wamkit.pipeline.data.order import SampleOrder, WindowRef
from wamkit.pipeline.data.sets import preload
from wamkit.pipeline.data.values import BatchNormalizer
from wamkit.pipeline.model.batch import Batch, Conditions, Noise, pack_text
from wamkit.pipeline.model.flow import draw_noise

TEXT_CACHE_BYTES = 64 << 20  # Recent instructions are kept in memory. All of LIBERO's take 12 MB.
TABLES_AT_ONCE = 8  # Each takes up to 32 MB while it is fetched.

Window = dict[str, Tensor]


class LoaderSource(NamedTuple):
    """One source of a run, with all that a loader needs to know of its shard set."""

    url: str
    stored: StoredSource
    inputs: Inputs
    robot: int | None  # None for video of none of the model's robots, whose state is not used


class LoaderSpec(NamedTuple):
    """All that decides the batches. It is small, and is sent to each loader process."""

    sources: list[LoaderSource]
    settings: DataSettings
    order: SampleOrder
    model: ModelSpec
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
        self._inputs = spec.model.inputs
        # All shard sets share the threads and the cache of one fetcher, which has a cache only if it is remote.
        urls = sorted({source.url for source in spec.sources}, key=storage.is_local)
        self._fetcher = Fetcher(urls[0], spec.settings)
        fetchers = {url: self._fetcher.at(url) for url in urls}
        self._fetchers = [fetchers[source.url] for source in spec.sources]
        self._indexes = [SourceIndex(fetchers[source.url], source.stored) for source in spec.sources]
        _allow_open_files(2 * len(spec.order.pools))  # A mapped table keeps its file open.
        # Otherwise each source's first sample would hold up a batch.
        preload([self._indexes[pool.source] for pool in spec.order.pools], ["windows", "text"], TABLES_AT_ONCE)
        self._visible = {
            pool.source: _visible_cells(spec.sources[pool.source], self._inputs.latent_size)
            for pool in spec.order.pools
        }
        self._normalizer = BatchNormalizer(spec.model, spec.settings.zero_pad_actions)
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
            index = self._indexes[source]
            windows.append(self._fetchers[source].submit(index.span("windows", row)))
            prompt = (source, int(index.windows[row]["text"]))
            prompt_ids.append(distinct_prompts.setdefault(prompt, len(distinct_prompts)))
        prompts = [self._text_embedding(source, number) for source, number in distinct_prompts]
        for source in {sample.source for sample in samples}:
            self._indexes[source].release()
        return PendingBatch(numbers, samples, windows, prompts, prompt_ids)

    def finish(self, pending: PendingBatch) -> tuple[Batch, Noise]:
        """Waits for the requests of `pending`, and returns the batch with its noise."""
        spec = self._spec
        inputs = self._inputs
        windows = [self._usable(*pair) for pair in zip(pending.windows, pending.samples, strict=True)]
        robot = torch.tensor([spec.sources[sample.source].robot or 0 for sample in pending.samples])
        has_actions = torch.tensor([sample.has_actions for sample in pending.samples])
        has_state = torch.tensor(["state" in window for window in windows])
        is_pad = _stack(windows, "action_is_pad", torch.zeros(inputs.horizon, dtype=torch.bool))
        raw_actions = _stack(windows, "actions", torch.zeros(inputs.horizon, inputs.action_dim))
        raw_state = _stack(windows, "state", torch.zeros(inputs.state_dim))
        actions = self._normalizer.actions(raw_actions, raw_state, is_pad, robot)
        state = self._normalizer.state(raw_state, robot).masked_fill(~has_state[:, None], 0)
        embeddings = [prompt.tensor() for prompt in pending.prompts]
        text, text_index = pack_text(embeddings, pending.prompt_ids, inputs.text_len)
        batch = Batch(
            latents=torch.stack([_pad(window["latents"], inputs.latent_size) for window in windows]),
            frame_is_pad=torch.stack([window["frame_is_pad"] for window in windows]),
            visible=torch.stack([self._visible[sample.source] for sample in pending.samples]),
            actions=actions.masked_fill(~has_actions[:, None, None], 0),
            action_is_pad=is_pad,
            has_actions=has_actions,
            action_value_mask=self._normalizer.value_mask(robot),
            conditions=Conditions(text, text_index, state, has_state, robot),
        )
        return batch, draw_noise(spec.model.architecture, batch, spec.order.seed, pending.numbers, spec.action_draws)

    def close(self) -> None:
        """Stops the threads that make requests."""
        self._fetcher.close()

    def _usable(self, request: Future[bytes], sample: WindowRef) -> Window:
        """Returns the window of `sample`, without its actions or its state if the run may not use them."""
        window = safetensors.torch.load(request.result())
        unused = [] if sample.has_actions else ["actions", "action_is_pad"]
        if self._spec.sources[sample.source].robot is None:
            unused.append("state")
        return {name: tensor for name, tensor in window.items() if name not in unused}

    def _text_embedding(self, source: int, number: int) -> _TextEmbedding:
        embedding = self._text_cache.get((source, number))
        if embedding is None:
            span = self._indexes[source].span("text", number)
            embedding = _TextEmbedding(self._fetchers[source].submit(span), span.size)
            if embedding.memory_bytes <= TEXT_CACHE_BYTES:  # The cache raises an error for anything larger.
                self._text_cache[source, number] = embedding
        return embedding


def count_clamped(batch: Batch, scaling: Scaling) -> int:
    """Returns how many action targets of `batch`, which must be on the CPU, were clamped when they were normalised."""
    if not scaling.as_released:
        return 0
    return int((batch.actions[~batch.action_is_pad].abs() == LIMIT).sum())


def _stack(windows: list[Window], name: str, zeros: Tensor) -> Tensor:
    """Stacks the tensor `name` of each window, padded to the shape of `zeros`, which stand in where it is missing."""
    stacked = zeros.new_zeros(len(windows), *zeros.shape)
    rows = stacked.numpy()  # NumPy copies small slices several times faster.
    for row, window in zip(rows, windows, strict=True):
        if name in window:
            row[..., : window[name].shape[-1]] = window[name].numpy()
    return stacked


def _pad(cells: Tensor, size: tuple[int, int]) -> Tensor:
    """Returns `cells` [..., height, width] with zeros below and on the right, up to `size`."""
    height, width = cells.shape[-2:]
    return cells if (height, width) == size else functional.pad(cells, (0, size[1] - width, 0, size[0] - height))


def _visible_cells(source: LoaderSource, size: tuple[int, int]) -> Tensor:
    """Returns a mask [H, W] that is false for padding, and for cells that touch a tile which `source` leaves grey."""
    inputs = source.inputs
    height, width = inputs.latent_size
    pixels = torch.ones(inputs.image_size, dtype=torch.bool)
    for tile, is_filled in zip(inputs.tiles, source.stored.source.tiles, strict=True):
        pixels[tile.top : tile.top + tile.height, tile.left : tile.left + tile.width] = is_filled
    return _pad(pixels.view(height, SPACE_FACTOR, width, SPACE_FACTOR).all(dim=(1, 3)), size)


def _allow_open_files(count: int) -> None:
    """Raises this process's limit on open files as far as it may go, if `count` more could use up much of it."""
    limit, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > limit / 4:
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest, highest))
