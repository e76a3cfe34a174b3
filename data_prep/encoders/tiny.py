"""The weight-free encoders of the `tiny` preset. Shards and models depend on these numbers: never change them."""

import hashlib
import re
import unicodedata
from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from wamkit.configs.spec import SPACE_FACTOR, TIME_FACTOR
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder, to_pixels

TEXT_DIM = 64
POOL = 4
CHUNK_SIZE = 8  # frames or windows: few enough to stay in the processor's cache
GAIN = 2  # pixels in [−1, 1] have a spread of about a half
# Chinese and Japanese have no spaces, so each of their characters is a word.
_CJK = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+|\S")


class TinyCodec(VideoEncoder):
    """Averages 4×4 pixels and stacks 4×4 such cells into 48 channels. A later latent frame averages four frames."""

    @override
    def encode(self, video: Tensor) -> Tensor:
        batch, _, length = video.shape[:3]
        windows = torch.arange(batch * length, device=self.device).view(batch, length)
        return self.encode_windows(video.transpose(1, 2).flatten(0, 1), windows)

    @override
    def encode_windows(self, frames: Tensor, windows: Tensor) -> Tensor:
        # Sums of whole numbers are exact, so the result depends on neither batch nor device.
        cells = torch.cat([_pool(chunk) for chunk in frames.split(CHUNK_SIZE)]).to(self.device)
        windows = windows.to(self.device)
        # The first frame is repeated, so that it fills a latent frame by itself.
        first_frames = windows[:, :1].expand(-1, TIME_FACTOR)
        groups = torch.cat([first_frames, windows[:, 1:]], 1).unflatten(1, (-1, TIME_FACTOR))
        latents = cells.new_empty(len(groups), cells.shape[1], groups.shape[1], *cells.shape[2:], dtype=self.dtype)
        middle = 127.5 * POOL * POOL * TIME_FACTOR
        for chunk, target in zip(groups.split(CHUNK_SIZE), latents.split(CHUNK_SIZE), strict=True):
            sums = _sum_fours(cells.index_select(0, chunk.flatten()), 0).unflatten(0, chunk.shape[:2])
            target.copy_(sums.float().sub_(middle).mul_(GAIN / middle).transpose(1, 2))
        return latents

    @override
    def decode(self, latents: Tensor) -> Tensor:
        cells = pixel_shuffle(latents.to(self.device).transpose(1, 2), SPACE_FACTOR // POOL).transpose(1, 2)
        video = to_pixels(cells / GAIN).repeat_interleave(TIME_FACTOR, 2)[:, :, TIME_FACTOR - 1 :]
        return video.repeat_interleave(POOL, 3).repeat_interleave(POOL, 4)


def _pool(frames: Tensor) -> Tensor:
    # numpy widens as it sums, which spares a wide copy of every pixel.
    rows = frames.cpu().unflatten(2, (-1, POOL)).numpy().sum(3, dtype=np.int16)
    return pixel_unshuffle(_sum_fours(torch.from_numpy(rows), 3), SPACE_FACTOR // POOL)


def _sum_fours(values: Tensor, axis: int) -> Tensor:
    """Sums each four neighbours along `axis`. This is several times faster than torch's integer `sum`."""
    a, b, c, d = values.unflatten(axis, (-1, 4)).unbind(axis + 1)
    return (a + b).add_(c).add_(d)


class HashedWords(TextEncoder):
    """A word's vector is its hash. A quarter of it also hashes the word before, so that order matters."""

    def _tokenize(self, prompt: str) -> list[int]:
        words = _WORD.findall(unicodedata.normalize("NFKC", prompt).lower())
        return [int.from_bytes(hashlib.shake_256(word.encode(errors="replace")).digest(8)) for word in words] + [0]

    def _embed(self, tokens: list[list[int]]) -> list[Tensor]:
        return [torch.stack([_vector(*pair) for pair in zip([0, *ids], ids, strict=False)]) for ids in tokens]


def _vector(previous: int, word: int) -> Tensor:
    own = hashlib.shake_256(word.to_bytes(8)).digest(TEXT_DIM * 3 // 4)
    pair = hashlib.shake_256(previous.to_bytes(8) + word.to_bytes(8)).digest(TEXT_DIM // 4)
    return (torch.tensor(list(own + pair)) - 127.5) / 64
