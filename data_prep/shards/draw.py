"""A picture of one window, decoded from the latents that the model is fed."""

import math
from typing import Any

import torch
from PIL import Image, ImageDraw

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.data_prep.encoders import load_video_encoder
from wamkit.data_prep.shards.reader import ShardSet

COLUMNS = 3
CAPTION = 14  # pixels above each frame


def draw_window(shards: ShardSet, number: int, out: str, encoders: str | None = None) -> dict[str, Any]:
    """Draws one window, and returns all that it holds but its latents.

    Args:
        shards: The shard set.
        number: The window, counted from 0 through all sources.
        out: The URL of the PNG to write.
        encoders: A folder that stands in for the encoders' Hub name.
    """
    inputs = shards.manifest.inputs
    source, row = _locate(shards, number)
    window = shards.window(source, row)
    label = shards.label(source, row)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    codec = load_video_encoder(inputs.encoders, device, encoders)
    frames = codec.decode(window["latents"][None].to(codec.dtype))[0].permute(1, 2, 3, 0).cpu().numpy()
    count, height, width, _ = frames.shape
    picture = Image.new("RGB", (COLUMNS * width, math.ceil(count / COLUMNS) * (height + CAPTION)), "white")
    for position, (frame, is_pad) in enumerate(zip(frames, window["frame_is_pad"], strict=True)):
        left = position % COLUMNS * width
        top = position // COLUMNS * (height + CAPTION)
        picture.paste(Image.fromarray(frame), (left, top + CAPTION))
        caption = "past the end" if is_pad else f"frame {label['frame'] + position * inputs.frame_stride}"
        ImageDraw.Draw(picture).text((left + 2, top + 1), caption, fill="red" if is_pad else "black")
    with storage.writing(out) as path:
        picture.save(path, "PNG")
    return label | {name: tensor.tolist() for name, tensor in sorted(window.items()) if name != "latents"}


def _locate(shards: ShardSet, number: int) -> tuple[int, int]:
    first = 0
    for source, stored in enumerate(shards.manifest.sources):
        if first <= number < first + stored.windows:
            return source, number - first
        first += stored.windows
    raise UserError(f"there is no window {number}; the shards have windows 0 to {first - 1}")
