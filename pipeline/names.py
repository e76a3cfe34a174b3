"""Checks the names that benchmarks and serve presets give themselves, which results and clients rely on."""

import re
from collections.abc import Iterable

from wamkit.configs.errors import UserError

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,59}")


def require_own_name(extension: type, built_in_names: Iterable[str]) -> None:
    """Raises a `UserError` unless `extension.name` is a plain word, and none of `built_in_names` if it is not ours."""
    name = getattr(extension, "name", None)
    if not (isinstance(name, str) and _PLAIN_NAME.fullmatch(name)):
        raise UserError(
            f"{extension.__name__} must set `name` to at most 60 letters, digits, `_`, `.` and `-`, "
            f'as in name = "my-lab", not {name!r:.80}'
        )
    is_built_in = extension.__module__.startswith("wamkit.")
    if not is_built_in and _simplify(name) in map(_simplify, built_in_names):
        raise UserError(f"{extension.__name__} has the name {name}, which is wamkit's own; give it another `name`")


def _simplify(name: str) -> str:
    return re.sub(r"[_.-]", "", name.lower())
