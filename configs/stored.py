"""Reads the settings that an earlier release stored, in which some keys had other names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# How many settings the oldest stored runs have. Every release since has had more.
_FEWEST_KEYS = 85


class RenamedKey(NamedTuple):
    """The present name of a setting, and what to tell a user who types the old one."""

    key: str
    explanation: str


RENAMED_KEYS = {
    "data.delta_actions": RenamedKey(
        "data.zero_pad_actions",
        "It lists the action values that are 0 past an episode's end, and does not make actions relative",
    ),
}


def upgrade_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `stored` with the present name for each key. Keys may be dotted, or nested in sections."""
    upgraded = {}
    for key, value in stored.items():
        if "." not in key and isinstance(value, Mapping):
            upgraded[key] = {_present_name(key, name): item for name, item in value.items()}
        else:
            upgraded[_present_key(key)] = value
    return upgraded


def upgrade_override(override: str) -> str:
    """Returns a stored `key=value` word with the present name for its key."""
    key, equals, value = override.partition("=")
    if key.strip() not in RENAMED_KEYS:
        return override
    return f"{_present_key(key.strip())}{equals}{value}"


def lists_every_setting(values: Mapping[str, Any]) -> bool:
    """Returns whether the dotted `values` of a file are a full record, as some release of wamkit wrote for a job."""
    return len(values) >= _FEWEST_KEYS


def _present_key(key: str) -> str:
    return RENAMED_KEYS[key].key if key in RENAMED_KEYS else key


def _present_name(section: str, name: str) -> str:
    return _present_key(f"{section}.{name}").removeprefix(f"{section}.")
