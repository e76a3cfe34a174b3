"""The statistics that a new run normalises with: measured on its episodes, or read and checked against them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import RelativeActions, Scaling, Statistics
from wamkit.data_prep.shards import ShardSet, moments
from wamkit.pipeline.data.given_statistics import read_scaling, require_fit, require_same_pairs
from wamkit.pipeline.data.normalization import LIMIT, Normalizer, is_constant, to_relative, value_label, widen_std
from wamkit.pipeline.data.paper_protocol import released_moments
from wamkit.pipeline.data.relative import Pairs, choose_pairs, relative_statistics, require_known, require_targets
from wamkit.pipeline.data.splits import Role
from wamkit.pipeline.data.window_sample import WindowSample, sample_size, sample_windows

# Training reads each part from the episodes that have these roles.
TRAINED_ROLES = {"action": [Role.DEMO], "state": [Role.DEMO, Role.VIDEO]}
Roles = Sequence[np.ndarray]  # for each source, the role of each episode
Masks = Sequence[np.ndarray]  # for each source, which episodes count


def choose_scalings(robots: Sequence[tuple[ShardSet, Roles]], settings: DataSettings) -> list[Scaling]:
    """Returns how a new run normalises each robot's actions and states.

    Args:
        robots: The shards of each robot, with the roles of their episodes.
        settings: The `data` settings.

    Raises:
        UserError: The settings contradict each other, or do not suit a robot's data.
    """
    if settings.protocol == "paper" and (settings.relative_actions or settings.normalization == "quantile"):
        raise UserError(
            "data.protocol=paper normalises as Simple-WAM's code does, which has neither data.relative_actions nor "
            "data.normalization=quantile; give data.protocol=default"
        )
    require_known(settings.relative_actions, {shards.manifest.robot: shards.manifest.inputs for shards, _ in robots})
    choose = _measure if settings.statistics in ("training", "all") else _read_given
    scalings = [choose(shards, roles, settings, len(robots)) for shards, roles in robots]
    if settings.relative_actions and not any(scaling.relative for scaling in scalings):
        raise UserError("data.relative_actions names only values that are constant in the demos; leave it out")
    relative = {position for scaling in scalings if scaling.relative for position in scaling.relative.action_values}
    if both := sorted(relative.intersection(settings.zero_pad_actions)):
        raise UserError(
            f"data.zero_pad_actions takes action[{both[0]}] for a change, and data.relative_actions for an absolute "
            "target; leave it out of one"
        )
    return scalings


def describe_scaling(shards: ShardSet, roles: Roles, scaling: Scaling) -> Iterator[str]:
    """Yields lines that name the relative values, the constant ones, and those which training clamps."""
    inputs = shards.manifest.inputs
    if scaling.relative:
        positions = scaling.relative.action_values
        labels = [value_label("action", inputs.action_names, position) for position in range(inputs.action_dim)]
        yield f"relative to the state: {', '.join(labels[position] for position in positions)}"
        if absolute := [label for position, label in enumerate(labels) if position not in positions]:
            yield f"absolute: {format_list(absolute)}"
    constant = []
    clamped = []
    for part in TRAINED_ROLES:
        statistics = getattr(scaling, part)
        names = inputs.names_of(part)
        constant += [value_label(part, names, index) for index in np.flatnonzero(is_constant(statistics)).tolist()]
        if statistics.min and (part == "state" or scaling.as_released):
            for index, count in enumerate(_clamped_episodes(shards, roles, part, scaling)):
                if count:
                    clamped.append(f"{value_label(part, names, index)} in {count:,.0f} episodes")
    if constant:
        yield f"constant, and held so in acting: {format_list(constant)}"
    if clamped:
        yield f"clamped to ±{LIMIT:g} after normalising: {format_list(clamped)}"


def _clamped_episodes(shards: ShardSet, roles: Roles, part: str, scaling: Scaling) -> list[float]:
    """Returns, for each value of `part`, the number of training episodes in which it is clamped."""
    statistics = getattr(scaling, part)
    normalizer = Normalizer(statistics, scaling.mode, scaling.as_released)
    counts = torch.zeros(len(statistics.min))
    for index, mask in zip(shards.indexes, _episode_masks(roles, TRAINED_ROLES[part]), strict=True):
        rows = index.episodes[part][mask]
        if rows["min"].size:
            extremes = torch.from_numpy(np.stack([rows["min"], rows["max"]]))
            counts += normalizer.is_clamped(extremes).any(0).sum(0)
    return counts.tolist()


def _episode_masks(roles: Roles, used: Sequence[Role]) -> list[np.ndarray]:
    return [np.isin(source_roles, used) for source_roles in roles]


def _merge(shards: ShardSet, chosen: Masks, part: str) -> Statistics:
    rows = [index.episodes[part][mask] for index, mask in zip(shards.indexes, chosen, strict=True)]
    return moments.statistics(rows, shards.manifest.inputs.size_of(part))


def _measure(shards: ShardSet, roles: Roles, settings: DataSettings, robots: int) -> Scaling:
    takes_all = settings.statistics == "all"
    with_action = _episode_masks(roles, list(Role) if takes_all else TRAINED_ROLES["action"])
    with_state = _episode_masks(roles, list(Role) if takes_all else TRAINED_ROLES["state"])
    action = _merge(shards, with_action, "action")
    state = _merge(shards, with_state, "state")
    pairs = _pairs(shards, roles, settings, action)
    relative = None
    if pairs or settings.normalization == "quantile":
        sample = _sample(shards, with_action, settings, robots)
        targets = sample.actions
    if pairs:
        require_targets(pairs, sample, shards.manifest.robot, shards.manifest.inputs)
        relative = RelativeActions(action_values=tuple(pairs), state_values=tuple(pairs.values()), absolute=action)
        targets = to_relative(torch.from_numpy(sample.actions), torch.from_numpy(sample.states), relative).numpy()
        action = relative_statistics(relative, targets, _episodes_with_both(shards, with_action))
    if settings.normalization == "quantile":
        if not all(map(np.array_equal, with_action, with_state)):
            sample = _sample(shards, with_state, settings, robots)
        action = _with_percentiles(action, targets)
        state = _with_percentiles(state, sample.states)
    elif settings.normalization == "meanstd":
        action = _with_spread(action, shards, with_action, "action", settings)
        state = _with_spread(state, shards, with_state, "state", settings)
    as_released = settings.protocol == "paper"
    return Scaling(mode=settings.normalization, action=action, state=state, as_released=as_released, relative=relative)


def _read_given(shards: ShardSet, roles: Roles, settings: DataSettings, robots: int) -> Scaling:
    inputs = shards.manifest.inputs
    scaling = read_scaling(settings, shards.manifest.robot, inputs)
    chosen = {part: _episode_masks(roles, used) for part, used in TRAINED_ROLES.items()}
    for part, stored in [("action", scaling.absolute_action), ("state", scaling.state)]:
        require_fit(settings.statistics, part, stored, _merge(shards, chosen[part], part), inputs.names_of(part))
    pairs = _pairs(shards, roles, settings, scaling.absolute_action)
    require_same_pairs(settings.statistics, scaling, pairs)
    if pairs:
        require_targets(pairs, _sample(shards, chosen["action"], settings, robots), shards.manifest.robot, inputs)
    return scaling


def _pairs(shards: ShardSet, roles: Roles, settings: DataSettings, action: Statistics) -> Pairs:
    """Returns the robot's relative values, given the statistics of its absolute `action`."""
    asked = choose_pairs(settings.relative_actions, shards.manifest.robot, shards.manifest.inputs)
    # A constant is held exactly in acting. If it were relative, it would drift with the state.
    pairs = {position: other for position, other in asked.items() if not is_constant(action)[position]}
    for index, mask in zip(shards.indexes, _episode_masks(roles, [Role.DEMO, Role.VALIDATION]), strict=True):
        if pairs and mask.any() and not index.source.state_dim:
            raise UserError(
                f"data.relative_actions needs a state, and the demos of {index.source.name} have none; "
                "prepare them with prepare.state, or list them in data.video_only"
            )
    return pairs


def _episodes_with_both(shards: ShardSet, chosen: Masks) -> np.ndarray:
    """Returns the moments of the `chosen` episodes that have both actions and a state."""
    tables = [
        index.episodes[["action", "state"]][mask]
        for index, mask in zip(shards.indexes, chosen, strict=True)
        if index.source.action_dim and index.source.state_dim
    ]
    return np.concatenate(tables)


def _with_spread(
    statistics: Statistics, shards: ShardSet, chosen: Masks, part: str, settings: DataSettings
) -> Statistics:
    """Returns `statistics` with the mean and the spread that `meanstd` is to use."""
    if not statistics.min:
        return statistics
    if settings.protocol != "paper":
        return widen_std(statistics)
    return statistics.model_copy(update=released_moments(shards, chosen, part, settings.concurrency))


def _sample(shards: ShardSet, chosen: Masks, settings: DataSettings, robots: int) -> WindowSample:
    return sample_windows(shards, chosen, sample_size(robots), settings.concurrency)


def _with_percentiles(statistics: Statistics, values: np.ndarray) -> Statistics:
    """Returns `statistics` with the percentiles of the sampled `values` [..., size], leaving out rows of NaN."""
    rows = values[~np.isnan(values).any(-1)]
    q01, q99 = np.percentile(rows, [1, 99], axis=0).tolist() if rows.size else (statistics.min, statistics.max)
    return statistics.model_copy(update={"q01": tuple(q01), "q99": tuple(q99)})
