"""The names of action and state values, by which sources are matched with each other and with a model."""

import re
from collections.abc import Collection, Mapping, Sequence

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE


def choose_columns(
    kind: str, configured: Sequence[str] | None, default: Sequence[str], candidates: Collection[str], url: str
) -> list[str]:
    """Returns the columns to join into the action or the state.

    Args:
        kind: `action` or `state`.
        configured: The columns that the settings name, if they name any.
        default: The columns that this format usually has.
        candidates: The numeric columns that the dataset has.
        url: The dataset, for the error about a missing column.
    """
    chosen = list(default if configured is None else configured)
    if chosen == [NONE]:
        return []
    if missing := [name for name in chosen if name not in candidates]:
        raise UserError(
            f"{url} has no column {format_list(missing)}; set prepare.{kind} to one or several of "
            f"{format_list(candidates, 40) or 'its columns'}, or to {NONE}"
        )
    return chosen


def declared_names(declared: object) -> list[str]:
    """Returns the value names that a LeRobot feature declares, or none if they are unusable.

    `declared` may be a list, lists by group (`{"motors": [...]}`), or positions by name.
    """
    if isinstance(declared, dict) and all(isinstance(position, int) for position in declared.values()):
        return sorted(declared, key=declared.__getitem__)
    groups = list(declared.values()) if isinstance(declared, dict) else declared
    if not isinstance(groups, list):
        return []
    names = []
    for group in groups:
        names += group if isinstance(group, list) else [group]
    if not all(isinstance(name, str) and name.strip() for name in names):
        return []
    if isinstance(declared, dict) and len(groups) > 1 and all(isinstance(group, list) for group in groups):
        return list(join_names(declared))
    return names


def join_names(columns: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Joins the value names of `columns`. If two share a name, as two arms do, all get their column's in front."""
    distinct = [name for names in columns.values() for name in set(names)]
    if len(set(distinct)) == len(distinct):
        return tuple(name for names in columns.values() for name in names)
    return tuple(f"{column}.{name}" for column, names in columns.items() for name in names)


def match_names(kind: str, names: Sequence[str], wanted: Sequence[str], source: str, other: str) -> list[int] | None:
    """Returns the position in `names` of each `wanted` name, or None if no value has to move.

    Args:
        kind: `action` or `state`.
        names: The value names of one source. If either side has none, nothing moves.
        wanted: The names in the order to be reached.
        source: What an error calls the owner of `names`.
        other: What an error calls the owner of `wanted`.

    Raises:
        UserError: The two sides have different names.
    """
    actual = list(map(_canonical, names))
    expected = list(map(_canonical, wanted))
    if actual == expected or not actual or len(actual) != len(expected):
        return None
    if sorted(actual) != sorted(expected):
        raise UserError(
            f"the {kind} values of {source} are {format_list(names, 20)}, "
            f"and those of {other} are {format_list(wanted, 20)}. "
            "If they are the same quantities in the same units, give each of the first its name from the second, as "
            f"prepare.sources={{{source}: {{{kind}_names: [...]}}}}; "
            "otherwise they are two robots, and each needs its own prepare.robot"
        )
    # A name that repeats, such as `gripper` for both fingers, is matched in turn.
    positions = {name: iter([i for i, found in enumerate(actual) if found == name]) for name in actual}
    return [next(positions[name]) for name in expected]


def _canonical(name: str) -> str:
    return re.sub(r"[\s._/]+", "_", name.strip().casefold())
