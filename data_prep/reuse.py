"""Reads, from the stored version of a source that has changed, the latents and embeddings that still hold."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from wamkit.configs.data import LoaderSettings
from wamkit.data_prep.shards.facts import has_facts
from wamkit.data_prep.shards.fetch import ByteRange, Fetcher
from wamkit.data_prep.shards.layout import Source, StoredSource
from wamkit.data_prep.shards.reader import SourceIndex
from wamkit.data_prep.windows import Segment

BLOCK_WINDOWS = 128
_CAMERA_NOTE = ": camera "  # follows the episode's name in a note on a dead camera


class StoredBlock(NamedTuple):
    """Neighbouring windows that are encoded already."""

    starts: np.ndarray  # [B]
    latents: Tensor  # [B · copies, ...]


class EarlierVersion:
    """The stored version of a source, open in this process.

    Args:
        url: The shard set.
        stored: The source's entry in the manifest.
        successor: The source as it is now.
    """

    def __init__(self, url: str, stored: StoredSource, successor: Source) -> None:
        self._fetcher = Fetcher(url, LoaderSettings(workers=0))
        self.index = SourceIndex(self._fetcher, stored)
        self.has_facts = has_facts(url, stored.source)
        self._successor = successor

    def close(self) -> None:
        """Ends its threads."""
        self._fetcher.close()

    def find_episode(self, number: int, video: str) -> int | None:
        """Returns the row of a stored episode with the latents that episode `number`, with that `video` hash, needs."""
        return self._episode_rows.get(self._key(number, video)) if video else None

    def _key(self, number: int, video: str) -> tuple[str, int | None]:
        # Augmentation is seeded by the episode's number.
        return video, number if self._successor.clean_every > 1 else None

    @cached_property
    def _episode_rows(self) -> dict[tuple[str, int | None], int]:
        shared_files = {source.details.get("shared_files") for source in (self.index.source, self._successor)}
        if not self.has_facts or len(shared_files) > 1:
            return {}
        episodes = zip(self.index.episodes["number"].tolist(), self.index.facts, strict=True)
        keys = [self._key(number, facts.video) for number, facts in episodes]
        # A reader's default hash cannot tell apart episodes of one name in one file.
        counts = Counter(keys if "shared_files" in self._successor.details else ())
        return {key: row for row, key in enumerate(keys) if counts[key] < 2}

    def read_segment(self, row: int, segment: Segment) -> Iterator[StoredBlock]:
        """Yields the latents of the windows in `segment`, from the stored episode in that `row`."""
        source = self.index.source
        starts = np.arange(segment.start, segment.stop, source.stride)
        for first in range(0, len(starts), BLOCK_WINDOWS):
            block = starts[first : first + BLOCK_WINDOWS]
            first_row = self.index.first_windows[row] + block[0] // source.stride * source.copies
            rows = first_row + np.arange(len(block) * source.copies)
            assert (self.index.windows["frame"][rows] == block.repeat(source.copies)).all(), "other windows are stored"
            records = self._read([self.index.span("windows", row) for row in rows])
            yield StoredBlock(block, torch.stack([safetensors.torch.load(record)["latents"] for record in records]))

    def _read(self, spans: Sequence[ByteRange]) -> Iterator[bytes]:
        """Yields the bytes of the ascending `spans`, with one request for those in each tar."""
        for path, group in groupby(spans, lambda span: span.path):
            in_tar = list(group)
            start = in_tar[0].offset
            data = self._fetcher.read(ByteRange(path, start, in_tar[-1].offset + in_tar[-1].size - start, None))
            for span in in_tar:
                record = data[span.offset - start : span.offset - start + span.size]
                # The fetcher tries again, and reports the damage if there is any.
                yield record if zlib.crc32(record) == span.crc else self._fetcher.read(span)

    def camera_notes(self, row: int) -> list[str]:
        """Returns the notes on dead cameras of the stored episode in that `row`, which only decoding can find."""
        return self._camera_notes.get(self.index.lists["episodes"][row], [])

    @cached_property
    def _camera_notes(self) -> dict[str, list[str]]:
        notes = defaultdict(list)
        for note in self.index.stored.notes:
            name = note.rpartition(_CAMERA_NOTE)[0]
            notes[name].append(note.removeprefix(f"{name}: "))
        return notes

    def embeddings(self, instructions: Sequence[str]) -> dict[str, Tensor]:
        """Returns the embeddings of those `instructions` that are stored."""
        known = [instruction for instruction in instructions if instruction in self._text_rows]
        spans = [self.index.span("text", self._text_rows[instruction]) for instruction in known]
        records = zip(known, self._fetcher.map(self._fetcher.read, spans), strict=True)
        return {instruction: safetensors.torch.load(record)["embedding"] for instruction, record in records}

    @cached_property
    def _text_rows(self) -> dict[str, int]:
        labels = self._fetcher.map(lambda row: self.index.label("text", row), range(len(self.index.text)))
        return {label["instruction"]: row for row, label in enumerate(labels)}
