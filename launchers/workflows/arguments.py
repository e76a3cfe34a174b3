"""The arguments that the Python interface takes."""

import os

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings

Url = str | os.PathLike[str]  # a local path, or anything that fsspec opens


def require_settings(settings: object) -> Settings:
    """Returns `settings`, or raises a UserError if it is a preset's name, a dict or anything else."""
    if not isinstance(settings, Settings):
        raise UserError(f"settings should come from wamkit.load_settings(config, overrides), not be {settings!r:.60}")
    return settings
