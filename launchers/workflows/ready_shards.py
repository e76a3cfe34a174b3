"""Refuses `prepare` settings that ready shards were not made with, since training cannot apply them."""

from collections.abc import Iterable
from typing import Any

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE, PrepareSettings, SourceSettings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Inputs
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.cameras import is_rate_of
from wamkit.data_prep.encoders import TINY
from wamkit.data_prep.parts import WINDOW_DEFAULTS
from wamkit.data_prep.shards import ShardManifest, Source, latest
from wamkit.data_prep.shards.layout import robot_sets
from wamkit.data_prep.sources.base import match_camera
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.discover import is_under


def check_prepare_settings(settings: Settings, chosen: Iterable[str]) -> None:
    """Raises a UserError if `data.shards` was not made with one of the `prepare` keys among the `chosen` ones."""
    names = [key.removeprefix("prepare.") for key in chosen if key.startswith("prepare.")]
    if not names:
        return
    urls = settings.data.shard_urls
    manifests = [manifest for shards in urls for url in robot_sets(shards) if (manifest := latest(url))]
    unmet = [f"prepare.{name}" for name in names if manifests and not _is_met_by_any(name, settings.prepare, manifests)]
    if unmet:
        raise UserError(
            f"{format_list(urls)} was prepared with another {', '.join(unmet)}, which training cannot change; "
            "leave it out, or prepare the sources with it into a new folder and train on that alone"
        )


def _is_met_by_any(name: str, prepare: PrepareSettings, manifests: list[ShardManifest]) -> bool:
    """Robots are read in different ways, so one is enough. Training itself checks what they must share."""
    if name != "sources":
        return any(_is_met(name, prepare, manifest) for manifest in manifests)
    for target, own in prepare.sources.items():
        places = _places_of(target, manifests)
        for key, value in own.model_dump(exclude_unset=True).items():
            if not any(_any_read_with(key, value, sources, inputs) for sources, inputs in places):
                return False
    return True


def _places_of(target: str, manifests: list[ShardManifest]) -> list[tuple[list[Source], Inputs]]:
    """Returns the sources that a key of `prepare.sources` names, by robot.

    Shards do not record URLs, so a key that is no source's name may stand for any of them.
    """
    everything = [([stored.source for stored in manifest.sources], manifest.inputs) for manifest in manifests]
    named = [([s for s in sources if is_under(s.name, target)], inputs) for sources, inputs in everything]
    return [(sources, inputs) for sources, inputs in named if sources] or everything


def _is_met(name: str, prepare: PrepareSettings, manifest: ShardManifest) -> bool:
    inputs = manifest.inputs
    value = getattr(prepare, name)
    sources = [stored.source for stored in manifest.sources]
    if name == "robot":
        return value in (None, manifest.robot)
    if name in SourceSettings.model_fields:
        # Sources may have been read in different ways, so one is enough; and `prepare.sources` may overrule all.
        is_overruled = any(name in own.model_fields_set for own in prepare.sources.values())
        return is_overruled or _any_read_with(name, value, sources, inputs)
    match name:
        case "encoders":
            # A folder stands in for the Hub name, which is all that shards record.
            is_copy = TINY not in (value, inputs.encoders.name) and is_folder(value)
            return is_copy or value == inputs.encoders.name
        case "tiles":
            return value in (None, inputs.tiles)
        case "tile_height" | "tile_width":
            sizes = {getattr(tile, name.removeprefix("tile_")) for tile in inputs.tiles}
            return bool(prepare.tiles) or sizes == {value}
        case "prompt" | "text_len" | "horizon" | "video_frames" | "frame_stride":
            return value in (None, getattr(inputs, name))
    return True  # The others say how the work is done, not what it gives.


def _any_read_with(name: str, value: Any, sources: list[Source], inputs: Inputs) -> bool:
    """Returns whether any source was read with that value, or none records the setting."""
    verdicts = [_was_read_with(name, value, source, inputs) for source in sources if value is not None]
    return True in verdicts or False not in verdicts


def _was_read_with(name: str, value: Any, source: Source, inputs: Inputs) -> bool | None:
    reading = WINDOW_DEFAULTS | source.details.get("reading", {})
    if name == "name":
        return bool(value == source.name)
    if name == "fps":
        return is_rate_of(value, reading["thin"], inputs.fps)
    if name == "clip_camera":
        filled = [tile.camera for tile, is_filled in zip(inputs.tiles, source.tiles, strict=True) if is_filled]
        return bool(match_camera(value, filled))
    if name == "resize_first":  # Format version 1 lacks the key, and resized once.
        return list(value) == reading.get(name)
    # Plain clips have no columns or cameras to choose.
    if name not in reading or (isinstance(value, tuple) and source.details["format"] == ClipsReader.format):
        return None
    if name == "cameras":
        used = list(filter(None, reading["cameras"]))
        return [match_camera(camera, used) for camera in value if camera != NONE] == used
    if isinstance(value, tuple):
        return [item for item in value if item != NONE] == list(reading[name] or [])
    return bool(value == reading[name])
