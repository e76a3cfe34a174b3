"""Crops, turns and recolours windows at random, on the video encoder's device, and encodes them."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from wamkit.configs.spec import Tile
from wamkit.data_prep.encoders.base import VideoEncoder
from wamkit.data_prep.shards.layout import Source, digest
from wamkit.data_prep.sources.base import short_name
from wamkit.data_prep.windows import FrameBlock

CROP = 0.95  # of each side
MAX_TURN = math.radians(5)
# Each is multiplied by a factor that is up to this far from 1.
BRIGHTNESS = 0.3
CONTRAST = 0.4
SATURATION = 0.5
LUMA = (0.299, 0.587, 0.114)
MIDDLE = 127.5
BATCH_WINDOWS = 16  # Augmented windows share no frames, so a whole block of them would take gigabytes.
_WRIST = re.compile("wrist|hand|gripper", re.IGNORECASE)


class Augmenter:
    """Makes and encodes the copies of one source's windows.

    Args:
        source: The source. Its name seeds the draws, and it says how many copies there are and which are clean.
        tiles: The tiles of the image.
        cameras: The source's camera for each tile that it fills. The other tiles stay grey.
    """

    def __init__(self, source: Source, tiles: Sequence[Tile], cameras: Mapping[str, str]) -> None:
        self._source = source
        self._tiles = [tile for tile in tiles if tile.camera in cameras]
        # A wrist camera is fixed to the gripper, so moving its image would misplace the gripper's target.
        self._on_wrist = [_is_wrist(tile.camera) or _is_wrist(cameras[tile.camera]) for tile in self._tiles]

    def encode(self, encoder: VideoEncoder, block: FrameBlock, episode: int) -> Tensor:
        """Returns the latents of each copy of each window in `block`, of that `episode`, in their stored order."""
        if self._source.clean_every == 1:
            return encoder.encode_windows(block.frames, block.windows)
        copies = self._source.copies
        rows = [(frame, copy) for frame in block.starts.tolist() for copy in range(copies)]
        # All that the loop needs crosses to the device here, so that the loop never waits for the device.
        draws = torch.from_numpy(np.stack([self._draw(episode, *row) for row in rows])).to(encoder.device)
        frames = block.frames.to(encoder.device)
        windows = block.windows.repeat_interleave(copies, 0).to(encoder.device)
        latents = []
        for first in range(0, len(rows), BATCH_WINDOWS):
            videos = frames[windows[first : first + BATCH_WINDOWS]]
            for row, video in enumerate(videos, first):
                if self._source.is_augmented(*rows[row]):
                    self._apply(video, draws[row])
            images = videos.flatten(0, 1)
            numbers = torch.arange(len(images), device=encoder.device).view(videos.shape[:2])
            latents.append(encoder.encode_windows(images, numbers))
        return torch.cat(latents)

    def _draw(self, episode: int, frame: int, copy: int) -> np.ndarray:
        """Returns one window's draws [tiles, 18]: for each tile, a 2×3 map of places and a 3×4 map of colours."""
        random = np.random.default_rng(int(digest([self._source.name, int(episode), frame, copy]), 16))
        maps = [np.append(_draw_warp(random, tile), _draw_colours(random)) for tile in self._tiles]
        return np.array(maps, np.float32)

    def _apply(self, video: Tensor, draws: Tensor) -> None:
        """Changes each camera's tile in `video`, uint8 [T, 3, H, W], in place. All frames share the `draws`."""
        for tile, on_wrist, draw in zip(self._tiles, self._on_wrist, draws, strict=True):
            view = video[..., tile.top : tile.top + tile.height, tile.left : tile.left + tile.width]
            pixels = view.float()
            if not on_wrist:
                planes = pixels.flatten(0, 1)[None]
                grid = affine_grid(draw[:6].view(1, 2, 3), list(planes.shape), align_corners=False)
                # The corners that a turn takes past the edge repeat the edge, and so are never black.
                pixels = grid_sample(planes, grid, padding_mode="border", align_corners=False).view(view.shape)
            colours = draw[6:].view(3, 4)
            pixels = torch.baddbmm(colours[:, 3:], colours[:, :3].expand(len(view), 3, 3), pixels.flatten(2))
            view.copy_(pixels.clamp_(0, 255).round_().view(view.shape))


def _is_wrist(camera: str) -> bool:
    return bool(_WRIST.search(f"{camera} {short_name(camera)}"))


def _draw_warp(random: np.random.Generator, tile: Tile) -> np.ndarray:
    """Returns the map [2, 3] from a place in the result to one in `tile`. Both sides run from −1 to 1."""
    angle = random.uniform(-MAX_TURN, MAX_TURN)
    shift = random.uniform(CROP - 1, 1 - CROP, 2)
    cos = math.cos(angle)
    sin = math.sin(angle)
    aspect = tile.width / tile.height  # Without it, a turn would shear a tile that is not square.
    return np.column_stack([CROP * np.array([[cos, -sin / aspect], [sin * aspect, cos]]), shift])


def _draw_colours(random: np.random.Generator) -> np.ndarray:
    """Returns the map [3, 4] from a pixel's red, green, blue and a 1 to its new colour."""
    brightness, contrast, saturation = 1 + random.uniform(-1, 1, 3) * (BRIGHTNESS, CONTRAST, SATURATION)
    saturated = saturation * np.eye(3) + (1 - saturation) * np.array(LUMA)
    # Contrast is about mid-grey. About the window's mean, the current frame would tell something of the future.
    return np.column_stack([contrast * brightness * saturated, np.full(3, (1 - contrast) * MIDDLE)])
