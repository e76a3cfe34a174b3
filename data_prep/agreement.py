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
MIN_MOTION = 1e-3
GRIPPER = re.compile("grip|finger|jaw", re.IGNORECASE)
LARGEST_IN_METRES_OR_RADIANS = 10


def match_by_name(
    kind: str, readers: Mapping[str, SourceReader], stored_inputs: Inputs | None, out: str
) -> tuple[str, ...]:
    """Puts the values of all readers in one order, and returns the names in that order.

    Args:
        kind: `action` or `state`.
        readers: The readers, by source name. The first that has names sets the order, unless the output has one.
        stored_inputs: The inputs that the output already has, if any.
        out: The output's URL, for errors.
    """
    wanted = getattr(stored_inputs, f"{kind}_names", ())
    owner = out
    for name, reader in readers.items():
        if not wanted:
            wanted = reader.names(kind)
            owner = name
        reader.match_order(kind, wanted, name, owner)
    return wanted


def common_size(kind: str, sources: Sequence[shards.Source]) -> int:
    """Returns the number of `kind` values, which must be the same in all `sources` that have any."""
    sizes = {_size(source, kind): source.name for source in sources if _size(source, kind)}
    if len(sizes) > 1:
        listing = format_list(f"{name} has {size}" for size, name in sizes.items())
        raise UserError(
            f"the sources differ in {kind} values ({listing}); choose with prepare.{kind}. "
            "With none, a source is used without them"
        )
    return next(iter(sizes), 0)


def warn_of_unnamed(sources: Sequence[shards.Source]) -> None:
    """Warns of `sources` whose values have no names, and so are assumed to be in the others' order."""
    for kind in KINDS:
        names = {source.name: _profile(source, kind).names for source in sources if _size(source, kind)}
        unnamed = [name for name in names if not names[name]]
        known = next(filter(None, names.values()), None)
        if not (unnamed and known):
            continue
        assumed = format_list(known, 20)
        log.warning("%s: the %s values have no names, and are taken to be %s", format_list(unnamed), kind, assumed)
        old = [source.name for source in sources if source.name in unnamed and shards.is_format_1(source.details)]
        if old:
            log.warning(
                "An earlier wamkit stored no names: give %s in this command too, to compare them", format_list(old)
            )


def check_meanings(stored: Sequence[shards.Source], new: Sequence[shards.Source]) -> None:
    """Refuses a `new` source whose values are on another scale than those of a `stored` or an earlier new one."""
    for kind in KINDS:
        earlier = {source.name: _profile(source, kind) for source in _untrusted(stored)}
        for source in _untrusted(new):
            profile = _profile(source, kind)
            for name, other in earlier.items():
                if differences := format_list(_differences(kind, profile, other), 3):
                    raise UserError(
                        f"{source.name} and {name} do not mean the same by their values: {differences}. "
                        f"Convert one of them, or give each its own prepare.robot. If they do mean the same, set "
                        f"prepare.sources={{{source.name}: {{trust_values: true}}}}, which also keeps its glitches"
                    )
            earlier[source.name] = profile


def _untrusted(sources: Sequence[shards.Source]) -> list[shards.Source]:
    return [source for source in sources if not source.details.get("trusted")]


def _size(source: shards.Source, kind: str) -> int:
    return source.action_dim if kind == "action" else source.state_dim


def _profile(source: shards.Source, kind: str) -> Profile:
    return Profile.model_validate(source.details.get("profiles", {}).get(kind, {}))


def _differences(kind: str, a: Profile, b: Profile) -> Iterator[str]:
    if not a.low or len(a.low) != len(b.low):
        return
    labels = [f"{kind} {name}" for name in a.names or b.names or range(len(a.low))]
    for column in sorted(a.levels.keys() & b.levels.keys()):
        (a_low, a_high) = a.levels[column]
        (b_low, b_high) = b.levels[column]
        if not 1 / OTHER_LEVELS < (a_high - a_low) / (b_high - b_low) < OTHER_LEVELS:
            yield f"{labels[column]} is {a_low:g} or {a_high:g} in the first, and {b_low:g} or {b_high:g} in the second"
    # One value may well move far more in one task than in another. Most of them do so only in other units.
    moving = np.flatnonzero(np.minimum(np.subtract(a.high, a.low), np.subtract(b.high, b.low)) > MIN_MOTION)
    a_reach = np.maximum(np.abs(a.low), np.abs(a.high))
    b_reach = np.maximum(np.abs(b.low), np.abs(b.high))
    for larger, smaller in ((a_reach, b_reach), (b_reach, a_reach)):
        unlike = moving[larger[moving] > OTHER_UNITS * smaller[moving]].tolist()
        # A gripper often has a unit of its own, such as per cent.
        grippers = [i for i in unlike if GRIPPER.search(labels[i]) and larger[i] > LARGEST_IN_METRES_OR_RADIANS]
        most_are_unlike = len(unlike) > max(1, len(moving) / 2)
        reported = unlike if most_are_unlike else grippers
        for column in reported:
            yield f"{labels[column]} reaches {a_reach[column]:.3g} in the first, {b_reach[column]:.3g} in the second"
