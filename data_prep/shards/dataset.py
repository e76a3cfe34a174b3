"""A shard set as a PyTorch dataset, for training loops of your own."""

import operator
import os
from functools import lru_cache, partial
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from wamkit.configs.data import LoaderSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import Inputs, Statistics
from wamkit.configs.system import storage
from wamkit.data_prep.shards import moments
from wamkit.data_prep.shards.layout import read_version, robot_sets
from wamkit.data_prep.shards.reader import ShardSet
from wamkit.data_prep.shards.stream import WindowStream

CACHED_INSTRUCTIONS = 128  # umT5's embedding of one takes up to 1 MB
Item = dict[str, Any]


class Dataset(torch.utils.data.Dataset[Item]):
    """The windows of a shard set, by index or as a stream. docs/dataset.md describes an item.

    Every item has the same keys and shapes, so `DataLoader` batches them with no collate function. Actions and states
    are in the robot's own units.

    Args:
        url: The output of `wam prepare`: a folder, or a URL such as `s3://lab/shards`.
        version: The version of its manifest. The default is the newest one at the time of this call.
        robot: The robot to read, if the shard set holds several.

    Attributes:
        url: The shard set's absolute URL.
        version: The version that is read. Sources that are added later do not appear.
        inputs: The tiles, frame rate and encoders, and the sizes and names of action and state.
        sources: The names of the sources, in the order of their windows.

    Raises:
        UserError: There is no finished shard set at `url`, or it has no such version or robot.
    """

    def __init__(self, url: str | os.PathLike[str], version: int | None = None, *, robot: str | None = None) -> None:
        self.url = _set_of_robot(storage.absolute(os.fspath(url)), robot)
        manifest = read_version(self.url, version)
        self.version = manifest.version
        self.inputs: Inputs = manifest.inputs
        self.sources = [stored.source.name for stored in manifest.sources]
        self._starts = np.cumsum([0, *(stored.windows for stored in manifest.sources)])
        self._readers: dict[int, _ItemReader] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Item:
        return self._reader().read(*self._locate(index))

    def __getitems__(self, indices: list[int]) -> list[Item]:
        # `DataLoader` asks for a whole batch here, so that the requests to an object store overlap.
        return self._reader().read_many([self._locate(index) for index in indices])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    @property
    def action_statistics(self) -> Statistics:
        """The `min`, `max`, `mean` and `std` of each action value, over every frame that has actions."""
        return self._statistics("action", self.inputs.action_dim)

    @property
    def state_statistics(self) -> Statistics:
        """The `min`, `max`, `mean` and `std` of each state value, over every frame that has a state."""
        return self._statistics("state", self.inputs.state_dim)

    def stream(
        self,
        *,
        shuffle: bool = False,
        seed: int = 0,
        buffer: int = 1000,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> WindowStream:
        """Returns an iterable dataset of the same items, which reads whole shards.

        One pass gives each window exactly once, across all ranks and their `DataLoader` workers.

        Args:
            shuffle: Whether to shuffle the shards, and the windows within a buffer. Call the result's `set_epoch`
                before each pass to get a new order.
            seed: The seed of that order. It must be the same on every rank.
            buffer: How many windows each worker holds to shuffle them.
            rank: This process's rank. The default is that of `torch.distributed`, or else 0.
            world_size: The number of ranks. The default is that of `torch.distributed`, or else 1.

        Raises:
            UserError: The arguments are out of range, or only one of `rank` and `world_size` is given.
        """
        if seed < 0 or buffer < 1:
            raise UserError(f"stream() needs a seed of 0 or more and a buffer of 1 or more, not {seed} and {buffer}")
        return WindowStream(self, shuffle, seed, buffer, *_choose_rank(rank, world_size))

    def _reader(self) -> "_ItemReader":
        # Each process opens its own, since neither s3fs nor a thread pool survives a fork.
        process = os.getpid()
        if process not in self._readers:
            self._readers[process] = _ItemReader(self.url, self.version)
        return self._readers[process]

    def _locate(self, index: int) -> tuple[int, int]:
        """Returns the source of window `index`, and its row in that source."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no window {index}; the shards have {len(self)}")
        index %= len(self)
        source = int(self._starts.searchsorted(index, "right")) - 1
        return source, index - int(self._starts[source])

    def _statistics(self, kind: str, size: int) -> Statistics:
        return moments.statistics([index.episodes[kind] for index in self._reader().shards.indexes], size)


class _ItemReader:
    """One process's connection to a shard set, which makes items of the stored windows."""

    def __init__(self, url: str, version: int) -> None:
        self.shards = ShardSet(url, version, LoaderSettings(workers=0))
        self._text = lru_cache(CACHED_INSTRUCTIONS)(partial(_read_text, self.shards))

    def read(self, source: int, row: int) -> Item:
        return self.make_item(source, row, self.shards.fetcher.read(self.shards.indexes[source].span("windows", row)))

    def read_many(self, windows: list[tuple[int, int]]) -> list[Item]:
        return self.shards.fetcher.map(lambda window: self.read(*window), windows)

    def make_item(self, source: int, row: int, data: bytes) -> Item:
        """Returns the item of a window, whose stored safetensors are `data`."""
        inputs = self.shards.manifest.inputs
        index = self.shards.indexes[source]
        *_, episode, frame, text_row = index.windows[row].item()
        instruction, embedding = self._text(source, text_row)
        text = embedding.new_zeros(inputs.text_len, inputs.text_dim)
        text[: len(embedding)] = embedding
        tensors = safetensors.torch.load(data)
        has_actions = "actions" in tensors
        copy = int(row) % index.source.copies
        has_state = "state" in tensors
        return {
            "latents": tensors["latents"],
            "frame_is_pad": tensors["frame_is_pad"],
            "tile_is_filled": torch.tensor(index.source.tiles),
            "actions": tensors["actions"] if has_actions else torch.zeros(inputs.horizon, inputs.action_dim),
            "action_is_pad": tensors["action_is_pad"] if has_actions else torch.ones(inputs.horizon, dtype=torch.bool),
            "has_actions": has_actions,
            "state": tensors["state"] if has_state else torch.zeros(inputs.state_dim),
            "has_state": has_state,
            "text": text,
            "text_is_pad": torch.arange(inputs.text_len) >= len(embedding),
            "instruction": instruction,
            "source": index.source.name,
            "episode": episode,
            "frame": frame,
            "copy": copy,
            "is_augmented": index.source.is_augmented(frame, copy),
        }


def _set_of_robot(url: str, robot: str | None) -> str:
    urls = robot_sets(url)
    if len(urls) == 1 and robot is None:
        return url
    by_name = {read_version(each).robot: each for each in urls}
    if robot not in by_name:
        raise UserError(f"{url} holds the robots {format_list(by_name)}; choose one with Dataset(url, robot=NAME)")
    return by_name[robot]


def _read_text(shards: ShardSet, source: int, row: int) -> tuple[str, Tensor]:
    """Returns an instruction and its embedding."""
    return shards.label(source, row, "text")["instruction"], shards.text(source, row)


def _choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            # Every rank would otherwise read every window.
            raise UserError("call stream() after torch.distributed.init_process_group(), or give rank and world_size")
        return 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UserError(
            f"stream() needs both rank and world_size, with 0 <= rank < world_size, not {rank} and {world_size}"
        )
    return rank, world_size
