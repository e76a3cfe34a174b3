"""A picture of one window, decoded from the latents that the model is fed."""

from typing import Any

import torch
from PIL import Image, ImageDraw

from wamkit.configs.errors import UserError
from wamkit.configs.spec import FRAME_STRIDE
from wamkit.configs.system import storage
from wamkit.data_prep.encoders import load_video_encoder
from wamkit.data_prep.shards.reader import ShardSet

COLUMNS = 3
CAPTION = 14  # pixels above each frame


def draw_window(shards: ShardSet, number: int, out: str, encoders: str | None = None) -> dict[str, Any]:
    """Writes a PNG of window `number`, counted through the sources, and returns what else the window holds."""
    source, row = _locate(shards, number)
    window, label = shards.window(source, row), shards.label(source, row)
    codec = load_video_encoder(
        shards.manifest.inputs.encoders, "cuda" if torch.cuda.is_available() else "cpu", encoders
    )
    frames = codec.decode(window["latents"][None].to(codec.dtype))[0].permute(1, 2, 3, 0).cpu().numpy()
    count, height, width, _ = frames.shape
    picture = Image.new("RGB", (COLUMNS * width, -(-count // COLUMNS) * (height + CAPTION)), "white")
    for at, (frame, is_pad) in enumerate(zip(frames, window["frame_is_pad"], strict=True)):
        left, top = at % COLUMNS * width, at // COLUMNS * (height + CAPTION)
        picture.paste(Image.fromarray(frame), (left, top + CAPTION))
        caption = "past the end" if is_pad else f"frame {label['frame'] + at * FRAME_STRIDE}"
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
