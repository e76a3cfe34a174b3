"""The `.pt` format of the released Fast-WAM and Simple-WAM checkpoints."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from wamkit.checkpoints.folder import DTYPES, Precision
from wamkit.checkpoints.tensors import Shapes, check_shapes, shapes_of
from wamkit.checkpoints.views import cast
from wamkit.configs.errors import UserError

PROPRIO = "proprio_encoder."
# The tensor and the axis that give each size. `inner` is heads × head size; no tensor gives those two separately.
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
    """Returns the weights in the file `path` by name. They are memory-mapped, and no code in the file is run."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise UserError(f"{path} is damaged, or holds more than tensors and cannot be loaded safely") from None
    entries = content if isinstance(content, dict) else {}
    experts = entries.get("mot")
    proprio = entries.get("proprio_encoder") or {}
    if not (_holds_tensors(experts) and _holds_tensors(proprio)):
        raise UserError(f"{path} is not a Fast-WAM or Simple-WAM checkpoint: it has no `mot` entry of tensors")
    return dict(experts) | {PROPRIO + name: tensor for name, tensor in proprio.items()}


def _holds_tensors(entry: object) -> TypeGuard[dict[str, Tensor]]:
    return isinstance(entry, dict) and all(isinstance(item, Tensor) for item in entry.values())


def sizes_of(shapes: Shapes, origin: str) -> dict[str, int]:
    """Returns the model's sizes, as the `shapes` of its tensors give them. Errors call the file `origin`."""
    missing = sorted({name for name, _ in SIZES.values() if len(shapes.get(name, ())) != 2})
    if missing:
        raise UserError(f"{origin} is not a whole model (an adapter, or one expert alone?): it lacks {missing[0]}")
    sizes = {size: shapes[name][axis] for size, (name, axis) in SIZES.items()}
    blocks = [re.match(r"mixtures\.\w+\.blocks\.(\d+)\.", name) for name in shapes]
    sizes["layers"] = len({match[1] for match in blocks if match})
    proprio_shape = shapes.get(f"{PROPRIO}weight")
    sizes["state_dim"] = proprio_shape[-1] if proprio_shape else 0
    return sizes


def write_fastwam(path: Path, tensors: Mapping[str, Tensor], precision: Precision, step: int | None) -> None:
    """Writes `tensors` in `precision` to the file `path`, as the checkpoint of `step`, and reads it back to check."""
    dtype = DTYPES[precision]
    shapes = shapes_of(tensors)
    # `torch.save` needs all tensors at once, so they are mapped from a scratch file rather than held in memory.
    with TemporaryFile(dir=path.parent) as scratch:
        sizes = [
            scratch.write(cast(tensors, name, DTYPES[precision]).flatten().view(torch.uint8).numpy().data)
            for name in shapes
        ]
        scratch.flush()
        pieces = np.split(np.memmap(scratch, np.uint8, "c"), np.cumsum(sizes)[:-1])
        mapped = {
            name: torch.frombuffer(piece, dtype=dtype).view(shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
        }
        proprio = {name.removeprefix(PROPRIO): item for name, item in mapped.items() if name.startswith(PROPRIO)}
        mot = {name: item for name, item in mapped.items() if not name.startswith(PROPRIO)}
        content = {"mot": mot, "step": step, "torch_dtype": str(dtype)}
        if proprio:
            content["proprio_encoder"] = proprio
        with path.open("wb") as file:
            torch.save(content, file)
        written = read_fastwam(path)
        check_shapes(shapes, shapes_of(written), str(path))
        if not all(torch.equal(written[name], mapped[name]) for name in shapes):
            raise UserError(f"{path} does not read back as it was written; check the disk")
