"""From a released checkpoint to a model folder. Sizes come from its tensors, and nothing else is guessed."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from wamkit.checkpoints.card import card_files
from wamkit.checkpoints.folder import Origin, Precision, local_copy, write_model
from wamkit.checkpoints.formats.fastwam import SIZES, read_fastwam, sizes_of
from wamkit.checkpoints.formats.fastwam_statistics import read_statistics
from wamkit.checkpoints.tensors import check_shapes, shapes_of
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.model import WAN, Architecture
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Encoders, Inputs, ModelSpec, Scaling, Tile
from wamkit.configs.system import storage
from wamkit.configs.system.hub import REPO, Snapshot, hub_name, is_folder
from wamkit.data_prep.encoders import identify_encoders
from wamkit.data_prep.encoders.weights import UMT5_WIDTH
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import stored_shapes, weight_table

log = logging.getLogger(__name__)

# What the file does not record. The defaults of training would load cleanly here, and act badly.
UNRECORDED = {
    "model.paradigm": "latent (Fast-WAM), explicit (FastWAM-Joint) or simple (Simple-WAM)",
    "model.video_shift": "its video_scheduler.infer_shift, usually 5",
    "model.action_shift": "its action_scheduler.infer_shift: 5, or 1 in later Fast-WAM checkpoints",
    "data.normalization": "minmax or meanstd",
    "prepare.fps": "the control rate of its data",
}
# The settings of training and of reading data say nothing about a checkpoint.
USED = {
    "data.normalization",
    "data.protocol",
    *(f"model.{name}" for name in Architecture.model_fields),
    *(f"prepare.{name}" for name in ("cameras", "tile_height", "tile_width", *Inputs.model_fields)),
}


def import_fastwam(file: str, statistics: str, out: str, settings: Settings, typed: Iterable[str] = ()) -> None:
    """Writes the model folder `out`. `typed` names the settings from the command line, which must all take effect."""
    typed = set(typed)
    cameras = {"prepare.cameras", "prepare.tile_height", "prepare.tile_width"}
    if idle := sorted(typed - (USED - cameras if settings.prepare.tiles else USED)):
        raise UserError(f"{idle[0]} has no effect on this import; leave it out")
    if lacking := unrecorded(settings):
        raise UserError(f"a checkpoint does not record these, so give each as KEY=VALUE:\n{lacking}")
    with _on_disk(statistics) as path:
        action, state = read_statistics(str(path))
    with _on_disk(file) as path:
        tensors = read_fastwam(path)
        sizes = sizes_of(shapes_of(tensors), file)
        if (len(action.min), len(state.min)) != (sizes["action_dim"], sizes["state_dim"]):
            raise UserError(
                f"{statistics} is for {len(action.min)} action and {len(state.min)} state values, and {file} has "
                f"{sizes['action_dim']} and {sizes['state_dim']}; give the statistics released beside it"
            )
        architecture, data = _architecture(settings, sizes), settings.data
        for name, value in architecture:
            if f"model.{name}" in typed and value != getattr(settings.model, name):
                raise UserError(f"{file} has model.{name}={value}, which no setting changes; leave that out")
        spec = ModelSpec(
            architecture=architecture,
            inputs=_inputs(settings.prepare, sizes),
            scaling=Scaling(mode=data.normalization, action=action, state=state, as_released=data.protocol == "paper"),
        )
        check_shapes(stored_shapes(weight_table(WorldActionModel.on_meta(spec))), shapes_of(tensors), file)
        head = tensors[SIZES["action_dim"][0]].detach().float().numpy()
        base = WAN if spec.architecture.width == Architecture().width else None
        origin = Origin(kind="import", id=hashlib.sha256(head.tobytes()).hexdigest()[:32], base_model=base)
        precision: Precision = "bf16" if all(t.dtype == torch.bfloat16 for t in tensors.values()) else "fp32"
        write_model(out, spec, origin, tensors, precision, card_files)


def unrecorded(settings: Settings) -> str:
    """A line for each setting that import needs and these lack."""
    given = _given(settings)
    lines = [f"  {key}: {meaning}" for key, meaning in UNRECORDED.items() if key not in given]
    if not (settings.prepare.tiles or settings.prepare.cameras):
        lines.append("  prepare.tiles or prepare.cameras: its cameras, in their order")
    return "\n".join(lines)


def _given(settings: Settings) -> set[str]:
    parts = settings.model_dump(exclude_unset=True, exclude_none=True)
    return {f"{part}.{key}" for part, values in parts.items() for key in values}


def _architecture(settings: Settings, sizes: dict[str, int]) -> Architecture:
    wan, inner, head_dim = Architecture(), sizes["inner"], settings.model.head_dim
    if inner == sizes["width"] == wan.width and sizes["ffn"] == wan.ffn and head_dim != wan.head_dim:
        raise UserError(
            f"these are Wan2.2's sizes, whose heads have {wan.head_dim} values, not model.head_dim={head_dim}"
        )
    if inner % head_dim or (inner != wan.width and "model.head_dim" not in _given(settings)):
        raise UserError(
            "a checkpoint does not record its head size, and these are not Wan2.2's sizes; "
            f"add model.head_dim=N, the attn_head_dim that it was trained with, which divides {inner}"
        )
    found = {name: size for name, size in sizes.items() if name in Architecture.model_fields}
    found["heads"] = inner // head_dim
    if "model.round_times" not in _given(settings):
        found["round_times"] = True  # The code that writes such checkpoints trains in bf16.
    return validate(Architecture, settings.model.architecture.model_dump() | found)


def _inputs(prepare: PrepareSettings, sizes: dict[str, int]) -> Inputs:
    tiles = prepare.tiles or [
        Tile(camera=camera, height=prepare.tile_height, width=prepare.tile_width, left=number * prepare.tile_width)
        for number, camera in enumerate(prepare.cameras or ())
    ]
    if len({tile.camera for tile in tiles}) < len(tiles):
        raise UserError("prepare.cameras must name each camera only once")
    # A Hub model is not downloaded just to be hashed.
    name = prepare.encoders
    encoders, width = identify_encoders(name) if is_folder(name) else (Encoders(name=name), UMT5_WIDTH)
    if width != sizes["text_dim"] and (is_folder(name) or name == WAN):
        log.warning("it cannot act: it reads text of width %d, and prepare.encoders gives %d", sizes["text_dim"], width)
    found = {name: size for name, size in sizes.items() if name in Inputs.model_fields}
    given = prepare.model_dump(include={"fps", "prompt", "text_len", "action_names", "state_names"}, exclude_none=True)
    for part in ("action", "state"):
        if len(given.get(f"{part}_names", ())) not in (0, size := sizes[f"{part}_dim"]):
            raise UserError(f"prepare.{part}_names should name each of the checkpoint's {size} {part} values")
    return validate(Inputs, {"tiles": tiles, "encoders": encoders, **given, **found})


@contextmanager
def _on_disk(url: str) -> Iterator[Path]:
    """A local file, a URL, or `hf://OWNER/NAME[@REVISION]/PATH`."""
    if (match := re.fullmatch(rf"(hf://{REPO}(?:@[^/]+)?)/(.+)", url)) and (name := hub_name(match[1])):
        yield Path(Snapshot(name).download(match[2]))
        return
    if not storage.is_file(url):
        raise UserError(f"{url} is not a file; one on the Hub is written hf://OWNER/NAME/FILE")
    with TemporaryDirectory(prefix="wamkit-") as scratch:
        yield Path(local_copy(url, scratch))
