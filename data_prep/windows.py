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

from wamkit.configs.spec import Inputs, Tile
from wamkit.configs.system.machine import usable_cores
from wamkit.data_prep.images import resize, tile_images
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.episodes import EpisodeRows, FrameRequest, Frames, SourceEpisode
from wamkit.data_prep.sources.health import watch_camera

BLOCK_FRAMES = 128
MIN_BLOCK_WINDOWS = 16  # under a stride, so that a GPU still gets a full batch


class Segment(NamedTuple):
    """The frames of an episode at which one part's windows start. Only a long episode has several segments."""

    episode: SourceEpisode
    start: int
    stop: int


class FrameBlock(NamedTuple):
    """Neighbouring windows, which share most of their frames."""

    starts: np.ndarray  # [B]
    frames: Tensor  # uint8 [N, 3, H, W]
    windows: Tensor  # [B, T] into `frames`


def read_blocks(
    reader: SourceReader, segment: Segment, cameras: Mapping[str, str], inputs: Inputs, stop: Event, notes: list[str]
) -> Generator[FrameBlock, None, None]:
    """Yields the images of all windows that start in a segment, a block at a time. Each camera has a thread.

    Args:
        reader: The source's reader.
        segment: The episode, and the frames at which windows start.
        cameras: The reader's camera for each tile that it fills.
        inputs: The tiles and the frame rate.
        stop: Once this is set, decoding ends with `CancelledError`.
        notes: A note is appended here for each camera that turns out to be dead.
    """
    stride = reader.settings.stride
    starts = np.arange(segment.start, segment.stop, stride)
    numbers = np.minimum(_frame_numbers(starts, inputs), segment.episode.length - 1)
    wanted = np.unique(numbers).tolist()
    # A decoder's own threads cost more than they give while other cameras and the next episode keep the cores busy.
    threads = min(4, max(1, usable_cores() // (2 * len(cameras))))
    request = FrameRequest(segment.episode, wanted, inputs.fps, threads=threads)
    tiles = [tile for tile in inputs.tiles if tile.camera in cameras]
    streams = []
    for tile in tiles:
        camera = cameras[tile.camera]
        streams.append(watch_camera(_resized(reader, camera, request, tile, stop), camera, wanted, notes))
    block_windows = max(BLOCK_FRAMES // stride, MIN_BLOCK_WINDOWS)
    cache: dict[int, np.ndarray] = {}  # the tiled images, by frame number
    decoded = 0
    with ExitStack() as stack:
        for stream in streams:
            stack.callback(stream.close)
        pool = stack.enter_context(ThreadPoolExecutor(len(streams)))
        for first in range(0, len(starts), block_windows):
            block = numbers[first : first + block_windows]
            needed, windows = np.unique(block, return_inverse=True)
            cache = {number: image for number, image in cache.items() if number >= needed[0]}
            new = wanted[decoded : bisect_right(wanted, needed[-1])]
            decoded += len(new)
            # With the last frames a stream is run to its end, where its reader makes the last checks.
            limit = len(new) if decoded < len(wanted) else None
            by_camera: Iterator[list[np.ndarray]] = pool.map(list, [islice(stream, limit) for stream in streams])
            frames = np.empty((len(needed), 3, *inputs.image_size), np.uint8)
            slots = dict(zip(needed.tolist(), frames, strict=True))
            for number in slots.keys() & cache.keys():
                slots[number][:] = cache[number]
            cache |= slots
            for number, *resized in zip(new, *by_camera, strict=True):
                images = {tile.camera: image for tile, image in zip(tiles, resized, strict=True)}
                # With a stride, a frame may be decoded before the block that needs it, and so have no slot yet.
                cache[number] = tile_images(images, inputs.tiles, slots.get(number)).numpy()
            block_starts = starts[first : first + block_windows]
            yield FrameBlock(block_starts, torch.from_numpy(frames), torch.from_numpy(windows.reshape(block.shape)))


def _frame_numbers(starts: np.ndarray, inputs: Inputs) -> np.ndarray:
    """Returns the numbers [B, T] of the video frames of the windows at `starts`. Some may be past the episode's end."""
    return starts[:, None] + inputs.frame_stride * np.arange(inputs.video_frames)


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
    """Returns the middle of an upright phone video. Other shapes are kept whole, as the robot's cameras are."""
    height, width = frame.shape[:2]
    keep = max(1, round(width * tile.height / tile.width))
    return frame[(height - keep) // 2 :][:keep] if height > width and keep < height else frame


def window_tensors(starts: np.ndarray, length: int, rows: EpisodeRows, inputs: Inputs) -> dict[str, Tensor]:
    """Returns all tensors but the latents, for the windows at `starts` in an episode of `length` `rows`.

    Past the episode's end, the last action repeats and is flagged as padding.
    """
    steps = starts[:, None] + np.arange(inputs.horizon)
    arrays = {"frame_is_pad": _frame_numbers(starts, inputs) >= length}
    if rows.actions is not None:
        arrays["actions"] = rows.actions[np.minimum(steps, length - 1)]
        arrays["action_is_pad"] = steps >= length
    if rows.states is not None:
        arrays["state"] = rows.states[starts]
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
