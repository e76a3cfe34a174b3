"""Chooses the tiles and the frame rate of a shard set, and fits each source's cameras to them."""

from collections.abc import Sequence

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import NONE, PrepareSettings
from wamkit.configs.spec import Inputs, Tile
from wamkit.data_prep.sources.base import SourceReader, match_camera, same_rate
from wamkit.data_prep.sources.clips import ClipsReader


def choose_tiles(
    settings: PrepareSettings, readers: Sequence[SourceReader], stored_inputs: Inputs | None
) -> tuple[Tile, ...]:
    """Returns the tiles of `settings`, or else one for each stored tile or each camera of the first demos."""
    if settings.tiles:
        return settings.tiles
    demos = [reader for reader in readers if not isinstance(reader, ClipsReader)]
    if stored_inputs:
        names = [tile.camera for tile in stored_inputs.tiles]
    elif demos:
        names = demos[0].choose_cameras()
    else:
        names = list(settings.cameras or readers[0].cameras)
    if not names or len(set(names)) < len(names):
        raise UserError("prepare.cameras must name at least one camera, and each only once")
    return settings.tiles_for(names)


def assign_cameras(reader: SourceReader, tiles: Sequence[Tile]) -> dict[str, str | None]:
    """Returns, for each of the `tiles`, the camera of `reader` that fills it, or None."""
    names = [tile.camera for tile in tiles]
    settings = reader.settings
    if isinstance(reader, ClipsReader):
        target = match_camera(settings.clip_camera or names[0], names)
        if not target:
            raise UserError(f"prepare.clip_camera={settings.clip_camera} is no tile; choose from {format_list(names)}")
        return {name: reader.cameras[0] if name == target else None for name in names}
    chosen = list(settings.cameras or names)
    if len(chosen) > len(names) or set(chosen) == {NONE}:
        raise UserError(f"prepare.cameras={','.join(chosen)} does not fit the tiles, which are {format_list(names)}")
    chosen += [NONE] * (len(names) - len(chosen))
    return {
        name: None if camera == NONE else reader.find_camera(camera) for name, camera in zip(names, chosen, strict=True)
    }


def choose_frame_rate(readers: Sequence[SourceReader], stored_inputs: Inputs | None) -> float | None:
    """Returns the first rate that is known: the stored one, the demos', the settings', or the clips'."""
    rates = [stored_inputs.fps if stored_inputs else None]
    rates += [reader.fps for reader in readers if not isinstance(reader, ClipsReader)]
    rates += [reader.settings.fps for reader in readers]
    rates += [reader.fps for reader in readers]
    return next(filter(None, rates), None)


def check_frame_rate(reader: SourceReader, fps: float | None) -> None:
    """Refuses a `reader` that cannot give frames at `fps`. Only clips are resampled."""
    url = reader.folder.url
    configured = reader.settings.fps
    if fps is None or not (reader.fps or isinstance(reader, ClipsReader)):
        raise UserError(f"{url} states no one frame rate; give the robot's with prepare.fps")
    if reader.fps and not isinstance(reader, ClipsReader) and not same_rate(reader.fps, fps):
        raise UserError(f"{url} runs at {reader.fps:g} fps and its robot at {fps:g}; give it its own prepare.robot")
    if configured and not is_rate_of(configured, reader.settings.thin, fps):
        raise UserError(
            f"prepare.fps={configured:g} for {url}, but the data runs at {fps:g}; leave it out. "
            "Demos are never resampled, but prepare.thin divides their rate by a whole number"
        )


def is_rate_of(configured: float, thin: int, fps: float) -> bool:
    """Returns whether a `configured` rate is that of shards at `fps`, before or after they were thinned by `thin`."""
    return same_rate(configured, fps) or same_rate(configured / thin, fps)
