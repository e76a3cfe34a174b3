"""Checks that the sources of one shard set mean the same by each action and state value."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import Inputs
from wamkit.data_prep import shards
from wamkit.data_prep.sources.base import SourceReader
from wamkit.data_prep.sources.episodes import KINDS
from wamkit.data_prep.sources.health import Profile

log = logging.getLogger(__name__)

OTHER_UNITS = 30  # a radian is 57 degrees
OTHER_LEVELS = 1.5  # −1 to 1 is twice as wide as 0 to 1
LEAST_MOTION = 1e-3
GRIPPER = re.compile("grip|finger|jaw", re.IGNORECASE)
LARGEST_IN_METRES_OR_RADIANS = 10


def match_by_name(kind: str, readers: Mapping[str, SourceReader], before: Inputs | None, out: str) -> tuple[str, ...]:
    """Puts each reader's action or state in the order of the first names that there are, and returns those."""
    wanted, owner = getattr(before, f"{kind}_names", ()), out
    for name, reader in readers.items():
        if not wanted:
            wanted, owner = reader.names(kind), name
        reader.match_order(kind, wanted, name, owner)
    return wanted


def common_size(kind: str, sources: Sequence[shards.Source]) -> int:
    """How many values the action or the state has, in every source that has one."""
    sizes = {size: source.name for source in sources if (size := getattr(source, f"{kind}_dim"))}
    if len(sizes) > 1:
        listing = format_list(f"{name} has {size}" for size, name in sizes.items())
        raise UserError(
            f"the sources differ in {kind} values ({listing}); choose with prepare.{kind}. "
            "With none, a source is used without them"
        )
    return next(iter(sizes), 0)


def warn_of_unnamed(sources: Sequence[shards.Source]) -> None:
    for kind in KINDS:
        names = {s.name: _profile(s, kind).names for s in sources if getattr(s, f"{kind}_dim")}
        unnamed = [name for name in names if not names[name]]
        if unnamed and (known := next(filter(None, names.values()), None)):
            log.warning(
                "%s: the %s values have no names, and are taken to be %s",
                format_list(unnamed),
                kind,
                format_list(known, 20),
            )
            if old := [s.name for s in sources if s.name in unnamed and "profiles" not in s.details]:
                log.warning(
                    "An earlier wamkit stored no names: give %s in this command too, to compare them", format_list(old)
                )


def check_meanings(held: Sequence[shards.Source], new: Sequence[shards.Source]) -> None:
    """Refuses a `new` source whose values are on another scale than an earlier one's."""
    for kind in KINDS:
        earlier = {source.name: _profile(source, kind) for source in held if not source.details.get("trusted")}
        for source in (source for source in new if not source.details.get("trusted")):
            profile = _profile(source, kind)
            for name, other in earlier.items():
                if differences := list(_differences(kind, profile, other)):
                    raise UserError(
                        f"{source.name} and {name} do not mean the same by their values: {format_list(differences, 3)}. "
                        f"Convert one of them, or give each its own shards. If they do mean the same, set "
                        f"prepare.sources={{{source.name}: {{trust_values: true}}}}, which also keeps its glitches"
                    )
            earlier[source.name] = profile


def _profile(source: shards.Source, kind: str) -> Profile:
    return Profile.model_validate(source.details.get("profiles", {}).get(kind, {}))


def _differences(kind: str, a: Profile, b: Profile) -> Iterator[str]:
    if not a.low or len(a.low) != len(b.low):
        return
    labels = [f"{kind} {name}" for name in a.names or b.names or range(len(a.low))]
    for column in sorted(a.levels.keys() & b.levels.keys()):
        (a_low, a_high), (b_low, b_high) = a.levels[column], b.levels[column]
        if not 1 / OTHER_LEVELS < (a_high - a_low) / (b_high - b_low) < OTHER_LEVELS:
            yield f"{labels[column]} is {a_low:g} or {a_high:g} in the first, and {b_low:g} or {b_high:g} in the second"
    # One value may well move far more in one task than in another. Most of them do so only in other units.
    moving = np.flatnonzero(np.minimum(np.subtract(a.high, a.low), np.subtract(b.high, b.low)) > LEAST_MOTION)
    a_reach, b_reach = (np.maximum(np.abs(profile.low), np.abs(profile.high)) for profile in (a, b))
    for larger, smaller in ((a_reach, b_reach), (b_reach, a_reach)):
        unlike = moving[larger[moving] > OTHER_UNITS * smaller[moving]].tolist()
        # A gripper often has a unit of its own, such as per cent.
        grippers = [i for i in unlike if GRIPPER.search(labels[i]) and larger[i] > LARGEST_IN_METRES_OR_RADIANS]
        for column in unlike if len(unlike) > max(1, len(moving) / 2) else grippers:
            yield f"{labels[column]} reaches {a_reach[column]:.3g} in the first, {b_reach[column]:.3g} in the second"
