"""The `.pt` format of the released Fast-WAM and Simple-WAM checkpoints."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from wamkit.checkpoints.folder import DTYPES, Precision, cast
from wamkit.checkpoints.tensors import Shapes, check_shapes, shapes_of
from wamkit.configs.errors import UserError

PROPRIO = "proprio_encoder."
# Each size, as an axis of a tensor. `inner` is heads × head size, which no tensor tells apart.
SIZES = {
    "inner": ("mixtures.video.blocks.0.self_attn.q.weight", 0),
    "width": ("mixtures.video.blocks.0.ffn.0.weight", 1),
    "ffn": ("mixtures.video.blocks.0.ffn.0.weight", 0),
    "action_width": ("mixtures.action.blocks.0.ffn.0.weight", 1),
    "action_ffn": ("mixtures.action.blocks.0.ffn.0.weight", 0),
    "freq_dim": ("mixtures.video.time_embedding.0.weight", 1),
    "text_dim": ("mixtures.video.text_embedding.0.weight", 1),
    "action_dim": ("mixtures.action.head.weight", 0),
}


def read_fastwam(path: Path) -> dict[str, Tensor]:
    """The weights under their stored names. They are mapped, not read, and no code in the file is run."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise UserError(f"{path} is damaged, or holds more than tensors and cannot be loaded safely") from None
    parts = [content.get("mot"), content.get("proprio_encoder") or {}] if isinstance(content, dict) else [None]
    if not all(isinstance(part, dict) and all(isinstance(item, Tensor) for item in part.values()) for part in parts):
        raise UserError(f"{path} is not a Fast-WAM or Simple-WAM checkpoint: it has no `mot` entry of tensors")
    return dict(content["mot"]) | {
        PROPRIO + name: item for name, item in (content.get("proprio_encoder") or {}).items()
    }


def sizes_of(shapes: Shapes, origin: str) -> dict[str, int]:
    if missing := sorted({name for name, _ in SIZES.values() if len(shapes.get(name, ())) != 2}):
        raise UserError(f"{origin} is not a whole model (an adapter, or one expert alone?): it lacks {missing[0]}")
    layers = {match[1] for name in shapes if (match := re.match(r"mixtures\.\w+\.blocks\.(\d+)\.", name))}
    sizes = {size: shapes[name][axis] for size, (name, axis) in SIZES.items()}
    return sizes | {"layers": len(layers), "state_dim": (shapes.get(f"{PROPRIO}weight") or (0,))[-1]}


def write_fastwam(path: Path, tensors: Mapping[str, Tensor], precision: Precision, step: int | None) -> None:
    """`torch.save` wants all tensors at once, so they are mapped from a scratch file rather than held in memory."""
    dtype, shapes = DTYPES[precision], shapes_of(tensors)
    with TemporaryFile(dir=path.parent) as scratch:
        sizes = [
            scratch.write(cast(tensors, name, precision).flatten().view(torch.uint8).numpy().data) for name in shapes
        ]
        scratch.flush()
        pieces = np.split(np.memmap(scratch, np.uint8, "c"), np.cumsum(sizes)[:-1])
        mapped = {
            name: torch.frombuffer(piece, dtype=dtype).view(shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }
        proprio = {name.removeprefix(PROPRIO): item for name, item in mapped.items() if name.startswith(PROPRIO)}
        mot = {name: item for name, item in mapped.items() if not name.startswith(PROPRIO)}
        content = {"mot": mot, "step": step, "torch_dtype": str(dtype)} | (
            {"proprio_encoder": proprio} if proprio else {}
        )
        with path.open("wb") as file:
            torch.save(content, file)
        written = read_fastwam(path)
        check_shapes(shapes, shapes_of(written), str(path))
        if not all(torch.equal(written[name], mapped[name]) for name in shapes):
            raise UserError(f"{path} does not read back as it was written; check the disk")
