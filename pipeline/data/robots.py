"""Groups a run's shard sets into robots."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from wamkit.configs.errors import UserError
from wamkit.configs.spec import Inputs
from wamkit.data_prep.shards import ShardSet, Source


class RobotShards(ShardSet):
    """The shard sets of one robot, read as if they were one.

    Args:
        sets: The sets, whose inputs agree.
        sources: The position of each of their sources among all sources of the run.
    """

    def __init__(self, sets: Sequence[ShardSet], sources: Sequence[int]) -> None:
        self.sets = sets
        self.url = sets[0].url
        self.manifest = sets[0].manifest
        self.fetcher = sets[0].fetcher
        self.indexes = [index for shards in sets for index in shards.indexes]
        self.name = self.manifest.robot
        self.sources = sources
        self._places = [(shards, source) for shards in sets for source in range(len(shards.indexes))]

    def window(self, source: int, row: int) -> dict[str, Tensor]:
        """Returns the tensors of the window in that `row` of `source`, from the set that holds it."""
        shards, place = self._places[source]
        return shards.window(place, row)

    @property
    def recorded(self) -> dict[int, str]:
        """The name of each source that the robot recorded, by its position. Plain clips merely share its shard set."""
        sources = zip(self.sources, (index.source for index in self.indexes), strict=True)
        return {
            position: source.name
            for position, source in sources
            if source.action_dim or source.state_dim or source.details.get("robot")
        }


class _Identity(NamedTuple):
    """What the shard sets of one robot have in common."""

    given_name: str | None
    inputs: Inputs


def group_robots(sets: Sequence[ShardSet]) -> list[RobotShards]:
    """Returns the robots of `sets`, in order. Sets whose inputs agree are one robot, unless their given names differ.

    Raises:
        UserError: Two different robots with actions have the same name.
    """
    groups: dict[_Identity, tuple[list[ShardSet], list[int]]] = {}
    encoders = sets[0].manifest.inputs.encoders  # All are the same encoders, though perhaps under other names.
    first_source = 0
    for shards in sets:
        inputs = shards.manifest.inputs.model_copy(update={"encoders": encoders})
        members, sources = groups.setdefault(_Identity(shards.manifest.given_robot, inputs), ([], []))
        members.append(shards)
        sources += range(first_source, first_source + len(shards.indexes))
        first_source += len(shards.indexes)
    robots = [RobotShards(members, sources) for members, sources in groups.values()]

    named: dict[str, RobotShards] = {}
    for robot in robots:
        if robot.manifest.inputs.action_dim and named.setdefault(robot.name, robot) is not robot:
            raise UserError(
                f"{named[robot.name].url} and {robot.url} hold different robots that are both named {robot.name}; "
                "prepare one again with another prepare.robot"
            )
    return robots


def check_same_units(robot: RobotShards) -> None:
    """Compares the shard sets of `robot` as `wam prepare` would have, had their sources been prepared together."""
    if len(robot.sets) == 1:
        return
    from wamkit.data_prep.agreement import check_meanings  # It imports the readers' libraries.

    earlier: list[Source] = []
    for shards in robot.sets:
        sources = [index.source for index in shards.indexes]
        for source in sources if earlier else ():
            check_meanings(earlier, [source])
        earlier += sources


def shared_canvas(robots: Sequence[RobotShards]) -> tuple[int, int] | None:
    """Returns the largest height and width among the images of `robots`, or None if all are of one size."""
    sizes = {robot.manifest.inputs.image_size for robot in robots}
    heights, widths = zip(*sizes, strict=True)
    return (max(heights), max(widths)) if len(sizes) > 1 else None
