"""Sorts sources into robots, and plans a shard set for each.

The first robot's shards lie in the output folder itself, and each further robot's in `robots/NAME` below it. So every
robot is prepared exactly as it would be alone.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.spec import SHARED_INPUTS, Tile
from wamkit.configs.system import storage
from wamkit.configs.system.retry import storage_errors
from wamkit.data_prep.cameras import assign_cameras, choose_tiles
from wamkit.data_prep.plan import PreparePlan
from wamkit.data_prep.prepare import plan_shard_set
from wamkit.data_prep.shards.layout import FORMAT_VERSION, MANIFEST, ROBOTS, ShardManifest, latest, robot_sets
from wamkit.data_prep.sources import FoundSource, SourceReader, find_sources
from wamkit.data_prep.sources.base import same_rate
from wamkit.data_prep.sources.clips import ClipsReader
from wamkit.data_prep.sources.episodes import KINDS
from wamkit.data_prep.unused import check_used


@dataclass
class _Robot:
    """A shard set, stored or planned, and what a further source must agree with in order to join it."""

    url: str
    name: str
    is_named: bool  # by `prepare.robot`
    stored: ShardManifest | None = None
    tiles: tuple[Tile, ...] = ()
    fps: float | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # of the action and the state
    sources: list[FoundSource] = field(default_factory=list)

    @classmethod
    def of_stored(cls, url: str, manifest: ShardManifest) -> "_Robot":
        inputs = manifest.inputs
        sizes = {"action": inputs.action_dim, "state": inputs.state_dim}
        return cls(url, manifest.robot, bool(manifest.given_robot), manifest, inputs.tiles, inputs.fps, sizes)

    def holds(self, source: FoundSource) -> bool:
        return bool(self.stored and any(entry.source.name == source.name for entry in self.stored.sources))

    def agrees_with(self, reader: SourceReader) -> bool:
        """A source that lacks actions or a state agrees with any size of them."""
        if not self.tiles:  # None of its sources could be opened.
            return True
        if self.fps and reader.fps and not same_rate(self.fps, reader.fps):
            return False
        if any(len({self.sizes.get(kind, 0), reader.size(kind)} - {0}) > 1 for kind in KINDS):
            return False
        try:
            assign_cameras(reader, self.tiles)
        except UserError:
            return False
        return True

    def add(self, source: FoundSource, settings: PrepareSettings) -> None:
        self.sources.append(source)
        self.is_named |= bool(source.settings.robot)
        if not (reader := _demo_reader(source)):
            return
        self.tiles = self.tiles or choose_tiles(settings, [reader], None)
        self.fps = self.fps or reader.fps
        for kind in KINDS:
            self.sizes[kind] = self.sizes.get(kind) or reader.size(kind)


def plan_robots(urls: Sequence[str], out: str, settings: PrepareSettings) -> list[PreparePlan]:
    """Plans how to add the sources at `urls` to `out`, with one plan for each robot among them. It writes nothing.

    Raises:
        UserError: Something is wrong that can be known before encoding.
    """
    if not all([*urls, out]):  # An empty path would mean the working directory.
        raise UserError("a source or --out is empty; is a shell variable unset?")
    if storage.is_file(out):
        raise UserError(f"{out} is a file; --out names a folder")
    manifests = {url: manifest for url in robot_sets(out) if (manifest := latest(url))}
    robots = [_Robot.of_stored(url, manifest) for url, manifest in manifests.items()]
    stored = [entry.source for manifest in manifests.values() for entry in manifest.sources]
    with storage_errors("read", format_list(urls, 3)):
        sources = find_sources(urls, settings, [source.name for source in stored])
        # Clips fit any robot, so they are placed last. A robot that has a name is placed first, so that it keeps it.
        for source in sorted(sources, key=lambda source: (_is_clips(source), not source.settings.robot)):
            _place(source, robots, out, settings)

    is_alone = len(robots) == 1
    plans = []
    problems = []
    for robot in filter(lambda robot: robot.sources, robots):
        names = {source.name for source in robot.sources}
        try:
            plans.append(plan_shard_set([s for s in sources if s.name in names], robot.url, settings, is_alone))
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    if not is_alone:
        new = [entry.source for plan in plans for entry in plan.new]
        # A setting for all sources, such as `instruction`, may well be of use to only one of the robots.
        check_used(settings, sources, [*stored, *new], [source.name for source in new])
    if not is_alone and out in manifests:
        _check_shared_inputs(plans, manifests[out], out)
    return plans


def _is_clips(source: FoundSource) -> bool:
    return issubclass(source.reader_class, ClipsReader)


def _demo_reader(source: FoundSource) -> SourceReader | None:
    """Returns None for clips, and for a source that cannot be opened, which its plan reports with all other faults."""
    try:
        return None if _is_clips(source) else source.open()
    except UserError:
        return None


def _place(source: FoundSource, robots: list[_Robot], out: str, settings: PrepareSettings) -> None:
    """Adds `source` to its robot among `robots`, or to a new one."""
    name = source.settings.robot
    if home := next((robot for robot in robots if robot.holds(source)), None):
        if name not in (None, home.name):
            raise UserError(f"{out} holds {source.name} as the robot {home.name}; leave out prepare.robot={name}")
        home.sources.append(source)
        return
    if name:
        candidates = [robot for robot in robots if robot.name == name]
    elif reader := _demo_reader(source):
        candidates = [robot for robot in robots if robot.agrees_with(reader)]
    else:
        candidates = robots[:1]
    # Only the user can tell two robots of one make apart.
    if len(candidates) > 1 and any(robot.is_named for robot in candidates):
        raise UserError(
            f"{source.name} could be of the robots {format_list(robot.name for robot in candidates)}; "
            f"say which with prepare.sources={{{source.name}: {{robot: NAME}}}}"
        )
    if not candidates:
        candidates = [_new_robot(name or source.name, robots, out)]
        robots += candidates
    candidates[0].add(source, settings)


def _new_robot(name: str, robots: list[_Robot], out: str) -> _Robot:
    folder = re.sub(r"[^\w+-]", "_", name)[:100]
    url = storage.join(out, ROBOTS, folder) if any(robot.url == out for robot in robots) else out
    # Some file systems ignore case.
    if any(robot.name == name or robot.url.lower() == url.lower() for robot in robots):
        raise UserError(f"{out} has another robot with a name like {name}; choose a new one with prepare.robot")
    return _Robot(url, name, is_named=False)


def _check_shared_inputs(plans: Sequence[PreparePlan], first: ShardManifest, out: str) -> None:
    for plan in plans:
        for key in ("encoders", *SHARED_INPUTS):
            if (held := getattr(first.inputs, key)) != getattr(plan.inputs, key):
                raise UserError(
                    f"{out} was prepared with prepare.{key}={held}, which its robots must share in order to train "
                    "together; use that, or another shard folder"
                )


def mark_several_robots(out: str) -> None:
    """Raises the format version of `out`, since a release that reads only version 1 would see only its first robot."""
    url = storage.join(out, MANIFEST)
    if storage.exists(url):
        content, version = storage.read_versioned_manifest(url, "shards", FORMAT_VERSION)
        if version < FORMAT_VERSION:
            storage.write_manifest(url, "shards", FORMAT_VERSION, content)
