"""Decides which robots of a new run `model.init` has met, and what they keep from it: end layers and statistics."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wamkit.checkpoints.tensors import Shapes
from wamkit.checkpoints.views import ACTION_ENCODER, ACTION_HEAD, PROPRIO_ENCODER, of_one_robot
from wamkit.configs.errors import format_list
from wamkit.configs.spec import Inputs, ModelSpec, RobotSpec, Scaling
from wamkit.pipeline.data.normalization import Normalizer, is_constant, value_label

END_LAYERS = (f"{ACTION_ENCODER}.", f"{ACTION_HEAD}.", f"{PROPRIO_ENCODER}.")
PARTS = ("action", "state")
# A value's old statistics still fit if the new ones would scale it by less than this factor, either way,
MAX_STRETCH = 1.5
# and move its centre by less than this, in the model's units.
MAX_SHIFT = 0.5


class KnownRobots:
    """Pairs each robot of a new run with the robot of the starting model that it continues, if there is one.

    Args:
        old: The spec of the starting model, or None for Wan's or random weights.
        new: The spec of the run.
        name: The name of the run's robot, if it has only one.
    """

    def __init__(self, old: ModelSpec | None, new: ModelSpec, name: str | None = None) -> None:
        self._spec = new
        self._old = _robots_of(old, None) if old else []
        self._new = _robots_of(new, name)
        if len(self._old) == len(self._new) == 1:
            self._matches: list[int | None] = [0]  # Whoever fine-tunes one robot's model on one robot has paired them.
        else:
            self._matches = [_find_match(robot, self._old) for robot in self._new]

    def describe(self) -> list[str]:
        """Returns a line for each robot that says where its end layers come from, if either model has several."""
        if max(len(self._old), len(self._new)) < 2:
            return []
        lines = []
        for number, (robot, match) in enumerate(zip(self._new, self._matches, strict=True)):
            parts = [part for part in PARTS if robot.inputs.size_of(part)]
            kept = [part for part in parts if self._keeps(number, part)]
            origin = "is new, and gets fresh end layers"
            if match is not None and kept:
                layers = "end" if kept == parts else kept[0]
                origin = f"keeps the {layers} layers of {self._old[match].name or 'the one robot there'}"
            lines.append(f"  {robot.name or 'the robot'} {origin}")
        return lines

    def is_fresh(self, name: str) -> bool:
        """Returns whether the stored weight `name` is of an end layer that no robot keeps."""
        robots = range(len(self._new))
        return name.startswith(END_LAYERS) and not any(self._keeps(number, _part_of(name)) for number in robots)

    def _keeps(self, number: int, part: str) -> bool:
        match = self._matches[number]
        size = self._new[number].inputs.size_of(part)
        return match is not None and size > 0 and size == self._old[match].inputs.size_of(part)

    def end_layer_reader(
        self, stored: Mapping[str, Tensor], shapes: Shapes, random: Callable[[str, Shapes], Tensor]
    ) -> Callable[[str], Tensor]:
        """Returns a function that gives the initial value of an end layer's weight, by its stored name.

        Args:
            stored: The weights of the starting model.
            shapes: The shapes of the run's weights.
            random: Draws the weight of a name, in a model of the given shapes.
        """
        # Each stacked tensor is read once, and not once for each robot.
        old_layers = cache(lambda: {name: stored[name] for name in stored if name.startswith(END_LAYERS)})
        blanks = {name: torch.empty(shapes[name], device="meta") for name in shapes if name.startswith(END_LAYERS)}

        def read_own(name: str, number: int) -> Tensor:
            """Returns the weight as the ordinary model of that one robot would start with it."""
            match = self._matches[number]
            if match is not None and self._keeps(number, _part_of(name)):
                is_stacked = len(self._old) > 1
                return (of_one_robot(old_layers(), match, self._old[match].inputs) if is_stacked else old_layers())[
                    name
                ]
            own_shapes = of_one_robot(blanks, number, self._new[number].inputs).shapes if self._spec.robots else shapes
            return random(name, own_shapes)

        def read(name: str) -> Tensor:
            if not self._spec.robots:
                return read_own(name, 0)
            stacked = torch.zeros(shapes[name])
            for number, robot in enumerate(self._new):
                if robot.inputs.size_of(_part_of(name)):
                    own = read_own(name, number)
                    stacked[number][tuple(map(slice, own.shape))] = own
            return stacked

        return read

    def keep_statistics(self) -> tuple[ModelSpec, list[str]]:
        """Returns the run's spec with each known robot's old statistics where they still fit, and lines that say so.

        No change of the end layers could make up for new statistics, since the noise is added after normalising.
        """
        if not self._old or not self._new:
            return self._spec, []
        robots = []
        lines = []
        for robot, match in zip(self._new, self._matches, strict=True):
            outcome = "measured anew"
            if match is not None and _normalises_alike(self._old[match], robot):
                scaling, renewed = _merge_scalings(self._old[match].scaling, robot)
                robot = robot.model_copy(update={"scaling": scaling})
                outcome = f"kept, but measured anew for {format_list(renewed)}" if renewed else "kept"
            robots.append(robot)
            lines.append(f"  statistics of {robot.name or 'the robot'}: {outcome}")
        return ModelSpec.of_robots(self._spec.architecture, robots), lines


def _robots_of(spec: ModelSpec, name: str | None) -> list[RobotSpec]:
    if not spec.inputs.action_dim:
        return []
    return list(spec.robots) or [RobotSpec(name=name or "", inputs=spec.inputs, scaling=spec.scaling)]


def _part_of(name: str) -> str:
    return "state" if name.startswith(PROPRIO_ENCODER) else "action"


def _has_same_values(first: Inputs, second: Inputs) -> bool:
    """Returns whether the sizes agree, and the values' names too where both have some."""
    names = [(first.names_of(part), second.names_of(part)) for part in PARTS]
    same_sizes = all(first.size_of(part) == second.size_of(part) for part in PARTS)
    return same_sizes and all(ours == theirs for ours, theirs in names if ours and theirs)


def _find_match(robot: RobotSpec, known: list[RobotSpec]) -> int | None:
    """Returns the position of the `known` robot of the same name, or else of the likest one with the same values."""
    names = [other.name for other in known]
    if robot.name and robot.name in names:
        return names.index(robot.name)

    def likeness(position: int) -> tuple[bool, ...]:
        other = known[position].inputs
        return tuple(getattr(other, key) == getattr(robot.inputs, key) for key in ("action_names", "tiles", "fps"))

    alike = [position for position, other in enumerate(known) if _has_same_values(other.inputs, robot.inputs)]
    return max(alike, key=likeness, default=None)


def _normalises_alike(old: RobotSpec, new: RobotSpec) -> bool:
    measured: Any = {"action": True, "state": True, "relative": {"absolute"}}
    rules = [robot.scaling.model_dump(exclude=measured) for robot in (old, new)]
    return _has_same_values(old.inputs, new.inputs) and rules[0] == rules[1]


def _merge_scalings(old: Scaling, robot: RobotSpec) -> tuple[Scaling, list[str]]:
    """Returns the scaling of `robot` with each value's `old` statistics if they fit, and the labels of the others."""
    merged = {}
    renewed = []
    for part in PARTS:
        before, now = getattr(old, part), getattr(robot.scaling, part)
        old_units, new_units = Normalizer(before, old.mode), Normalizer(now, old.mode)
        stretch = (new_units.spread / old_units.spread).numpy()
        shift = ((new_units.centre - old_units.centre) / old_units.spread).numpy()
        fits = (np.maximum(stretch, 1 / stretch) < MAX_STRETCH) & (np.abs(shift) < MAX_SHIFT)
        # A constant is held at its value in acting, so that must be today's. The model sees 0 either way.
        stays_constant = is_constant(before) & is_constant(now)
        fits &= ~is_constant(before) & ~is_constant(now)
        columns = {key: np.where(fits, getattr(before, key), values) for key, values in now if values}
        merged[part] = now.model_copy(update={key: tuple(values.tolist()) for key, values in columns.items()})
        unfit = np.flatnonzero(~fits & ~stays_constant).tolist()
        renewed += [value_label(part, robot.inputs.names_of(part), index) for index in unfit]
    return robot.scaling.model_copy(update=merged), renewed
