"""Checks and sorts the arguments that several workflows take."""

import os
from collections.abc import Mapping, Sequence

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings

Url = str | os.PathLike[str]  # a local path, or anything that fsspec opens


def as_url(value: object) -> str:
    """Returns a path or URL as text, or raises a UserError if `value` is something else, such as a loaded policy."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"give a path or URL in place of {value!r:.60}")
    return os.fspath(value)


def require_settings(settings: object) -> Settings:
    """Returns `settings`, or raises a UserError if it is a preset's name, a dict or anything else."""
    if not isinstance(settings, Settings):
        raise UserError(f"settings should come from wamkit.load_settings(config, overrides), not be {settings!r:.60}")
    return settings


def sources_and_shards(data: Sequence[str], settings: Settings) -> tuple[list[str], list[str]]:
    """Sorts a command's `data` into sources and ready shard sets. If `data.shards` is set, all of it is sources."""
    from wamkit.data_prep.markers import is_shard_set

    if settings.data.shards:
        return list(data), []
    # A Hub dataset is a source, and is not asked, since this must work offline.
    ready = [url for url in data if not url.startswith("hf://") and is_shard_set(url)]
    return [url for url in data if url not in ready], ready


def as_words(options: Mapping[str, object]) -> list[str]:
    """Returns `options` as the words of a command line. Those that are None or False are left out."""
    words = []
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif isinstance(value, list | tuple):
            words.append(f"{flag}={','.join(value)}")
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return words
