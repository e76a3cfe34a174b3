"""Works out what a released checkpoint's model is. Its tensors give the sizes, and the settings give all the rest."""

import hashlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from wamkit.checkpoints.folder import Precision
from wamkit.checkpoints.formats.fastwam import SIZES
from wamkit.checkpoints.origin import Origin
from wamkit.configs.errors import UserError
from wamkit.configs.keys import dotted
from wamkit.configs.load import validate
from wamkit.configs.model import WAN, Architecture
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Encoders, Inputs, Scaling, Statistics

# The file does not record these. With the defaults of training, the model would load cleanly and act badly.
_UNRECORDED = {
    "model.paradigm": "latent (Fast-WAM), explicit (FastWAM-Joint) or simple (Simple-WAM)",
    "model.video_shift": "its video_scheduler.infer_shift, usually 5",
    "model.action_shift": "its action_scheduler.infer_shift: 5, or 1 in later Fast-WAM checkpoints",
    "data.normalization": "minmax or meanstd",
    "prepare.fps": "the control rate of its data",
}
# An import uses only these keys. The settings of training and of reading data say nothing about a checkpoint.
_USED_KEYS = {
    "data.normalization",
    "data.protocol",
    *(f"model.{name}" for name in Architecture.model_fields),
    *(f"prepare.{name}" for name in Inputs.model_fields),
}
_USED_WITHOUT_TILES = {"prepare.cameras", "prepare.tile_height", "prepare.tile_width"}


def check_import_settings(settings: Settings, typed_keys: Collection[str]) -> None:
    """Refuses `settings` that lack what a checkpoint omits, and any of `typed_keys` that an import would ignore."""
    used = _USED_KEYS if settings.prepare.tiles else _USED_KEYS | _USED_WITHOUT_TILES
    if unused := sorted(set(typed_keys) - used):
        raise UserError(f"{unused[0]} has no effect on this import; leave it out")
    if missing := unrecorded(settings):
        raise UserError(f"a checkpoint does not record these, so give each as KEY=VALUE:\n{missing}")


def unrecorded(settings: Settings) -> str:
    """Returns a line for each setting that a checkpoint does not record, and that `settings` do not give."""
    set_keys = _set_keys(settings)
    lines = [f"  {key}: {meaning}" for key, meaning in _UNRECORDED.items() if key not in set_keys]
    if not (settings.prepare.tiles or settings.prepare.cameras):
        lines.append("  prepare.tiles or prepare.cameras: its cameras, in their order")
    return "\n".join(lines)


def _set_keys(settings: Settings) -> set[str]:
    """Returns the keys that a preset, a file or an override set, as opposed to those left at their defaults."""
    return set(dotted(settings.model_dump(exclude_unset=True, exclude_none=True)))


def imported_architecture(
    settings: Settings, sizes: dict[str, int], typed_keys: Collection[str], file: str
) -> Architecture:
    """Returns the architecture of `settings`, with the sizes of the checkpoint.

    Args:
        settings: The settings of the import.
        sizes: The sizes that `sizes_of` found in the checkpoint.
        typed_keys: The keys that the user typed. One that contradicts the checkpoint is refused.
        file: The checkpoint's name, for errors.
    """
    _check_head_dim(settings, sizes)
    found = {name: size for name, size in sizes.items() if name in Architecture.model_fields}
    found["heads"] = sizes["inner"] // settings.model.head_dim
    if "model.round_times" not in _set_keys(settings):
        found["round_times"] = True  # The code that writes such checkpoints trains in bf16.
    architecture = validate(Architecture, settings.model.architecture.model_dump() | found)
    for name, value in architecture:
        if f"model.{name}" in typed_keys and value != getattr(settings.model, name):
            raise UserError(f"{file} has model.{name}={value}, which no setting changes; leave that out")
    return architecture


def _check_head_dim(settings: Settings, sizes: dict[str, int]) -> None:
    wan = Architecture()
    inner = sizes["inner"]
    head_dim = settings.model.head_dim
    has_wan_sizes = inner == sizes["width"] == wan.width and sizes["ffn"] == wan.ffn
    if has_wan_sizes and head_dim != wan.head_dim:
        raise UserError(
            f"these are Wan2.2's sizes, whose heads have {wan.head_dim} values, not model.head_dim={head_dim}"
        )
    is_guess = inner != wan.width and "model.head_dim" not in _set_keys(settings)
    if inner % head_dim or is_guess:
        raise UserError(
            "a checkpoint does not record its head size, and these are not Wan2.2's sizes; "
            f"add model.head_dim=N, the attn_head_dim that it was trained with, which divides {inner}"
        )


def imported_inputs(prepare: PrepareSettings, sizes: dict[str, int], encoders: Encoders) -> Inputs:
    """Returns the model's inputs, from the `prepare` settings, the checkpoint's `sizes` and its `encoders`."""
    tiles = prepare.tiles_for(prepare.cameras or ())
    if len({tile.camera for tile in tiles}) < len(tiles):
        raise UserError("prepare.cameras must name each camera only once")
    for part, names in [("action", prepare.action_names), ("state", prepare.state_names)]:
        size = sizes[f"{part}_dim"]
        if names and len(names) != size:
            raise UserError(f"prepare.{part}_names should name each of the checkpoint's {size} {part} values")
    found = {name: size for name, size in sizes.items() if name in Inputs.model_fields}
    values = prepare.model_dump(include={"fps", "prompt", "text_len", "action_names", "state_names"}, exclude_none=True)
    return validate(Inputs, {"tiles": tiles, "encoders": encoders, **prepare.window, **values, **found})


def imported_scaling(settings: Settings, action: Statistics, state: Statistics) -> Scaling:
    """Returns the normalising of `settings`, with the released statistics of the `action` and the `state`."""
    data = settings.data
    if data.normalization == "quantile" or data.relative_actions:
        raise UserError(
            "wamkit imports checkpoints with absolute actions and `minmax` or `meanstd` normalising only; "
            "leave out data.relative_actions and data.normalization=quantile"
        )
    return Scaling(mode=data.normalization, action=action, state=state, as_released=data.protocol == "paper")


def imported_origin(tensors: Mapping[str, Tensor], architecture: Architecture) -> Origin:
    """Returns the origin of an imported model. Its id is a hash of the action head, which is quick to read."""
    head_name, _ = SIZES["action_dim"]
    head = tensors[head_name].detach().float().numpy()
    base_model = WAN if architecture.width == Architecture().width else None
    return Origin(kind="import", id=hashlib.sha256(head.tobytes()).hexdigest()[:32], base_model=base_model)


def stored_precision(tensors: Mapping[str, Tensor]) -> Precision:
    """Returns the precision that holds all of `tensors` without loss."""
    return "bf16" if all(tensor.dtype == torch.bfloat16 for tensor in tensors.values()) else "fp32"
