"""Builds `Settings` from layers: the defaults, then a preset or file, then overrides."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from wamkit.configs.errors import UserError, suggest
from wamkit.configs.files import Layer, read_layers, refuse_downloaded_code
from wamkit.configs.keys import Overrides, dotted, parse_overrides, require_known_key
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage

DEFAULT_CONFIG = "tiny"
# Setting one of these unsets the other, so that `train.steps=100` works over a preset that gives epochs.
_EXCLUSIVE_KEYS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}


def load_settings(config: str | os.PathLike[str] = DEFAULT_CONFIG, overrides: Overrides = ()) -> Settings:
    """Reads a preset or a YAML file, applies overrides to it, and checks the result.

        settings = load_settings("libero", {"run.dir": Path("runs/first"), "train.steps": 100})

    `wam settings` and docs/settings.md list every key.

    Args:
        config: A preset's name, or the path or URL of a YAML file.
        overrides: Values that replace the file's. Give `key=value` strings, as on the command line, or a mapping from
            dotted keys (or from sections, as in a file) to Python values. A single string is one override.

    Returns:
        Frozen settings. Their `replace` method makes a changed copy.

    Raises:
        UserError: A key is unknown, a value is impossible, a setting that you chose would have no effect, or a file
            from the Hub or the web names code to import.
    """
    if isinstance(config, os.PathLike):
        config = storage.absolute(os.fspath(config))  # A path never means a preset.
    layers = [*read_layers(config), Layer(parse_overrides(overrides))]
    settings = _merge(layers)
    _refuse_void_settings(settings, layers)
    return settings


def load_layers(config: str, layers: Sequence[Mapping[str, Any]]) -> Settings:
    """Returns the settings of the preset or file `config` with each of `layers` on top, in order, as a study needs."""
    return _merge([*read_layers(config), *(Layer(dotted(layer)) for layer in layers)])


def replace_settings(settings: Settings, overrides: Overrides) -> Settings:
    """Does the work of `Settings.replace`."""
    # Only what was set is carried over, since `wam import` tells a value that was given from a default.
    current = {f"{name}.{key}": getattr(section, key) for name, section in settings for key in section.model_fields_set}
    layers = [Layer(current, is_chosen=False), Layer(parse_overrides(overrides))]
    replaced = _merge(layers, settings.chosen_keys)
    _refuse_void_settings(replaced, layers)
    return replaced


def _merge(layers: list[Layer], chosen_before: Sequence[str] = ()) -> Settings:
    refuse_downloaded_code(layers)
    values: dict[str, Any] = {}
    chosen = list(chosen_before)
    for layer in layers:
        for key, other in _EXCLUSIVE_KEYS.items():
            if layer.values.get(key) is not None:
                values[other] = None
        values |= layer.values
        if layer.is_chosen:
            chosen += layer.values
    values |= _with_preset_arguments(values, layers)
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        require_known_key(key)
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    settings = validate(Settings, sections)
    settings._chosen_keys = tuple(dict.fromkeys(chosen))
    return settings


def _with_preset_arguments(values: dict[str, Any], layers: list[Layer]) -> dict[str, Any]:
    """Keeps the arguments that a preset gives to the run's objective, beside any that the user gives."""
    key = "train.objective_args"
    preset = {name: value for layer in layers if not layer.is_chosen for name, value in layer.values.items()}
    own = values.get(key)
    if own and isinstance(own, dict) and preset.get("train.objective") == values.get("train.objective"):
        return {key: preset.get(key, {}) | own}
    return {}


def _refuse_void_settings(settings: Settings, layers: list[Layer]) -> None:
    """Raises a UserError for a setting that the user chose, and that has no effect because of another."""
    chosen_in = {key: number for number, layer in enumerate(layers) if layer.is_chosen for key in layer.values}
    has_tiles = bool(settings.prepare.tiles)
    has_no_wandb = settings.wandb.mode == "disabled"
    for key, ruling_key, is_void, remedy in [
        ("prepare.tile_height", "prepare.tiles", has_tiles, "change the tiles, or set them to null"),
        ("prepare.tile_width", "prepare.tiles", has_tiles, "change the tiles, or set them to null"),
        ("model.lora_alpha", "model.lora_rank", not settings.model.lora_rank, "give the rank too"),
        ("wandb.project", "wandb.mode", has_no_wandb, "set the mode to online, offline or disabled"),
        ("wandb.entity", "wandb.mode", has_no_wandb, "set the mode to online, offline or disabled"),
    ]:
        # A user who sets the ruling key in the same layer, or in a later one, means it.
        if is_void and chosen_in.get(key, -1) > chosen_in.get(ruling_key, -1):
            raise UserError(f"{key} would have no effect, because of {ruling_key}; {remedy}")
    for key, ruling_key, remedy in settings.void_training_keys():
        # These are never meant together. But a later layer may still overrule a file that gives the void key.
        if key in chosen_in and chosen_in[key] >= chosen_in.get(ruling_key, -1):
            raise UserError(f"{key} would have no effect, because of {ruling_key}; {remedy}")


def validate[Model: BaseModel](kind: type[Model], values: Any, origin: str | None = None) -> Model:
    """Returns `values` as an instance of the pydantic model `kind`.

    Raises:
        UserError: With one short line for each wrong key. The message begins with `origin`, if that is given.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        message = "\n".join(_describe_problem(kind, problem) for problem in error.errors())
        raise UserError(f"{origin}: {message}" if origin else message) from None


def _describe_problem(kind: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    match problem["type"]:
        case "value_error":
            return str(problem["ctx"]["error"])
        case "extra_forbidden" if len(problem["loc"]) == 1:
            return f"unknown setting {key}; {suggest(key, kind.model_fields)}"
        case "extra_forbidden":
            return f"unknown setting {key}"
        case "missing":
            return f"{key} is missing"
    return f"{key}={problem['input']!r:.100}: {problem['msg'].removeprefix('Input ')}"
