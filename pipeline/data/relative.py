"""Gives `data.relative_actions` its meaning: which action values are relative, and to which state values."""

from collections.abc import Mapping, Sequence

import numpy as np

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.spec import Inputs, RelativeActions, Statistics
from wamkit.data_prep.agreement import GRIPPER
from wamkit.pipeline.data.normalization import value_label
from wamkit.pipeline.data.window_sample import WindowSample

ALL = "all"
# An absolute target lies nearer to its state than these shares of three sizes. A change lies further than all three.
SHARE_OF_SPREAD = 0.7
SHARE_OF_MAGNITUDE = 0.5
SHARE_OF_USUAL_RANGE = 0.02

Pairs = dict[int, int]  # for the position of each relative action value, that of its state value


def require_known(names: Sequence[str], robots: Mapping[str, Inputs]) -> None:
    """Raises a UserError if one of the `names` in `data.relative_actions` applies to none of the `robots`."""
    for name in names:
        if any(_positions(name, robot, inputs) for robot, inputs in robots.items()):
            continue
        if name.rpartition(":")[2] == ALL and (name == ALL or name.rpartition(":")[0] in robots):
            raise UserError(f"data.relative_actions={name} finds no action value, other than grippers, with a state")
        if name.endswith(f":{ALL}"):
            robot = name.removesuffix(f":{ALL}")
            raise UserError(f"data.relative_actions: this run has no robot {robot}; {suggest(robot, robots)}")
        known = [ALL]
        for robot, inputs in robots.items():
            known += [*inputs.action_names, *map(str, range(inputs.action_dim)), f"{robot}:{ALL}"]
        raise UserError(f"data.relative_actions: no action value is called {name!r}; {suggest(name, known)}")


def choose_pairs(names: Sequence[str], robot: str, inputs: Inputs) -> Pairs:
    """Returns the pairs that the `names` in `data.relative_actions` ask of that `robot`, which may be none.

    Raises:
        UserError: A chosen action value has no state value.
    """
    chosen = sorted({position for name in names for position in _positions(name, robot, inputs)})
    possible = _possible_pairs(inputs)
    if unpaired := [position for position in chosen if position not in possible]:
        state = format_list(inputs.state_names, 20) or f"{inputs.state_dim} values without names"
        raise UserError(
            f"data.relative_actions: no state value of {robot} belongs to {_labels(unpaired, inputs)}; its state is "
            f"{state}. Give each the name of its state value, with prepare.action_names and prepare.state_names, "
            f"or {_without(unpaired, chosen, robot)}"
        )
    return {position: possible[position] for position in chosen}


def _positions(name: str, robot: str, inputs: Inputs) -> list[int]:
    """Returns the positions in the action of `robot` that `name` stands for. `ROBOT:NAME` is for that robot alone."""
    name = name.removeprefix(f"{robot}:")
    if name in inputs.action_names:
        return [position for position, own in enumerate(inputs.action_names) if own == name]
    if name == ALL and inputs.state_dim:
        return [position for position in range(inputs.action_dim) if not _is_gripper(position, inputs)]
    return [position for position in range(inputs.action_dim) if name == str(position)]


def _is_gripper(position: int, inputs: Inputs) -> bool:
    has_state_names = inputs.state_names and inputs.state_dim == inputs.action_dim
    names = inputs.action_names or (inputs.state_names if has_state_names else ())
    return bool(names and GRIPPER.search(names[position]))


def _possible_pairs(inputs: Inputs) -> Pairs:
    """Pairs by name if the action and the state have a name in common, and else by position if their sizes agree."""
    if set(inputs.action_names).isdisjoint(inputs.state_names):
        same_size = inputs.action_dim == inputs.state_dim
        return {position: position for position in range(inputs.action_dim) if same_size}
    unused = dict(enumerate(inputs.state_names))
    pairs = {}
    for position, name in enumerate(inputs.action_names):
        # A name that repeats, as for two arms, is matched in turn.
        if matches := [other for other, state_name in unused.items() if state_name == name]:
            pairs[position] = matches[0]
            del unused[matches[0]]
    return pairs


def require_targets(pairs: Pairs, sample: WindowSample, robot: str, inputs: Inputs) -> None:
    """Raises a UserError unless each paired action value stays near its state value, as an absolute target does."""
    actions = sample.actions[:, 0, list(pairs)]
    states = sample.states[:, list(pairs.values())]
    has_both = ~np.isnan(actions - states).any(1)
    if not has_both.any():
        return
    actions, states = actions[has_both], states[has_both]
    gaps = actions - states
    # A constant gap is harmless, such as that between a leader arm and its follower.
    is_target = gaps.std(0) <= SHARE_OF_SPREAD * actions.std(0)
    # A joint that hardly moves has no spread to compare with, but it lies where its target is.
    is_target |= _rms(gaps) <= SHARE_OF_MAGNITUDE * _rms(actions)
    is_target |= _rms(gaps) <= SHARE_OF_USUAL_RANGE * np.median(np.ptp(states, axis=0))
    if wrong := [position for position, is_right in zip(pairs, is_target, strict=True) if not is_right]:
        raise UserError(
            f"data.relative_actions: in the demos of {robot}, the state does not follow {_labels(wrong, inputs)}. "
            "Subtracting the state harms a value that is a change already, a gripper's command, or in other units; "
            f"{_without(wrong, list(pairs), robot)}"
        )


def relative_statistics(relative: RelativeActions, targets: np.ndarray, episodes: np.ndarray) -> Statistics:
    """Returns the statistics of what the model learns. Those of the values that stay absolute are unchanged.

    Args:
        relative: The relative values, and the statistics of the absolute actions.
        targets: A sample [N, K, A] of chunks that have been made relative. Rows of NaN are left out.
        episodes: The index's `action` and `state` moments of the episodes that the sample was drawn from.
    """
    positions = list(relative.action_values)
    values = targets[~np.isnan(targets).any(-1)][:, positions]
    actions = {name: episodes["action"][name][:, positions] for name in ("min", "max")}
    states = {name: episodes["state"][name][:, list(relative.state_values)] for name in ("min", "max")}
    # However slowly a value travels through an episode, it covers this much within one of that episode's chunks.
    chunks = np.ceil(episodes["action"]["count"] / max(targets.shape[1] - 1, 1))
    least_range = ((actions["max"] - actions["min"]) / chunks[:, None]).max(0)
    # So a sample with less has missed a rare movement, and would make it a huge target, or take it for a constant.
    was_missed = np.ptp(values, axis=0) < least_range / 2
    measured = {
        "min": np.where(was_missed, (actions["min"] - states["max"]).min(0), values.min(0)),
        "max": np.where(was_missed, (actions["max"] - states["min"]).max(0), values.max(0)),
        "mean": values.mean(0),
        "std": values.std(0),
    }
    figures = {name: np.array(getattr(relative.absolute, name)) for name in measured}
    for name, row in measured.items():
        figures[name][positions] = row
    return Statistics(**{name: row.tolist() for name, row in figures.items()})


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(0))


def _labels(positions: Sequence[int], inputs: Inputs) -> str:
    return format_list(value_label("action", inputs.action_names, position) for position in positions)


def _without(wrong: Sequence[int], chosen: Sequence[int], robot: str) -> str:
    """Returns the remedy of leaving the `wrong` positions out of the `chosen` ones."""
    if rest := [str(position) for position in chosen if position not in wrong]:
        return f"list only its other values, {','.join(rest)} (among several robots, as in {robot}:{rest[0]})"
    return "leave the setting out, or list only other robots' values, as in ROBOT:all"
