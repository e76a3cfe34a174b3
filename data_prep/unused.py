"""Refuses a `prepare` setting that none of the sources it is given for would use."""

import logging
from collections.abc import Collection, Iterator, Sequence

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE, PrepareSettings, SourceSettings
from wamkit.data_prep import shards
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.discover import FoundSource, covers

log = logging.getLogger(__name__)

_WHY_UNUSED = {
    "instruction": "it is for episodes without an instruction, and all have their own",
    "clip_camera": "it is for plain videos; demos take prepare.cameras",
    "cameras": "plain videos fill the tile that prepare.clip_camera names",
    "thin": "plain videos are resampled to the demos' rate, or else to prepare.fps",
    "match_frames": "it is for LeRobot datasets",
    "action": "plain videos have no columns",
    "state": "plain videos have no columns",
    "action_names": "there are no actions",
    "state_names": "there is no state",
}


def check_used(
    settings: PrepareSettings, datasets: Sequence[FoundSource], sources: Sequence[shards.Source], new: Collection[str]
) -> None:
    """Raises `UserError` for a setting that would do nothing.

    Args:
        settings: The settings of this command.
        datasets: The datasets that this command names.
        sources: All sources that the shards will hold.
        new: The names of the sources that are read with new settings.
    """
    # A file of settings serves every command that adds to the shards, so a use by a stored source counts.
    scopes: list[tuple[str, SourceSettings, Collection[str]]] = [("prepare", settings, [s.name for s in sources])]
    for key, source_settings in settings.sources.items():
        covered_names = [dataset.name for dataset in datasets if covers(key, dataset.name, dataset.url)]
        scopes.append((f"prepare.sources.{key}", source_settings, covered_names))
    # The first source's cameras name the tiles, even if it has only clips.
    tile_namer = None if settings.tiles else sources[0]
    for prefix, scope_settings, names in scopes:
        covered = [source for source in sources if source.name in names]
        used = {key for source in covered for key in _used_keys(source, scope_settings, source is tile_namer)}
        for key, reason in _WHY_UNUSED.items():
            is_set = getattr(scope_settings, key) not in (SourceSettings.model_fields[key].default, (NONE,))
            if is_set and key not in used and any(name in new for name in names):
                raise UserError(f"{prefix}.{key} would do nothing for {format_list(names)}: {reason}. Leave it out")
    sides = ("tile_height", "tile_width")
    if settings.tiles and any(getattr(settings, key) != PrepareSettings.model_fields[key].default for key in sides):
        # Not refused, since they may come from the preset that the tiles are added to.
        log.warning("prepare.tiles gives each camera's size, in place of prepare.tile_height and prepare.tile_width")


def _used_keys(source: shards.Source, scope_settings: SourceSettings, names_tiles: bool) -> Iterator[str]:
    source_format = source.details.get("format", "")
    uses = {
        "instruction": source.details.get("reading", {}).get("instruction") == scope_settings.instruction,
        "clip_camera": source_format == ClipsReader.format,
        "cameras": source_format != ClipsReader.format or names_tiles,
        "thin": source_format != ClipsReader.format,
        "match_frames": source_format.startswith("LeRobot"),
        "action": source_format != ClipsReader.format,
        "state": source_format != ClipsReader.format,
        "action_names": source.action_dim > 0,
        "state_names": source.state_dim > 0,
    }
    return (key for key, used in uses.items() if used)
