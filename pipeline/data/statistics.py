"""The statistics that a new run normalises with: measured on its episodes, or read and checked against them."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import torch

from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.formats.fastwam_statistics import read_statistics
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import MIN_RANGE, Inputs, Scaling, Statistics
from wamkit.configs.system import storage
from wamkit.configs.system.hub import hub_name
from wamkit.data_prep.shards import ShardSet, moments
from wamkit.pipeline.data.normalization import LIMIT, Normalizer, OutlierDetector, is_constant, value_label, widen_std
from wamkit.pipeline.data.paper_protocol import released_moments
from wamkit.pipeline.data.splits import Role

# Training reads each part from the episodes that have these roles.
TRAINED_ROLES = {"action": [Role.DEMO], "state": [Role.DEMO, Role.VIDEO]}
Roles = Sequence[np.ndarray]  # for each source, the role of each episode


def choose_scaling(shards: ShardSet, roles: Roles, settings: DataSettings) -> Scaling:
    """Returns how a run with those episode `roles` normalises actions and states, as the `data` settings ask."""
    if settings.statistics in ("training", "all"):
        statistics = {part: _measure(shards, roles, part, settings) for part in TRAINED_ROLES}
    else:
        statistics = _read_statistics_of(settings.statistics, shards.manifest.inputs)
        for part, stored in statistics.items():
            measured = _merge(shards, _episode_masks(roles, TRAINED_ROLES[part]), part)
            _require_fit(settings.statistics, part, stored, measured, _names(shards.manifest.inputs, part))
    return Scaling(mode=settings.normalization, as_released=settings.protocol == "paper", **statistics)


def describe_scaling(shards: ShardSet, roles: Roles, scaling: Scaling) -> Iterator[str]:
    """Yields a line that names the constant values, and one that names the values which training clamps."""
    constant = []
    clamped = []
    for part in TRAINED_ROLES:
        statistics = getattr(scaling, part)
        names = _names(shards.manifest.inputs, part)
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


def _names(inputs: Inputs, part: str) -> tuple[str, ...]:
    return inputs.action_names if part == "action" else inputs.state_names


def _size(inputs: Inputs, part: str) -> int:
    return inputs.action_dim if part == "action" else inputs.state_dim


def _episode_masks(roles: Roles, used: Sequence[Role]) -> list[np.ndarray]:
    return [np.isin(source_roles, used) for source_roles in roles]


def _merge(shards: ShardSet, chosen: Sequence[np.ndarray], part: str) -> Statistics:
    rows = [index.episodes[part][mask] for index, mask in zip(shards.indexes, chosen, strict=True)]
    return moments.statistics(rows, _size(shards.manifest.inputs, part))


def _measure(shards: ShardSet, roles: Roles, part: str, settings: DataSettings) -> Statistics:
    chosen = _episode_masks(roles, list(Role) if settings.statistics == "all" else TRAINED_ROLES[part])
    statistics = _merge(shards, chosen, part)
    if settings.normalization == "minmax" or not statistics.min:
        return statistics
    if settings.protocol != "paper":
        return widen_std(statistics)
    # The paper's weighting reads windows, so the shards are opened again with the loader's settings.
    loader_shards = ShardSet(shards.url, shards.manifest.version, settings)
    with closing(loader_shards.fetcher):
        return statistics.model_copy(update=released_moments(loader_shards, chosen, part, settings.concurrency))


def _read_statistics_of(origin: str, inputs: Inputs) -> dict[str, Statistics]:
    """Returns the action's and the state's statistics from `origin`, which is a model or a released statistics file."""
    is_on_hub = hub_name(origin) and not origin.endswith(".json")
    if is_on_hub or storage.list_names(origin):
        spec = read_model(origin).spec
        action, state = spec.scaling.action, spec.scaling.state
        for part in TRAINED_ROLES:
            stored_names, shard_names = _names(spec.inputs, part), _names(inputs, part)
            if stored_names != shard_names and sorted(stored_names) == sorted(shard_names):
                raise UserError(
                    f"{origin} has the {part} values in another order ({format_list(stored_names)}) than the shards"
                )
    elif storage.exists(origin):
        action, state = read_statistics(origin)
    else:
        raise UserError(f"data.statistics={origin} is neither `training`, `all` nor a file or model folder")
    if (len(action.min), len(state.min)) != (inputs.action_dim, inputs.state_dim):
        raise UserError(
            f"{origin} is for {len(action.min)} action and {len(state.min)} state values, "
            f"but the shards have {inputs.action_dim} and {inputs.state_dim}"
        )
    return {"action": action, "state": state}


def _require_fit(origin: str, part: str, stored: Statistics, measured: Statistics, names: Sequence[str]) -> None:
    """Raises a UserError if the `measured` range of a value does not fit its `stored` statistics."""
    find_outliers = OutlierDetector(stored)
    wrong = find_outliers(np.array(measured.min)) | find_outliers(np.array(measured.max))
    # The model could neither read nor command a value that moves in the data, but is constant in the statistics.
    span = np.maximum(measured.max, stored.max) - np.minimum(measured.min, stored.min)
    wrong |= is_constant(stored) & (span >= MIN_RANGE if part == "action" else ~is_constant(measured))
    lines = [
        f"{value_label(part, names, i)} is {measured.min[i]:.4g} to {measured.max[i]:.4g} in the shards "
        f"and {stored.min[i]:.4g} to {stored.max[i]:.4g} there"
        for i in np.flatnonzero(wrong).tolist()
    ]
    if lines:
        raise UserError(f"data.statistics={origin} does not fit: {format_list(lines, 3)}; use data.statistics=training")
