"""The statistics that a new run normalises with: measured on its episodes, or given and checked against them."""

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
from wamkit.pipeline.data.normalization import LIMIT, Normalizer, OutlierDetector, is_constant, value_label, widened
from wamkit.pipeline.data.paper_protocol import released_moments
from wamkit.pipeline.data.splits import Role

TRAINED = {"action": [Role.DEMO], "state": [Role.DEMO, Role.VIDEO]}
Roles = Sequence[np.ndarray]  # for each source, those of its episodes


def choose_scaling(shards: ShardSet, roles: Roles, settings: DataSettings) -> Scaling:
    """As `data.statistics`, `data.normalization` and `data.protocol` say."""
    if settings.statistics in ("training", "all"):
        found = {part: _measure(shards, roles, part, settings) for part in TRAINED}
    else:
        found = _read_given(settings.statistics, shards.manifest.inputs)
        for part, given in found.items():
            own = _merge(shards, _chosen(roles, TRAINED[part]), part)
            _require_fit(settings.statistics, part, given, own, _names(shards.manifest.inputs, part))
    return Scaling(mode=settings.normalization, as_released=settings.protocol == "paper", **found)


def describe_scaling(shards: ShardSet, roles: Roles, scaling: Scaling) -> Iterator[str]:
    """A line for the values that are constant, and one for those that training clamps."""
    constant, clamped = [], []
    for part, used in TRAINED.items():
        statistics, names = getattr(scaling, part), _names(shards.manifest.inputs, part)
        constant += [value_label(part, names, index) for index in np.flatnonzero(is_constant(statistics)).tolist()]
        if not statistics.min or (part == "action" and not scaling.as_released):
            continue
        scaler, counts = Normalizer(statistics, scaling.mode, scaling.as_released), torch.zeros(len(statistics.min))
        for index, chosen in zip(shards.indexes, _chosen(roles, used), strict=True):
            if (rows := index.episodes[part][chosen])["min"].size:
                ends = torch.from_numpy(np.stack([rows["min"], rows["max"]]))
                counts += scaler.is_clamped(ends).any(0).sum(0)
        clamped += [f"{value_label(part, names, i)} in {n:,.0f} episodes" for i, n in enumerate(counts.tolist()) if n]
    if constant:
        yield f"constant, and held so in acting: {format_list(constant)}"
    if clamped:
        yield f"clamped to ±{LIMIT:g} after normalising: {format_list(clamped)}"


def _names(inputs: Inputs, part: str) -> tuple[str, ...]:
    return inputs.action_names if part == "action" else inputs.state_names


def _size(inputs: Inputs, part: str) -> int:
    return inputs.action_dim if part == "action" else inputs.state_dim


def _chosen(roles: Roles, used: Sequence[Role]) -> list[np.ndarray]:
    return [np.isin(each, used) for each in roles]


def _merge(shards: ShardSet, chosen: Sequence[np.ndarray], part: str) -> Statistics:
    rows = [index.episodes[part][mask] for index, mask in zip(shards.indexes, chosen, strict=True)]
    return moments.statistics(rows, _size(shards.manifest.inputs, part))


def _measure(shards: ShardSet, roles: Roles, part: str, settings: DataSettings) -> Statistics:
    chosen = _chosen(roles, list(Role) if settings.statistics == "all" else TRAINED[part])
    statistics = _merge(shards, chosen, part)
    if settings.normalization == "minmax" or not statistics.min:
        return statistics
    if settings.protocol != "paper":
        return widened(statistics)
    with closing((reading := ShardSet(shards.url, shards.manifest.version, settings)).fetcher):
        return statistics.model_copy(update=released_moments(reading, chosen, part, settings.concurrency))


def _read_given(origin: str, inputs: Inputs) -> dict[str, Statistics]:
    """Those of a model, or of a released statistics file."""
    is_on_hub = hub_name(origin) and not origin.endswith(".json")
    if is_on_hub or storage.list_names(origin):
        spec = read_model(origin).spec
        action, state = spec.scaling.action, spec.scaling.state
        for part in TRAINED:
            theirs, ours = _names(spec.inputs, part), _names(inputs, part)
            if theirs != ours and sorted(theirs) == sorted(ours):
                raise UserError(
                    f"{origin} has the {part} values in another order ({format_list(theirs)}) than the shards"
                )
    elif storage.exists(origin):
        action, state = read_statistics(origin)
    else:
        raise UserError(f"data.statistics={origin} is neither `training`, `all` nor a file or model folder")
    if (sizes := (len(action.min), len(state.min))) != (inputs.action_dim, inputs.state_dim):
        raise UserError(
            f"{origin} is for {sizes[0]} action and {sizes[1]} state values, "
            f"but the shards have {inputs.action_dim} and {inputs.state_dim}"
        )
    return {"action": action, "state": state}


def _require_fit(origin: str, part: str, given: Statistics, own: Statistics, names: Sequence[str]) -> None:
    """The model could neither read nor command a value that moves in the data and is constant in the statistics."""
    find_outliers = OutlierDetector(given)
    wrong = find_outliers(np.array(own.min)) | find_outliers(np.array(own.max))
    span = np.maximum(own.max, given.max) - np.minimum(own.min, given.min)
    wrong |= is_constant(given) & (span >= MIN_RANGE if part == "action" else ~is_constant(own))
    lines = [
        f"{value_label(part, names, i)} is {own.min[i]:.4g} to {own.max[i]:.4g} in the shards "
        f"and {given.min[i]:.4g} to {given.max[i]:.4g} there"
        for i in np.flatnonzero(wrong).tolist()
    ]
    if lines:
        raise UserError(f"data.statistics={origin} does not fit: {format_list(lines, 3)}; use data.statistics=training")
