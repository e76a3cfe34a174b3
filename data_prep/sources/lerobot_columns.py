"""Finds what a LeRobot dataset really records, and chooses the columns of its action and its state."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from wamkit.configs.prepare import NONE, SourceSettings
from wamkit.data_prep.sources.episodes import BrokenEpisode
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.lerobot_meta import BOOKKEEPING, EpisodeEntry, LeRobotInfo
from wamkit.data_prep.sources.names import choose_columns
from wamkit.data_prep.sources.table import numeric_column, open_table
from wamkit.data_prep.sources.video import is_video

_ACTION_OR_STATE = ("action", "state", "observation.state")
_NUMERIC_TYPES = ("float", "int", "uint", "bool", "double")


def stored_columns(folder: SourceFolder, entries: Mapping[int, EpisodeEntry]) -> dict[str, pa.DataType]:
    """Returns the columns, with their types, of the first readable table of the episodes in `entries`."""
    for entry in entries.values():
        if entry.table and entry.table.path in folder.files:
            with suppress(BrokenEpisode), open_table(folder, entry.table.path) as file:
                return {column.name: column.type for column in file.schema_arrow}
    return {}


def scalar_columns(info: LeRobotInfo, stored: Mapping[str, pa.DataType]) -> list[str]:
    """Returns the columns that hold one number for each frame, by what `info` declares or how they are `stored`."""
    declared = [name for name, feature in info.features.items() if feature.shape in (1, [1], [])]
    plain = [name for name, column_type in stored.items() if pa.types.is_primitive(column_type)]
    return [name for name in dict.fromkeys([*declared, *plain]) if name not in BOOKKEEPING]


def read_flags(table: pa.Table, columns: Sequence[str]) -> dict[str, np.ndarray | float]:
    """Returns those of the scalar `columns` that `table` has as numbers."""
    flags: dict[str, np.ndarray | float] = {}
    for name in columns:
        with suppress(BrokenEpisode, pa.ArrowException):
            flags[name] = numeric_column(table, name)
    return flags


def video_folders(folder: SourceFolder) -> list[str]:
    """Returns the cameras that have video files in `folder`, whether or not info.json declares them."""
    names = {name for path in filter(is_video, folder.files) for name in path.split("/")[1:-1]}
    return sorted(name for name in names if not name.startswith("chunk"))


def choose_action_and_state(
    info: LeRobotInfo, stored: Sequence[str], settings: SourceSettings, url: str
) -> tuple[list[str], list[str]]:
    """Returns the action's and the state's columns, among those that `info` declares or that are `stored`."""
    features = {name: feature for name, feature in info.features.items() if not feature.is_picture}
    numeric = [name for name, feature in features.items() if feature.dtype.startswith(_NUMERIC_TYPES)]
    # Demos must not pass for action-free video because info.json misdescribes or omits a column.
    numeric += [name for name in stored if name.startswith(_ACTION_OR_STATE) or "action" in name.split(".")]
    columns = [name for name in dict.fromkeys(numeric) if name not in BOOKKEEPING]
    vectors = [name for name in columns if not name.startswith(("next.", "annotation.", "is_"))]

    # A dataset is taken to have no action, or no state, only if none of its columns could be one.
    action = NONE
    if any(not name.startswith(("observation", "state")) for name in vectors):
        action = "actions" if "actions" in columns and "action" not in columns else "action"
    state = NONE
    if any("state" in name or name.startswith("observation") for name in vectors):
        state = "state" if "state" in columns and "observation.state" not in columns else "observation.state"
    return (
        choose_columns("action", settings.action, [action], columns, url),
        choose_columns("state", settings.state, [state], columns, url),
    )
