"""Tells cameras from depth maps, and brings stored pictures of any channel layout to RGB."""

import io
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from wamkit.data_prep.sources.episodes import BrokenEpisode

MIN_SIDE = 16  # a smaller array is a matrix of values
_DEPTH = re.compile(r"depths?([_-]?(map|image|img|raw|mm|\d+))*($|[./](?!.*(rgb|colou?r)))", re.IGNORECASE)


def is_depth(name: str, channels: int | None = None) -> bool:
    """Returns whether the camera `name` with that many `channels` records depth.

    It goes by the name, since LeRobot calls every video colour. `front_depth` is depth, and `depth_cam_rgb` is not.
    """
    return bool(_DEPTH.search(name)) or ("depth" in name.lower() and channels == 1)


def count_channels(shape: Sequence[int | None]) -> int | None:
    """Returns the channels of a picture of that `shape`, or None if it is not the shape of a picture.

    The channels may be first, last or absent.
    """
    small = [size for size in shape if not size or size < MIN_SIDE]
    if len(shape) - len(small) != 2 or small not in ([], [1], [3], [4]):
        return None
    return small[0] if small else 1


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Returns a grey, RGB or RGBA `image` as uint8 [height, width, 3]."""
    if image.dtype != np.uint8:
        raise BrokenEpisode(
            f"a camera holds {image.dtype}, not 8-bit pictures; convert it, or choose with prepare.cameras"
        )
    image = np.atleast_3d(image)
    if image.shape[2] > 4:  # The channels come first.
        image = image.transpose(1, 2, 0)
    return image.repeat(3, 2) if image.shape[2] == 1 else image[..., :3]


def decode_image(data: bytes) -> np.ndarray:
    """Decodes the content of an image file to upright uint8 [height, width, 3]."""
    with Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "BMP", "TIFF"]) as image:
        ImageOps.exif_transpose(image, in_place=True)
        # Integer and float images are not converted, so that `to_rgb` refuses them.
        keeps_mode = image.mode.startswith(("RGB", "I", "F"))
        return to_rgb(np.array(image if keeps_mode else image.convert("RGB")))
