"""Describes whatever lies at a URL: a source, a shard set, a run or a model folder."""

from typing import Any, Literal

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.data_prep.markers import is_shard_set

Kind = Literal["shards", "run", "model", "source"]
TOTALS = ("episodes", "windows", "action_free_windows", "skipped_episodes", "hours", "bytes")  # over robots


class DamagedShards(UserError):
    """Some files of a shard set fail their checksums. `damage` has a line for each."""

    def __init__(self, damage: list[str]) -> None:
        super().__init__("\n".join([*damage, "restore these from a copy, or prepare the sources into a new folder"]))
        self.damage = damage


def kind_of(url: str) -> Kind:
    """Returns what lies at `url`. Anything that wamkit did not write is a source."""
    if is_shard_set(url):
        return "shards"
    if _has_manifest(url, "run.json") or _has_manifest(url, "manifest.json"):
        return "run"
    return "model" if _has_manifest(url, "config.json") else "source"


def _has_manifest(url: str, name: str) -> bool:
    # A dataset may hold a file of the same name.
    return b'"wamkit-' in (storage.read_if_there(storage.join(url, name)) or b"")


def describe(url: str, kind: Kind, settings: Settings, verify: bool) -> dict[str, Any]:
    """Returns the facts about the source, run or model at `url`. With `verify`, it reads all of a source."""
    if kind == "source":
        from wamkit.data_prep.sources import describe_source

        return {"kind": kind, **describe_source(url, settings.prepare, verify)}
    if verify:
        raise UserError(f"--verify is for the output of `wam prepare` or a source, which {url} is not")
    if kind == "model":
        from wamkit.checkpoints.folder import describe_model

        return {"kind": kind, **describe_model(url)}
    from wamkit.checkpoints.store import read_checkpoint
    from wamkit.checkpoints.summary import describe_run

    if storage.exists(storage.join(url, "run.json")):
        return {"kind": kind, **describe_run(url)}
    # One checkpoint is described by its run.
    checkpoint = read_checkpoint(url)
    return {"kind": kind, "this_checkpoint": checkpoint.manifest.progress.step, **describe_run(checkpoint.run_dir)}


def describe_shards(url: str, settings: Settings, verify: bool, picture: str | None, window: int) -> dict[str, Any]:
    """Returns the facts about the shard set at `url`.

    Args:
        url: The shard set.
        settings: They say how it is read, and where the encoders are.
        verify: Read every file, and raise DamagedShards if a checksum is wrong.
        picture: A PNG file, in which to draw a window as the model sees it.
        window: The number of the window to draw, among those of the first robot.
    """
    from wamkit.data_prep.encoders import TINY
    from wamkit.data_prep.shards import ShardSet
    from wamkit.data_prep.shards.draw import draw_window
    from wamkit.data_prep.shards.layout import robot_sets
    from wamkit.data_prep.shards.summary import summarize
    from wamkit.data_prep.shards.verify import find_damage

    shards = ShardSet(url, reading=settings.data)
    others = [ShardSet(other, reading=settings.data) for other in robot_sets(url)[1:]]
    if verify and (damage := [line for each in (shards, *others) for line in find_damage(each)]):
        raise DamagedShards(damage)
    summary = summarize(shards, settings.data.task_block)
    if others:
        robots = {each.manifest.robot: summarize(each, settings.data.task_block) for each in (shards, *others)}
        totals = {key: sum(robot[key] for robot in robots.values()) for key in TOTALS}
        summary = {"kind": "shards", **totals, "robots": robots}
    if verify:
        summary["verified"] = True
    if picture:
        encoders = None if settings.prepare.encoders == TINY else settings.prepare.encoders
        summary["window"] = draw_window(shards, window, picture, encoders)
    return summary
