"""Joins camera frames into the one image that the model sees. Preparing and acting both use this code."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from wamkit.configs.spec import Tile

GREY = 128


def tile_images(images: Mapping[str, np.ndarray], tiles: Sequence[Tile], out: np.ndarray | None = None) -> Tensor:
    """Resizes each camera's frame into its tile, and returns the whole image as uint8 [3, H, W].

    Args:
        images: RGB frames by camera, uint8 [height, width, 3] of any size.
        tiles: The layout. A tile whose camera has no frame is mid-grey.
        out: An array to write the result into.
    """
    if out is None:
        height = max(tile.top + tile.height for tile in tiles)
        width = max(tile.left + tile.width for tile in tiles)
        out = np.empty((3, height, width), np.uint8)
    out.fill(GREY)
    for tile in tiles:
        if tile.camera in images:
            planes = resize(images[tile.camera], (tile.height, tile.width)).transpose(2, 0, 1)
            out[:, tile.top : tile.top + tile.height, tile.left : tile.left + tile.width] = planes
    return torch.from_numpy(out)


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resizes `image` to `size`, a height and width, with an antialiased bilinear filter.

    An image of that size is returned as it is, so resizing ahead of `tile_images` changes nothing.
    """
    if image.shape[:2] == size:
        return image
    # Channels stay last in memory, which torch's fast resize needs. Its views cost more than numpy's.
    pixels = np.require(image, requirements=["C", "W"]).reshape(1, *image.shape).transpose(0, 3, 1, 2)
    return interpolate(torch.from_numpy(pixels), size, mode="bilinear", antialias=True).numpy()[0].transpose(1, 2, 0)
