"""Cuts an episode into windows. Each frame is decoded and resized once, and only a few are held at a time."""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from threading import Event
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wamkit.configs.spec import FRAME_STRIDE, HORIZON, WINDOW_FRAMES, Inputs, Tile
from wamkit.configs.system.machine import usable_cores
from wamkit.data_prep.images import resize, tile_images
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.episodes import EpisodeRows, FrameRequest, Frames, SourceEpisode
from wamkit.data_prep.sources.health import watch_camera

BLOCK_FRAMES = 128
MIN_BLOCK_WINDOWS = 16  # under a stride, so that a GPU still gets a full batch


class Stretch(NamedTuple):
    """The frames of an episode at which one part's windows start: all of them, unless it is long."""

    episode: SourceEpisode
    start: int
    stop: int


class FrameBlock(NamedTuple):
    """Neighbouring windows, which share most of their frames."""

    starts: np.ndarray  # [B]
    frames: Tensor  # uint8 [N, 3, H, W]
    windows: Tensor  # [B, 9] into `frames`


def read_blocks(
    reader: SourceReader, stretch: Stretch, cameras: Mapping[str, str], inputs: Inputs, stop: Event, notes: list[str]
) -> Generator[FrameBlock, None, None]:
    """`cameras` gives the reader's camera for each tile that it fills. Each is read by a thread of its own.

    A camera that turns out to be dead is added to `notes`.
    """
    stride = reader.settings.stride
    starts = np.arange(stretch.start, stretch.stop, stride)
    numbers = np.minimum(starts[:, None] + FRAME_STRIDE * np.arange(WINDOW_FRAMES), stretch.episode.length - 1)
    wanted = np.unique(numbers).tolist()
    # A decoder's own threads cost more than they give while other cameras and the next episode keep the cores busy.
    threads = min(4, max(1, usable_cores() // (2 * len(cameras))))
    request = FrameRequest(stretch.episode, wanted, inputs.fps, threads=threads)
    tiles = [tile for tile in inputs.tiles if tile.camera in cameras]
    streams = [
        watch_camera(_resized(reader, cameras[tile.camera], request, tile, stop), cameras[tile.camera], wanted, notes)
        for tile in tiles
    ]
    size = max(BLOCK_FRAMES // stride, MIN_BLOCK_WINDOWS)
    held: dict[int, np.ndarray] = {}
    done = 0
    with ExitStack() as stack:
        for stream in streams:
            stack.callback(stream.close)
        pool = stack.enter_context(ThreadPoolExecutor(len(streams)))
        for first in range(0, len(starts), size):
            block = numbers[first : first + size]
            needed, windows = np.unique(block, return_inverse=True)
            held = {number: image for number, image in held.items() if number >= needed[0]}
            new = wanted[done : bisect_right(wanted, needed[-1])]
            done += len(new)
            # With the last frames a stream is run to its end, where its reader makes the last checks.
            pieces = [islice(stream, len(new) if done < len(wanted) else None) for stream in streams]
            batches: Iterator[list[np.ndarray]] = pool.map(list, pieces)
            frames = np.empty((len(needed), 3, *inputs.image_size), np.uint8)
            rows = dict(zip(needed.tolist(), frames, strict=True))
            for number in rows.keys() & held.keys():
                rows[number][:] = held[number]
            held |= rows
            for number, *resized in zip(new, *batches, strict=True):
                images = {tile.camera: image for tile, image in zip(tiles, resized, strict=True)}
                # Under a stride, a frame may be decoded before the block that needs it.
                held[number] = tile_images(images, inputs.tiles, rows.get(number)).numpy()
            yield FrameBlock(
                starts[first : first + size], torch.from_numpy(frames), torch.from_numpy(windows.reshape(block.shape))
            )


def _resized(reader: SourceReader, camera: str, request: FrameRequest, tile: Tile, stop: Event) -> Frames:
    with closing(reader.checked_frames(camera, request)) as frames:
        for frame in frames:
            if stop.is_set():
                raise CancelledError
            image = _crop_portrait(frame, tile) if isinstance(reader, ClipsReader) else frame
            if reader.settings.resize_first:
                image = resize(image, reader.settings.resize_first)
            image = resize(image, (tile.height, tile.width))[..., :3]
            yield image[..., ::-1] if reader.settings.swap_red_blue else image


def _crop_portrait(frame: np.ndarray, tile: Tile) -> np.ndarray:
    """The middle of an upright phone video. Other shapes are resized whole, as the robot's cameras are."""
    height, width = frame.shape[:2]
    keep = max(1, round(width * tile.height / tile.width))
    return frame[(height - keep) // 2 :][:keep] if height > width and keep < height else frame


def window_tensors(starts: np.ndarray, length: int, rows: EpisodeRows) -> dict[str, Tensor]:
    """All but the latents, for the windows at `starts`. Past the end the last action repeats, and is flagged."""
    steps = starts[:, None] + np.arange(HORIZON + 1)
    arrays = {"frame_is_pad": steps[:, ::FRAME_STRIDE] >= length}
    if rows.actions is not None:
        arrays["actions"] = rows.actions[np.minimum(steps[:, :HORIZON], length - 1)]
        arrays["action_is_pad"] = steps[:, :HORIZON] >= length
    if rows.states is not None:
        arrays["state"] = rows.states[starts]
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
