"""Reads the statistics that `data.statistics` names, and checks them against a robot's data."""

from collections.abc import Sequence

import numpy as np

from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.formats.fastwam_statistics import read_statistics
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import MIN_RANGE, Inputs, Scaling, Statistics
from wamkit.configs.system import storage
from wamkit.configs.system.hub import hub_name
from wamkit.pipeline.data.normalization import OutlierDetector, is_constant, value_label
from wamkit.pipeline.data.relative import Pairs

MEASURE_INSTEAD = "use data.statistics=training"


def read_scaling(settings: DataSettings, robot: str, inputs: Inputs) -> Scaling:
    """Returns the scaling that `settings` ask for, with the statistics of the model or the file that they name.

    Args:
        settings: The `data` settings.
        robot: The robot's name, which picks its statistics from a model of several.
        inputs: The robot's sizes and names.

    Raises:
        UserError: There are no such statistics, or they are of other values, or they lack the percentiles.
    """
    origin = settings.statistics
    is_on_hub = hub_name(origin) and not origin.endswith(".json")
    if is_on_hub or storage.list_names(origin):
        scaling = _of_model(origin, robot, inputs)
    elif storage.exists(origin):
        action, state = read_statistics(origin)
        scaling = Scaling(mode=settings.normalization, action=action, state=state)
    else:
        raise UserError(f"data.statistics={origin} is neither `training`, `all` nor a file or model folder")
    if (len(scaling.action.min), len(scaling.state.min)) != (inputs.action_dim, inputs.state_dim):
        raise UserError(
            f"{origin} is for {len(scaling.action.min)} action and {len(scaling.state.min)} state values, "
            f"but the shards have {inputs.action_dim} and {inputs.state_dim}"
        )
    if settings.normalization == "quantile" and len(scaling.action.q01) != inputs.action_dim:
        raise UserError(f"{origin} has no percentiles for data.normalization=quantile; {MEASURE_INSTEAD}")
    return scaling.model_copy(update={"mode": settings.normalization, "as_released": settings.protocol == "paper"})


def _of_model(origin: str, robot: str, inputs: Inputs) -> Scaling:
    model = read_model(origin)
    known = [each.name for each in model.spec.robots]
    if known and robot not in known:
        raise UserError(
            f"{origin} has statistics of {format_list(known)}, but not of {robot}; {MEASURE_INSTEAD}, "
            "or name one robot's model, which `wam export --robot NAME` makes"
        )
    spec = model.for_robot(robot).spec if known else model.spec
    for part, stored_names, shard_names in [
        ("action", spec.inputs.action_names, inputs.action_names),
        ("state", spec.inputs.state_names, inputs.state_names),
    ]:
        if stored_names != shard_names and sorted(stored_names) == sorted(shard_names):
            raise UserError(
                f"{origin} has the {part} values in another order ({format_list(stored_names)}) than the shards"
            )
    return spec.scaling


def require_same_pairs(origin: str, scaling: Scaling, pairs: Pairs) -> None:
    """Raises a UserError unless the statistics in `scaling` are those of the same relative values as `pairs`."""
    relative = scaling.relative
    stored = dict(zip(relative.action_values, relative.state_values, strict=True)) if relative else {}
    if stored != pairs:
        remedy = f"give data.relative_actions={','.join(map(str, stored)) or '[]'}"
        if stored.keys() == pairs.keys():
            remedy = "name the state values as they are named there"
        raise UserError(f"{origin} has statistics of other relative action values; {remedy}, or {MEASURE_INSTEAD}")


def require_fit(origin: str, part: str, stored: Statistics, measured: Statistics, names: Sequence[str]) -> None:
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
        raise UserError(f"data.statistics={origin} does not fit: {format_list(lines, 3)}; {MEASURE_INSTEAD}")
