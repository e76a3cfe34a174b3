"""Dotted keys such as `train.steps`: which ones exist, and how files and overrides become values for them."""

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.settings import Settings
from wamkit.configs.stored import RENAMED_KEYS
from wamkit.configs.yaml_text import parse_yaml

FIELDS = {
    f"{section}.{name}": field
    for section, section_field in Settings.model_fields.items()
    for name, field in type(section_field.default).model_fields.items()
}
KEYS = list(FIELDS)

Overrides = str | Iterable[str] | Mapping[str, Any]


def dotted(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in `content` by their dotted keys. `content` may mix dotted keys with nested sections."""
    values: dict[str, Any] = {}
    for section, value in content.items():
        if section in Settings.model_fields and isinstance(value, Mapping | None):
            items = {f"{section}.{name}": item for name, item in (value or {}).items()}
        else:
            items = {str(section): value}
        for key, item in items.items():
            if key in values and values[key] != item:
                raise UserError(f"{key} is given twice, under its section and by its full name; remove one")
        values |= items
    return values


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Returns the values of `overrides` (`key=value` words, one such word, or a mapping) by their dotted keys."""
    if isinstance(overrides, Mapping):
        return dotted(_paths_as_text(overrides))
    words = [overrides] if isinstance(overrides, str) else overrides
    return dict(_parse_override(word) for word in words)


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {os.fspath(k) if isinstance(k, os.PathLike) else k: _paths_as_text(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_paths_as_text(item) for item in value]
    return value


def _parse_override(override: object) -> tuple[str, Any]:
    if not isinstance(override, str) or "=" not in override:
        raise UserError(f"{override} is not a setting; write key=value, such as train.steps=100")
    key, _, text = override.partition("=")
    key = key.strip()
    if not text.strip():
        raise UserError(f"{key} is blank (is a shell variable unset?); write null to unset it, or [] for an empty list")
    if text == "null":
        return key, None
    if key in FIELDS and text.startswith(("[", "{")) and _is_collection(FIELDS[key].annotation):
        return key, parse_yaml(text, f"{override:.100}")
    # Other values stay text until their field's type is known, so `run.dir=007` names the folder 007.
    return key, text


def _is_collection(annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type) and issubclass(kind, tuple | dict | BaseModel):
        return True
    return any(_is_collection(argument) for argument in get_args(annotation))


def require_known_key(key: str) -> None:
    """Raises a UserError with the nearest right spelling, unless `key` is a setting."""
    if key in RENAMED_KEYS:
        renamed = RENAMED_KEYS[key]
        raise UserError(f"{key} is now called {renamed.key}; write that. {renamed.explanation}")
    if key not in FIELDS:
        raise UserError(f"unknown setting {key}; {_spelling_hint(key)}")


def _spelling_hint(key: str) -> str:
    if "=" in key:
        return f"in a file, write {key.replace('=', ': ', 1)}"
    parent, _, last_word = key.rpartition(".")
    if parent in FIELDS and get_origin(FIELDS[parent].annotation) is dict:
        return f"give the whole mapping, as in '{parent}={{{last_word}: VALUE}}'"
    same_ending = [other for other in KEYS if other.endswith(f".{last_word}")]
    if len(same_ending) == 1:
        return f"did you mean {same_ending[0]}?"
    section, _, name = key.partition(".")
    if section in Settings.model_fields:
        return _hint_within(section, name)
    if get_close_matches(key.lower(), KEYS, n=1):
        return suggest(key, KEYS)
    return f"a key is SECTION.NAME, in {format_list(Settings.model_fields, 20)}"


def _hint_within(section: str, name: str) -> str:
    keys = [key for key in KEYS if key.startswith(f"{section}.")]
    # Names are compared without their section, whose letters would make every key in it look alike.
    names = [key.removeprefix(f"{section}.") for key in keys]
    if nearest := get_close_matches(name.lower(), names, n=1):
        return f"did you mean {section}.{nearest[0]}?"
    return f"choose from {format_list(keys, 20)}"
